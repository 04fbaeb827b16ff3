"""Replies that end, and say something."""

import json

import pytest

import cgen
from cgen_grammars import Markers
from scripted import play
from tiny import FAN, ask, tool

HERMES = cgen.dialect("hermes")
FAN_CALL = HERMES.render([{"name": "set_fan", "arguments": {"speed": "low", "hours": 1}}])


def thinker(written, _):
    thought, closer, _ = written.partition(b"</think>")
    return thought.decode() + "</think>\n\n" + FAN_CALL if closer else "<think>" + "é" * 400 + "</think>\n\n" + FAN_CALL


@pytest.mark.parametrize(
    ("options", "num_bytes"),
    [
        ({"thinking_token_budget": 0}, 0),
        ({"thinking_token_budget": 15}, 16),  # never inside a character
        ({"thinking_token_budget": 16, "constrain": False}, 16),
        ({"reasoning_effort": "low"}, 512),
        ({"reasoning_effort": "low", "thinking_token_budget": 8}, 8),
        ({"reasoning_effort": "low", "thinking_token_budget": -1}, 800),
        ({"reasoning_effort": "low", "reads_effort": True}, 800),
        ({"tool_choice": "required", "max_tokens": 400}, 200),
        ({}, 800),
    ],
)
def test_reasoning_ends_at_its_budget_and_the_call_follows(options, num_bytes):
    reply = play(thinker, [FAN], reasoning="optional", **options)
    assert (reply.reasoning or "", reply.finish_reason) == ("é" * (num_bytes // 2), "tool_calls")


def test_a_model_without_reasoning_ignores_the_budget(engine):
    request = {"messages": ask("Fan."), "tools": [FAN], "tool_choice": "set_fan"}
    assert engine.generate(**request, thinking_token_budget=0).text == engine.generate(**request).text


@pytest.mark.parametrize("dialect", cgen.dialects())
@pytest.mark.parametrize("nothing", ["", " \n"])
def test_a_model_that_says_nothing_is_asked_for_words(dialect, nothing):
    found = cgen.dialect(dialect)
    answer = found.answer if found.answer and not found.answer.optional else Markers("")
    thought = f"Hm.{found.reasoning.close}{found.reasoning.after}" if found.reasoning else ""

    def script(_, attempt):
        return thought + answer.open + ("Hello." if attempt else nothing) + answer.close

    reply = play(script, [FAN], dialect=dialect, reasoning="open" if thought else "off")
    assert (reply.content, reply.reasoning, reply.stats.resamples) == ("Hello.", "Hm." if thought else None, 1)


def test_an_empty_list_of_calls_is_no_reply(engine):
    reply = play(lambda _, attempt: "Hi." if attempt else "<tool_call>[]</tool_call>", [FAN], dialect="smollm2")
    assert (reply.text, reply.finish_reason) == ("Hi.", "stop")
    assert engine.generate(ask("Hi"), logit_bias={2: 100}).content


def tagging(values, count=1):
    return HERMES.render([{"name": "tag", "arguments": {"tags": values}}] * count)


TAG = tool("tag", tags={"type": "array"})


def test_a_loop_in_a_call_is_sampled_again():
    texts = [tagging(["cat", "fur"] * count) for count in (900, 1)]
    reply = play(lambda _, attempt: texts[attempt], [TAG])
    assert (reply.tool_calls[0].function.arguments, reply.stats.resamples) == ('{"tags": ["cat", "fur"]}', 1)


def test_a_loop_in_a_json_answer_is_sampled_again():
    answer = {"response_format": {"type": "json_object"}}
    assert play(lambda _, attempt: json.dumps({"a": "ha" * (1 if attempt else 900)}), **answer).content == '{"a": "ha"}'


@pytest.mark.parametrize(("text", "has_calls"), [(tagging(["cat"] * 2000), False), (tagging(["cat"], 200), True)])
def test_a_loop_that_will_not_end_cuts_the_reply(text, has_calls):
    reply = play(lambda *_: text, [TAG])
    assert (reply.finish_reason, bool(reply.tool_calls)) == ("length", has_calls)
    assert reply.usage.completion_tokens < 1500


def test_a_real_models_loop_ends_early(engine):
    tags = tool("tag", "Add tags.", tags={"type": "array", "items": {"type": "string"}})
    reply = engine.generate(ask("Add twenty tags about cats."), [tags], tool_choice="required", max_tokens=600)
    assert reply.stats.resamples and reply.usage.completion_tokens < 600


def test_a_model_that_insists_may_repeat_for_longer():
    text = tagging([0] * 150)
    assert play(lambda *_: text, [TAG], "A gross of zeros, and six more.").text == text


@pytest.mark.parametrize(
    ("values", "question", "schema"),
    [
        ([0] * 600, "Give 600 zeros.", {}),
        ([[0] * 30] * 30, "A 30x30 grid of zeros.", {}),
        (["on", "off"] * 300, "Tag these: " + "on off " * 300, {}),
        (["-" * 3 + "\n" * 700], "Keep this: ---" + "\n" * 700, {}),
        ([0] * 1500, "Zeros.", {"minItems": 1500}),
        (list(range(1000, 1400)), "Count.", {}),
    ],
    ids=["counted", "grid", "copied", "copied breaks", "schema", "no loop"],
)
def test_data_that_really_repeats_is_left_alone(values, question, schema):
    text = tagging(values)
    reply = play(lambda *_: text, [tool("tag", tags={"type": "array", **schema})], question)
    assert (json.loads(reply.tool_calls[0].function.arguments)["tags"], reply.stats.resamples) == (values, 0)


def test_a_short_loop_that_max_tokens_would_cut_is_sampled_again():
    texts = [tagging(["a long tag about a cat"] * count) for count in (9, 1)]
    assert play(lambda _, attempt: texts[attempt], [TAG], max_tokens=190).text == texts[1]
