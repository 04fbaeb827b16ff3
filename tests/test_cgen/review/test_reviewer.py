"""A scripted model behind real prompts: what it is shown after a doubtful call, and what the user gets."""

import functools
import json

import pytest

import cgen
from cgen.core.reply import Reply
from cgen.core.request import Request
from cgen.core.sample import Pick
from cgen.core.sequence import Sequence
from cgen.review.retelling import Retelling
from cgen.review.reviewer import Reviewer
from cgen_grammars import Function, Prompt, Prompter, Turn, Vocabulary, prepare_tools
from scripted import STOP, play
from tiny import ask, tool

HERMES = cgen.dialect("hermes")
ORDER = tool("track", "Find an order.", order={"type": "string"})
PAY = tool("pay", amount={"type": "integer", "minimum": 100, "maximum": 900})
NOTE = tool("note", text={"type": "string"})


def call(name, dialect=HERMES, **arguments):
    return dialect.render([{"name": name, "arguments": arguments}])


def arguments(reply):
    return [json.loads(each.function.arguments) for each in reply.tool_calls]


@pytest.fixture(scope="module")
def converse(smollm2_tokenizer):
    vocabulary = Vocabulary.of_bytes()
    prompters = {name: Prompter(smollm2_tokenizer, dialect=cgen.dialect(name)) for name in ("hermes", "smollm2")}

    def converse(model, messages, tools, unsure="", dialect="hermes", max_context=8000, **options):
        """`model(prompt)` is the text that it means. It gives the characters of `unsure` a probability of 0.7."""
        request, messages = Request.parse(options, {}), ask(messages) if isinstance(messages, str) else messages
        render = functools.partial(request.retold, prompters[dialect], prepare_tools(tools))
        retelling = Retelling(messages, render, max_context)
        sequence = Sequence(request, render(messages), vocabulary, frozenset([STOP]), 300, 0, None, retelling)
        streamed = []
        while not sequence.is_finished:
            text, written = model(sequence.prompt.text).encode(), sequence.tokens[sequence.num_prompt :]
            token = text[len(written)] if len(written) < len(text) else STOP
            sequence.commit(Pick(token, "sampled", probability=0.7 if chr(token) in unsure else 0.99))
            streamed += sequence.take_events()
        sequence.meter.end = 1
        reply = Reply.of(sequence)
        assert [event.tool_call for event in streamed if event.tool_call] == reply.tool_calls
        assert "".join(event.text for event in streamed if event.kind == "text") == (reply.content or "")
        assert reply.usage.prompt_tokens == len(render(messages).token_ids)
        return reply

    return converse


def guesser(text, verdict="Guessed", words="Which order?"):
    return lambda prompt: verdict if "Follows or Guessed" in prompt else text if "<tools>" in prompt else words


def test_an_invented_value_is_asked_for(converse):
    reply = converse(guesser(call("track", order="12345")), "Where is my order?", [ORDER], unsure="12")
    assert (reply.content, reply.tool_calls, reply.finish_reason) == ("Which order?", [], "stop")


@pytest.mark.parametrize(
    ("question", "value", "changes"),
    [
        ("Where is 12345?", "12345", {}),
        ("Today is 2031-02-11. And tomorrow's?", "2031-02-12", {}),
        ("Orders of Ruiz.", "Ana Ruiz", {"unsure": "An"}),
        ("我的订单是一二12", "一二12", {}),
        ("Look it up.", "select id from orders where n = 1 and m = 2", {}),
        ("Where is my order?", "12345", {"unsure": ""}),
        ("Where is my order?", "12345", {"tool_choice": "required"}),
        ("Where is my order?", "12345", {"tool_choice": "track"}),
        ("Where is my order?", "12345", {"tools": [tool("track", order={"type": "string", "default": "12345"})]}),
        ("Where is my order?", "12345", {"max_context": 100}),
    ],
    ids=["said", "computed", "completed", "no spaces", "composed", "sure", "required", "named", "default", "no room"],
)
def test_other_values_cost_no_question(converse, question, value, changes):
    reply = converse(guesser(call("track", order=value)), question, **{"tools": [ORDER], "unsure": "12"} | changes)
    assert (arguments(reply), reply.stats.resamples) == ([{"order": value}], 0)


def test_a_model_that_vouches_for_its_value_keeps_it(converse):
    text = call("track", order="12") + "\n" + call("track", order="21")
    reply = converse(guesser(text, "Follows"), "Those for a dozen, and its mirror.", [ORDER], unsure="12")
    assert (reply.text, [each.confidence for each in reply.tool_calls]) == (text, [0.7, 0.7])


def test_where_the_user_gave_the_rest_the_reply_is_a_question(converse):
    book = tool("book", guest={"type": "string"}, start_time={"type": "string"})
    model = guesser(call("book", guest="Tom", start_time="12:15"), words="x" * 32 + "?")
    assert converse(model, "Book Tom in.", [book], unsure="12").content == "Could you tell me the start time?"


