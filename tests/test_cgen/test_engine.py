"""The promise and the options, through the public calls."""

import json
from typing import Literal

import pydantic
import pytest

import cgen
from tiny import FAN, SMALL, WEATHER, ask, assert_valid, tool

HOT = {"temperature": 1.5, "max_tokens": 200}


def test_a_function_is_called_and_its_result_goes_back():
    def set_fan(speed: Literal["low", "high"]) -> str:
        """Set the fan."""
        return f"The fan is on {speed}."

    messages = ask("Turn the fan up.")
    reply = cgen.generate(messages, [set_fan], model=SMALL, tool_choice="set_fan")
    (call,) = reply.tool_calls
    assert (reply.finish_reason, reply.content, call.type) == ("tool_calls", None, "function")
    result = call.run()
    assert result == set_fan(**json.loads(call.function.arguments))
    messages += [json.loads(json.dumps(reply.message)), {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = cgen.generate(messages, [set_fan], model=SMALL, tool_choice="none", max_tokens=8)
    assert answer.content
    again = cgen.generate(messages, [set_fan], model=SMALL, tool_choice="none", max_tokens=1)
    assert again.usage.cached_tokens > 0  # the same engine served both

    outcome = cgen.act("Turn the fan up.", [set_fan], model=SMALL, tool_choice="set_fan", max_steps=1, max_tokens=30)
    assert [message["role"] for message in outcome.messages] == ["user", "assistant", "tool", "assistant"]
    assert outcome.messages[2]["content"] == result and outcome.content


@pytest.mark.parametrize("name", cgen.dialects())
def test_a_hot_random_model_gives_only_valid_calls_in_every_dialect(name, tiny_fp8):
    switch = tool("switch", state={"enum": ["on", "off"]}, room={"type": "string", "enum": ["hall", "attic"]})
    options = HOT | {"tool_choice": "required", "reasoning_effort": "none"}
    requests = [{"messages": ask("Help."), "tools": [FAN, switch], "seed": seed, **options} for seed in range(3)]
    with cgen.Engine(tiny_fp8, dialect=name) as engine:
        replies = engine.batch(requests)
    for reply in replies:
        assert reply.tool_calls
        assert reply.content is None
        assert_valid(reply, [FAN, switch])
        parsed = cgen.dialect(name).parse(reply.text, [FAN, switch]).tool_calls
        if reply.finish_reason == "tool_calls":
            assert [call.function for call in parsed] == [call.function for call in reply.tool_calls]


def test_forced_tokens_cost_no_pass(plain_engine):
    reply = plain_engine.generate(ask("Fan."), [FAN, WEATHER], tool_choice="set_fan")
    stats = reply.stats
    assert stats.forced > stats.sampled == stats.forward_passes + 1
    assert stats.forced + stats.sampled == reply.usage.completion_tokens


def test_a_cut_call_is_neither_returned_nor_leaked(engine):
    options = {"tool_choice": "set_fan"}
    whole = engine.generate(ask("Fan."), [FAN], **options)
    for limit in range(1, whole.usage.completion_tokens):
        reply = engine.generate(ask("Fan."), [FAN], max_tokens=limit, **options)
        assert (reply.finish_reason, reply.content, reply.usage.completion_tokens) == ("length", None, limit)
        assert len(reply.tool_calls) == ("}}" in reply.text)


def test_what_the_mask_cannot_express_is_resampled(engine):
    greedy = engine.generate(
        ask("Pick."), [tool("pick", side={"type": "string", "pattern": "^[ab]$"})], tool_choice="pick"
    )
    first = json.loads(greedy.tool_calls[0].function.arguments)["side"]
    picky = [tool("pick", side={"type": "string", "pattern": "^[ab]$", "not": {"pattern": first}})]
    replies = []
    for seed in range(8):
        try:
            items = list(engine.stream(ask("Pick."), picky, tool_choice="pick", seed=seed, temperature=2))
        except cgen.InvalidCallError:
            continue
        assert [item.kind for item in items] == ["call_end", "finish"]
        assert_valid(items[-1], picky)
        replies.append(items[-1])
    assert any(reply.stats.resamples for reply in replies)


def test_a_call_that_keeps_failing_names_the_tool_and_keyword(engine):
    hopeless = tool("pick", side={"type": "string", "pattern": "^[ab]$", "not": {"pattern": "a|b"}})
    with pytest.raises(cgen.RequestError, match=r"pick.*not"):
        engine.generate(ask("Pick."), [hopeless], tool_choice="pick")


def test_stop_strings_end_the_text_even_across_tokens(engine):
    text = engine.generate(ask("Describe the sea."), max_tokens=30).content
    for stop in (text[20:31], text[40]):
        items = list(engine.stream(ask("Describe the sea."), max_tokens=30, stop=[stop, text[10:15] + "\0"]))
        assert items[-1].content == "".join(item.text for item in items[:-1]) == text[: text.index(stop)]
        assert items[-1].finish_reason == "stop"


def test_an_answer_follows_a_pydantic_response_format(engine):
    class Verdict(pydantic.BaseModel):
        is_wet: bool

    reply = engine.generate(ask("Is the sea wet?"), response_format=Verdict, seed=1, **HOT)
    assert reply.parsed == Verdict.model_validate_json(reply.content)


def test_json_mode_shows_no_schema_and_drops_none_that_is_given(engine):
    schema = {"type": "object", "properties": {"grade": {"enum": ["A1"]}}, "required": ["grade"]}
    described = {"type": "json_schema", "json_schema": {"schema": schema, "description": "An exam's grade."}}
    assert '"type"' not in engine.render(ask("Grade?"), response_format={"type": "json_object"}).text
    assert "An exam's grade." in engine.render(ask("Grade?"), response_format=described).text
    reply = engine.generate(ask("Grade?"), response_format={"type": "json_object", "schema": schema})
    assert reply.parsed == json.loads(reply.content) == {"grade": "A1"}


@pytest.mark.parametrize("temperature", [1e-320, 1e39, 1e308])
def test_any_finite_temperature_gives_a_valid_call(engine, temperature):
    reply = engine.generate(ask("Fan."), [FAN], tool_choice="set_fan", temperature=temperature, top_p=0.9)
    assert reply.tool_calls
    assert_valid(reply, [FAN])


def test_render_counts_a_prompt_that_is_too_long(engine):
    assert len(engine.render(ask("word " * 20_000)).token_ids) > 20_000


def test_a_prompt_of_long_tokens_fits_to_the_last(tiny_folder):
    with cgen.Engine(tiny_folder) as engine:
        assert 2020 < engine.generate(ask(" international" * 2000), max_tokens=1).usage.prompt_tokens < 2048


def test_logprobs_cover_every_token(engine):
    reply = engine.generate(ask("Fan."), [FAN], tool_choice="set_fan", logprobs=True, top_logprobs=2)
    assert bytes(byte for entry in reply.logprobs for byte in entry.bytes).decode() == reply.text
    for token, entry in zip(reply.tokens, reply.logprobs, strict=True):
        assert entry.top_logprobs[0].token == entry.token
        assert entry.logprob == 0 if token.origin == "forced" else entry.logprob <= 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 1}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ""}, "stop"),
        ({"logit_bias": {10**9: 1}}, "logit_bias"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "response_format"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"tool_choice": "open_door"}, "open_door"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice"),
        ({"tools": [tool("broken", size={"type": "huge"})]}, "broken"),
        ({"messages": ask("word " * 10**5)}, "more tokens than the context's 8,192"),
        ({"messages": ask("") * 9000}, "characters, far more than the context"),
        ({"chat_template_kwargs": {"notes": "a" * 10**6}}, "chat_template_kwargs: over"),
        ({"messages": ask("word " * 9000)}, "context holds 8192"),
        ({"messages": ask("word " * 10**6)}, "characters, far more than the context"),
    ],
)
def test_bad_input_is_named_and_the_engine_stays_usable(engine, options, cause):
    with pytest.raises(cgen.RequestError, match=cause):
        engine.generate(**{"messages": ask("Hi"), "tools": [FAN]} | options)
    assert engine.generate(ask("Hi"), max_tokens=1).usage.completion_tokens == 1
