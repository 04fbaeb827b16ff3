"""A sequence whose picks come from a text, in place of a model."""

from cgen.core.reply import Reply
from cgen.core.request import Request
from cgen.core.sample import Pick
from cgen.core.sequence import Sequence
from cgen_grammars import Prompt, Vocabulary, catalog, prepare_tools

STOP = 256


def play(script, tools=(), question="", dialect="hermes", reasoning="off", reads_effort=False, **options):
    """`script(written, num_resamples)` gives the whole text that the model means, given what stands so far."""
    request, vocabulary = Request.parse(options, {}), Vocabulary.of_bytes()
    tools = prepare_tools(tools)
    prompt = Prompt(question, [0], catalog.find(dialect), tools, frozenset(), reasoning, question, reads_effort)
    sequence = Sequence(request, prompt, vocabulary, frozenset([STOP]), request.token_limit or 20_000, 0)
    while not sequence.is_finished:
        written = bytes(sequence.tokens[1:])
        text = script(written, sequence.meter.num_resamples).encode()
        assert text.startswith(written)
        sequence.commit(Pick(text[len(written)] if text != written else STOP, "sampled"))
    sequence.meter.end = 1
    return Reply.of(sequence)