@pytest.mark.parametrize("refusal", ["The query cannot be answered with the tools.", "[]", "<tool_call>[]</tool_call>"])
def test_a_stock_refusal_becomes_an_answer(converse, refusal):
    assert converse(guesser(refusal, words="Hello!"), "Hi!", [ORDER], dialect="smollm2").content == "Hello!"


def test_text_that_only_begins_like_a_refusal_stays(converse):
    assert converse(guesser("The queue is long."), "Hi!", [ORDER], dialect="smollm2").content == "The queue is long."


@pytest.mark.parametrize(
    ("second", "expected"),
    [(call("pay", amount=100), [{"amount": 100}]), (call("note", text="no"), [{"text": "no"}]), ("Too little.", [])],
)
def test_a_model_is_shown_the_rule_that_it_breaks(converse, second, expected):
    def model(prompt):
        return second if "5 is less than the minimum of 100" in prompt else call("pay", amount=5)

    reply = converse(model, "Pay 5, or say no.", [PAY, NOTE])
    assert (reply.text, arguments(reply), reply.stats.resamples) == (second, expected, 1)


@pytest.mark.parametrize(
    ("schema", "meant"),
    [
        ({"type": "integer", "maximum": 9}, 50),
        ({"type": "number", "minimum": 0, "maximum": 1}, 75),
        ({"type": "integer", "multipleOf": 5}, 12),
        ({"type": "string", "maxLength": 3}, "Oslo"),
        ({"type": "string", "minLength": 5}, "Oslo"),
        ({"type": "string", "pattern": "^[A-Z]{2}$"}, "a12"),
        ({"enum": ["celsius", "fahrenheit", None]}, "kelvin"),
        ({"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": 2}, [1, 2, 3]),
        ({"anyOf": [{"type": "null"}, {"type": "object", "properties": {"n": {"maximum": 9}}}]}, {"n": 50}),
    ],
)
@pytest.mark.parametrize("dialect", ["hermes", "qwen3_coder", "pythonic"])
def test_no_rule_bends_a_value(schema, meant, dialect):
    text = call("put", cgen.dialect(dialect), value=meant)
    reply = play(lambda _, attempt: "No." if attempt else text, [tool("put", value=schema)], dialect=dialect)
    assert (reply.content, reply.tool_calls) == ("No.", [])


@pytest.mark.parametrize(("meant", "is_near"), [("vegetarian", True), ("VEGAN", True), ("kosher", False)])
def test_only_a_near_miss_of_an_enum_is_steered_without_a_word(meant, is_near):
    turn = Turn(prepare_tools([tool("cook", diet={"enum": ["vegan", "halal"]})]))
    prompt = Prompt("", [0], HERMES, turn.tools, frozenset(), "off")
    made = Function("cook", json.dumps({"diet": meant}))
    reviewer = Reviewer(prompt, turn, Retelling(ask("Cook."), lambda _: prompt, 100))
    retry = reviewer.after_fault(made, turn.schemas["cook"].find_fault(made.arguments), has_calls=False)
    assert retry.prompt() is (None if is_near else prompt)


def test_a_model_that_keeps_to_its_value_answers_in_words():
    reply = play(lambda _, attempt: "No." if attempt == 2 else call("pay", amount=5), [PAY])
    assert (reply.content, reply.tool_calls) == ("No.", [])


def test_a_required_call_that_the_mask_steered_has_no_confidence():
    reply = play(lambda _, attempt: call("pay", amount=500 if attempt == 2 else 5), [PAY], tool_choice="required")
    assert (arguments(reply), reply.tool_calls[0].confidence) == ([{"amount": 500}], 0)


def test_a_later_call_that_would_be_bent_cuts_the_reply():
    reply = play(lambda *_: call("pay", amount=200) + "\n" + call("pay", amount=5), [PAY])
    assert (arguments(reply), reply.content, reply.finish_reason) == ([{"amount": 200}], None, "length")


@pytest.mark.parametrize("value", ['The word "blue" is on it', 'print("hi" + x)', 'Buy 5" nails', "A space "])
def test_a_quote_that_is_meant_as_text_is_escaped(value):
    careless = call("note", text="@").replace("@", value)

    def script(written, _):
        plain = written.replace(b"\\", b"").decode()
        return written.decode() + careless[len(plain) :]

    assert arguments(play(script, [NOTE], f"Note: {value}")) == [{"text": value}]


def test_an_unsatisfiable_schema_is_still_refused():
    with pytest.raises(cgen.RequestError, match="no value can meet"):
        play(lambda *_: "", [tool("pay", amount={"type": "integer", "minimum": 9, "maximum": 1})])
