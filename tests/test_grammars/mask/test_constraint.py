import copy
import itertools
import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from cgen_grammars import Constraint, GrammarError, RequestError, Turn, Vocabulary, catalog, prepare_tools
from cgen_grammars.syntax.rules import Detail
from test_grammars.samples import (
    CALL,
    DIALECTS,
    WEATHER,
    allowed,
    cases,
    checked_walks,
    events_of,
    markers_of,
    tool,
    walk,
)

each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
BYTES = Vocabulary.of_bytes()
HERMES = catalog.find("hermes")
TOOLS = prepare_tools([WEATHER, tool({}, "weather_now")])


@pytest.fixture(scope="module")
def sentencepiece():
    """A prefix space, a normalizer, byte fallback, and every marker of every dialect as a special token."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    backend.train_from_iterator(
        [word for vector in cases("vectors") for word in vector["text"].split("_")],
        trainers.BpeTrainer(vocab_size=500, max_token_length=5, show_progress=False),
    )
    trained = json.loads(backend.to_str())["model"]
    pieces = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [tuple(pair) for pair in trained["merges"]]
    backend.model = models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<eos>", "｜DSML｜", *sorted({m for d in DIALECTS for m in markers_of(d)})])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    return Vocabulary(tokenizer, len(tokenizer) + 11, [tokenizer.eos_token_id])


@pytest.fixture(scope="module")
def smollm2(smollm2_tokenizer):
    return Vocabulary(smollm2_tokenizer, len(smollm2_tokenizer), [2, 0])


@pytest.fixture(scope="module")
def llama3(llama3_tokenizer):
    return Vocabulary(llama3_tokenizer, 128_256, [128_001, 128_008, 128_009])


def allows(dialect, turn, text):
    return Constraint(BYTES, dialect, turn).accepts(text.encode())


@each_dialect
def test_random_walks_parse_and_validate(dialect, sentencepiece):
    assert checked_walks(dialect, [BYTES, sentencepiece] * 12, random.Random(dialect.name)) >= 3


@each_dialect
def test_each_mode_allows_what_it_should(dialect):
    call = dialect.render([CALL], TOOLS)
    other = dialect.render([{"name": "weather_now", "arguments": {}}], TOOLS)
    wrap = dialect.answer if dialect.answer and not dialect.answer.optional else None
    prose, answer = (wrap.open + text + wrap.close if wrap else text for text in ("Hello", '{"name": "Ada"}'))
    schema = tool({"age": {}, "name": {"type": "string"}}, required=[])["parameters"]
    texts = {"call": call, "other": other, "prose": prose}
    for turn, expected in [
        (Turn(TOOLS), {"call", "other", "prose"}),
        (Turn(TOOLS, "required"), {"call", "other"}),
        (Turn(TOOLS, named="weather"), {"call"}),
        (Turn(TOOLS, "none"), {"prose"}),
        (Turn(TOOLS, answer_schema=schema), {"call", "other"}),
    ]:
        assert {name for name, text in texts.items() if allows(dialect, turn, text)} == expected
    for choice in ("auto", "none", "required"):
        for text in (answer, answer.replace("name", "age")):
            assert allows(dialect, Turn(TOOLS, choice, answer_schema=schema), text) == (choice != "required")
    if not dialect.max_calls:
        two = dialect.render([CALL, CALL], TOOLS)
        assert allows(dialect, Turn(TOOLS), two)
        assert not allows(dialect, Turn(TOOLS, parallel=False), two)
        assert not allows(dialect, Turn(TOOLS, named="weather"), two)
    if markers := dialect.reasoning:
        rest = f"Hm {call.replace(markers.close, '')}{markers.close}{markers.after}{call}"
        for choice in ("auto", "required"):
            assert allows(dialect, Turn(TOOLS, choice, reasoning="open"), rest)
            assert allows(dialect, Turn(TOOLS, choice), markers.before + markers.open + rest)
            assert not allows(dialect, Turn(TOOLS, choice), markers.before + markers.open + "Hm")
            assert not allows(dialect, Turn(TOOLS, choice, reasoning="off"), markers.before + markers.open + rest)


@each_dialect
def test_rollback_restores_the_mask(dialect, sentencepiece):
    tokens = sentencepiece.mask_tokenizer(dialect.texts).tokenize_str(dialect.render([CALL], TOOLS))
    constraint = Constraint(sentencepiece, dialect, Turn(TOOLS, parallel=False))
    for index, token in enumerate(tokens):
        before = allowed(constraint, sentencepiece)
        assert token in before and constraint.num_allowed(tokens[index:]) == len(tokens) - index
        constraint.advance(tokens[index:])
        assert constraint.is_complete or dialect.ending
        constraint.rollback(len(tokens) - index)
        assert allowed(constraint, sentencepiece) == before and not constraint.is_complete
        constraint.advance([token])


@each_dialect
def test_forcing_never_spells_out_a_special_marker(dialect, sentencepiece):
    text = dialect.render([CALL] * (dialect.max_calls or 2), TOOLS)
    tokens = sentencepiece.mask_tokenizer(dialect.texts).tokenize_str(text)
    constraint = Constraint(sentencepiece, dialect, Turn(TOOLS, "required"))
    for token in tokens:
        if sentencepiece.is_special(token):
            assert token in allowed(constraint, sentencepiece) and constraint.forced_tokens()[:1] in ([], [token])
        constraint.advance([token])


def test_forced_tokens_are_the_tokenizers_own(smollm2, smollm2_tokenizer):
    constraint = Constraint(smollm2, catalog.find("smollm2"), Turn(TOOLS, named="weather"))
    forced = constraint.forced_tokens()
    assert smollm2_tokenizer.decode(forced) == '<tool_call>[{"name": "weather", "arguments": {"'
    tokens = smollm2_tokenizer.encode(catalog.find("smollm2").render([CALL]))
    assert tokens[: len(forced)] == forced == constraint.forced_tokens()
    constraint.advance(tokens)
    assert constraint.is_complete and allowed(constraint, smollm2) == [0, 2] and not constraint.forced_tokens()


def test_llama3_built_in_tools(llama3, llama3_tokenizer):
    dialect = catalog.find("llama3_builtin")
    tools = prepare_tools(
        [WEATHER, tool({"query": {"type": "string"}}, "brave_search"), tool({"code": {}}, "code_interpreter")]
    )
    turn = Turn(tools, builtin_tools=frozenset({"brave_search", "code_interpreter"}))
    for text, name in [
        ('<|python_tag|>brave_search.call(query="tides")', "brave_search"),
        ('<|python_tag|>print("a")\n', "code_interpreter"),
        ('<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Cork"}}', "weather"),
        ('{"name": "weather", "parameters": {"city": "Cork"}}', "weather"),
        ('<|python_tag|>weather.call(city="Cork")', None),
    ]:
        tokens = llama3_tokenizer.encode(text, add_special_tokens=False)
        assert Constraint(llama3, dialect, turn).accepts(tokens) == bool(name)
        if name:
            events = events_of(llama3, dialect, turn, tokens)
            assert events[0][:2] == ["call_start", name] and events[-1][0] == "call_end"
    special = [token for token in allowed(Constraint(llama3, dialect, turn), llama3) if llama3.is_special(token)]
    assert special == [128_001, 128_008, 128_009, 128_010]


@pytest.mark.parametrize("name", ["smollm2", "llama3", "sentencepiece"])
def test_text_stays_text(name, request):
    vocabulary = request.getfixturevalue(name)
    value = "e\u0301 <eos><|im_end|><|eot_id|> ▁ 🙂"
    for text in (value.encode(), b" x", "🙂".encode()[:3]):
        tokens = vocabulary.encode(text)
        assert b"".join(map(vocabulary.token_bytes, tokens)) == text and not any(map(vocabulary.is_special, tokens))
    turn = Turn(prepare_tools([tool({"v": {"const": value}})]), named="f", reasoning="off")
    events = events_of(vocabulary, HERMES, turn, walk(vocabulary, HERMES, turn, random.Random(0)))
    assert json.loads(events[-1][1]) == {"v": value}


def test_a_marker_is_forced_as_its_special_token(sentencepiece):
    first = Constraint(sentencepiece, HERMES, Turn(TOOLS, "required", reasoning="off")).forced_tokens()[0]
    assert sentencepiece.is_special(first) and sentencepiece.token_bytes(first) == b"<tool_call>"


def test_a_refused_token_is_an_error_and_never_a_finish():
    constraint = Constraint(BYTES, HERMES, Turn(prepare_tools([tool({"v": {"enum": [1]}})]), "required"))
    for step in (
        lambda: constraint.advance(b"Hello"),
        lambda: constraint.is_complete,
        lambda: allowed(constraint, BYTES),
    ):
        with pytest.raises(GrammarError):
            step()
    assert constraint._detail == Detail.FULL  # llguidance's wording told the refusal from a limit


def test_a_lexer_that_blows_up_mid_call_is_replaced(smollm2):
    schema = {"type": "string", "pattern": "[a-m].{40}[n-z]", "minLength": 50, "maxLength": 300}
    constraint = Constraint(smollm2, HERMES, Turn(prepare_tools([tool({"v": schema})]), named="f"))
    text = HERMES.render([{"name": "f", "arguments": {"v": "a banana and a salad, then a bad kebab; " * 2}}])
    assert constraint._detail == Detail.FULL
    for token in smollm2.encode(text):
        assert token in allowed(constraint, smollm2)
        constraint.advance([token])
    assert constraint.is_complete and constraint._detail < Detail.FULL


def test_a_mask_is_not_carried_over_from_tokens_that_were_taken_back(llama3, llama3_tokenizer):
    text = {"type": "string"}
    tools = [tool({"query": text, "n": {"type": "integer"}}, "play", required=["query"]), tool({"a": text, "b": text})]
    constraint = Constraint(llama3, catalog.find("llama3_builtin"), Turn(prepare_tools(tools)))
    for start, may_go_on in (('<|python_tag|>f.call(a="Ann', True), ('<|python_tag|>play.call(query="Ann', False)):
        tokens = llama3_tokenizer.encode(start, add_special_tokens=False)
        constraint.advance(tokens)
        assert (llama3.encode('",')[0] in allowed(constraint, llama3)) == may_go_on
        constraint.rollback(len(tokens))


@pytest.mark.parametrize("vocabulary", ["smollm2", "llama3"])
@pytest.mark.parametrize("name", ["llama3_builtin", "hermes", "qwen3_coder", "llama4_pythonic"])
def test_every_token_that_a_mask_allows_can_be_taken(name, vocabulary, request):
    """Calls are begun, masked and taken back at random, as drafts do."""
    vocabulary, dialect, rng = request.getfixturevalue(vocabulary), catalog.find(name), random.Random(name)
    text = {"type": "string"}
    tools = [
        tool({"a": text}, "f"),
        tool({"a": text, "b": text}, "g", required=["a"]),
        tool({"a": text, "n": {"type": "integer"}}, "h", required=["a"]),
    ]
    calls = [{"name": each["name"], "arguments": {"a": "Ann Lee of Cork"}} for each in tools]
    paths = [vocabulary.mask_tokenizer(dialect.texts).tokenize_str(dialect.render([call])) for call in calls]
    turn = Turn(prepare_tools(tools), "required", reasoning="off")
    constraint, tokens = Constraint(vocabulary, dialect, turn), []
    for _ in range(16):
        path = rng.choice(paths)
        path = path[: len(path) - rng.choice([0, 1, 2, 3, 3, 4, 4, 5, 8, len(path)])]
        num_kept = len(list(itertools.takewhile(bool, map(int.__eq__, tokens, path))))
        constraint.rollback(len(tokens) - num_kept)
        constraint.advance(path[num_kept:])
        tokens, fresh = path, Constraint(vocabulary, dialect, turn)
        fresh.advance(tokens)
        options = allowed(constraint, vocabulary)
        assert options == allowed(fresh, vocabulary)
        # Plain words end no lexeme, so a sample of them will do.
        marks = [token for token in options if b'"' in vocabulary.token_bytes(token)]
        for token in {*marks, *rng.sample(options, min(len(options), 200))}.difference(vocabulary.stop_ids):
            fresh.advance([token])
            fresh.rollback(1)


def test_added_tokens_can_be_written_unless_they_are_controls(smollm2_tokenizer):
    tokenizer = copy.deepcopy(smollm2_tokenizer)
    texts = ["<div>", "<tool_call>", "<|fim_pad|>", "<turn>"]
    tokenizer.add_tokens(texts)
    tokenizer.chat_template = "<turn>{{ messages }}"
    div, marker, *controls = tokenizer.convert_tokens_to_ids(texts)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    constraint = Constraint(vocabulary, HERMES, Turn(TOOLS, named="weather", reasoning="off"))
    assert constraint.forced_tokens()[0] == marker
    constraint.advance(tokenizer.encode(HERMES.render([CALL]).partition("Cork")[0]))
    for options in (allowed(constraint, vocabulary), allowed(Constraint(vocabulary, HERMES, Turn()), vocabulary)):
        assert div in options and not set(controls) & set(options)
    assert vocabulary.encode("<div>") == [div] and vocabulary.token_bytes(div) == b"<div>"


def test_a_turn_checks_its_choice():
    with pytest.raises(RequestError, match=r"'nope'.*weather"):
        Turn(TOOLS, named="nope")
    with pytest.raises(RequestError, match="at least one tool"):
        Turn(choice="required")
    for choice in ("weather", {"type": "function", "function": {"name": "weather"}}):
        assert Turn.of(TOOLS, choice) == Turn(TOOLS, "required", "weather")
    with pytest.raises(RequestError, match="tool_choice: use"):
        Turn.of(TOOLS, {"type": "web_search"})
