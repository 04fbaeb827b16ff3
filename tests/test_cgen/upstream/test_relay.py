"""Replies through a server, whatever it does on the way."""

import asyncio
import json
import time

import pytest

import cgen
from bench.data import packages
from scripted_engine import call
from tiny import FAN, WEATHER, assert_valid, tool
from upstream_server import MODEL, says

QUESTION = "Is it raining in Oslo? Set the fan to low for 2 hours."
OSLO = call("get_weather", city="Oslo")
LOW = call("set_fan", speed="low", hours=2)
TOOLS = [WEATHER, FAN]


def calls(reply):
    return [(each.function.name, json.loads(each.function.arguments)) for each in reply.tool_calls]


def grammars(upstream):
    sent = (body.get("structured_outputs", {}).get("grammar") for body in upstream.bodies)
    return [grammar and ("turn" if "get_weather" in grammar else "token") for grammar in sent]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("spelling", ["usual", "letters", "longest"])
def test_a_turn_is_one_request_however_the_server_cuts_forced_text(relayed, upstream, choice, spelling):
    upstream.model = says(f"{OSLO}\n{LOW}")
    if spelling == "letters":
        upstream.encode = lambda text: upstream.stock.tokenize_str(text[0])
    if spelling == "longest":
        upstream.encode = upstream.stock.greedy_tokenize
    reply = relayed.generate(QUESTION, TOOLS, tool_choice=choice, temperature=0)
    assert calls(reply) == [("get_weather", {"city": "Oslo"}), ("set_fan", {"speed": "low", "hours": 2})]
    assert reply.text == f"{OSLO}\n{LOW}"
    assert grammars(upstream) == ["turn"]
    assert upstream.bodies[0]["prompt"] == relayed.render(QUESTION, TOOLS, tool_choice=choice).token_ids
    assert reply.usage.cached_tokens == 16


def test_a_call_that_fails_its_check_is_written_again_and_what_came_before_stays(relayed, upstream):
    pair = tool("pair", tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    upstream.model = says(*(f"{OSLO}\n{call('pair', tags=['Oslo', second])}" for second in ("Oslo", "fan")))
    *events, reply = relayed.stream(QUESTION, [WEATHER, pair], tool_choice="required")
    assert calls(reply) == [("get_weather", {"city": "Oslo"}), ("pair", {"tags": ["Oslo", "fan"]})]
    assert [event.tool_call for event in events] == reply.tool_calls
    assert reply.stats.resamples >= 1


def test_reasoning_is_closed_at_its_budget(upstream, upstream_url):
    def model(written, _):
        before, closer, after = written.partition("</think>")
        return OSLO[len(after) :] if closer else ("<think>" + " Hm" * 100)[len(before) :]

    with cgen.Engine(MODEL, upstream=upstream_url, chat_template=packages.chat_template("qwen3")) as engine:
        upstream.model = model
        reply = engine.generate(QUESTION, TOOLS, thinking_token_budget=6)
    assert calls(reply) == [("get_weather", {"city": "Oslo"})], reply.text
    assert 0 < reply.reasoning.count("Hm") <= 6


@pytest.mark.parametrize("count", [0, 3, 19])
@pytest.mark.parametrize("fault", ["drop", "early end", "error", "garbage"])
def test_a_broken_stream_goes_on_where_it_was(relayed, upstream, fault, count):
    upstream.model, upstream.faults = says(OSLO), [(fault, count)]
    reply = relayed.generate(QUESTION, TOOLS, tool_choice="required")
    assert reply.text == OSLO and reply.finish_reason == "tool_calls"
    assert grammars(upstream) == ["turn", "token"]


@pytest.mark.parametrize(("status", "expected"), [(400, ["turn", "token"]), (429, ["turn", "turn"])])
def test_a_refused_request_is_tried_again(relayed, upstream, status, expected):
    upstream.model, upstream.faults = says(OSLO), [status]
    assert relayed.generate(QUESTION, TOOLS).text == OSLO
    assert grammars(upstream) == expected


def test_the_mask_holds_without_the_turns_grammar(relayed, upstream):
    upstream.model, upstream.faults = says(call("open_door", speed=3), call("set_fan", hours="two")), [400]
    reply = relayed.generate(QUESTION, [FAN], tool_choice="set_fan")
    assert len(reply.tool_calls) == 1 and len(upstream.bodies) > 2
    assert_valid(reply, [FAN])


def test_a_grammar_past_llguidances_usual_limits_is_not_sent(relayed, upstream, monkeypatch):
    monkeypatch.setattr("llguidance.LLMatcher.validate_grammar", lambda _: "too large")
    upstream.model = says(OSLO)
    assert relayed.generate(QUESTION, [WEATHER, tool("unseen")]).text == OSLO
    assert grammars(upstream) == ["token"]


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (400, cgen.RequestError, "refused the request: no"),
        (429, cgen.BusyError, "is busy"),
        (500, cgen.UpstreamError, r"failed \(500"),
        (307, cgen.UpstreamError, r"failed \(307"),
        (("drop", 0), cgen.UpstreamError, "connection"),
        (("error", 0), cgen.UpstreamError, "out of memory"),
        (("early end", 0), cgen.UpstreamError, "ignores the grammar; start it with --structured-outputs"),
    ],
)
def test_a_lasting_failure_is_a_clear_error_and_the_engine_goes_on(relayed, upstream, fault, error, words):
    upstream.faults = [fault] * 9
    with pytest.raises(error, match=words):
        relayed.generate(QUESTION, TOOLS, tool_choice="required")
    assert len(upstream.bodies) <= 4
    upstream.faults = []
    assert relayed.generate("Hi").content == "Hello."


def test_a_server_that_stops_applying_grammars_gets_no_invalid_call_through(relayed, upstream):
    upstream.model, upstream.applies_grammars = says(call("open_door")), False
    with pytest.raises(cgen.UpstreamError, match="ignores the grammar"):
        relayed.generate(QUESTION, TOOLS, tool_choice="required")


def test_a_deadline_and_a_cancellation_reach_the_server(relayed, upstream):
    upstream.faults = [("hang", 1)] * 2
    stream = relayed.stream("Hi")
    assert next(stream).text == "Hello" and len(upstream.open) == relayed.load.num_running == 1
    stream.close()
    wait_until(lambda: len(upstream.open) == relayed.load.num_running == 0)
    with pytest.raises(TimeoutError, match=r"^timeout: "):
        relayed.generate("Hi", timeout=0.1)
    wait_until(lambda: not upstream.open)


def test_a_silent_server_times_out_and_closing_ends_its_streams(upstream, upstream_url, monkeypatch):
    with cgen.Engine(MODEL, upstream=upstream_url) as engine:
        upstream.faults = [("hang", 1)]
        next(stream := engine.stream("Hi"))
    with pytest.raises(cgen.ClosedError):
        list(stream)
    wait_until(lambda: not upstream.open)

    with cgen.Engine(MODEL, upstream=upstream_url) as engine:
        monkeypatch.setattr("cgen.upstream.client.SILENT_SECONDS", 0.05)
        upstream.faults = [("hang", 0)]
        with pytest.raises(TimeoutError, match="sent nothing"):
            engine.generate("Hi")


def test_64_streams_are_open_at_once(relayed, upstream):
    async def ask_all():
        return await asyncio.gather(*(relayed.agenerate(f"Hi {index}", timeout=120) for index in range(64)))

    upstream.holds_until = 64
    assert [reply.content for reply in asyncio.run(ask_all())] == ["Hello."] * 64


def test_options_reach_the_server(relayed, upstream):
    options = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 1, "max_tokens": 9}
    replies = [relayed.generate("Hi", seed=seed, logit_bias={5: -3}, top_logprobs=3, **options) for seed in (1, 1, 2)]
    first, again, other = upstream.bodies
    assert first.items() >= (options | {"logit_bias": {"5": -3}, "logprobs": 3}).items()
    assert first["seed"] == again["seed"] != other["seed"]
    entry = replies[0].logprobs[0]
    assert (entry.token, entry.logprob, [top.logprob for top in entry.top_logprobs]) == ("Hello", -0.25, [-0.25, -2])
    assert relayed.generate("Hi", temperature=1, top_p=0).content == "Hello."
    with pytest.raises(cgen.RequestError, match="temperature"):
        relayed.generate("Hi", temperature=3)


def test_limits_and_stop_strings_are_cgens_own(relayed, upstream):
    upstream.model = says("One two three four.")
    assert relayed.generate("Hi", stop=" three").content == "One two"
    cut = relayed.generate("Hi", max_tokens=2)
    assert (cut.content, cut.finish_reason) == ("One two", "length")
    assert relayed.generate("Hi", constrain=False).content == "One two three four."
    assert grammars(upstream)[-1] is None
    with pytest.raises(cgen.ContextLengthError, match="2048"):
        relayed.generate("word " * 2100)


def test_each_owner_has_its_own_salt(relayed, upstream):
    owners = [{}, {"cache_scope": "a/b"}, {"cache_salt": "a/b"}, {"cache_scope": "a/b", "cache_salt": "c"}]
    for owner in owners * 2:
        relayed.generate("Hi", **owner)
    salts = [body.get("cache_salt") for body in upstream.bodies]
    assert salts[0] is None and salts[:4] == salts[4:] and len(set(salts)) == 4
    assert all(salt.isalnum() for salt in salts[1:4])  # vLLM refuses some characters
