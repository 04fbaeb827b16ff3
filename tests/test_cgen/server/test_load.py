"""Disconnects, deadlines, overload, closing, and what the metrics say of them."""

import gc
from unittest.mock import Mock

import httpx
import openai
import pytest

import cgen
import tiny
from bench.harness.http_server import connect, read_metrics, running, send
from cgen.server import create_app
from chatting import ENDLESS, HELLO, error_of, post, wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(url, engine, stream):
    left = 'cgen_requests_total{status="499"}'
    before = read_metrics(url)[left]
    with connect(url) as connection:
        send(connection, ENDLESS | {"stream": stream, "n": 2})
        wait_until(lambda: read_metrics(url)["cgen_requests_running"] == 2)
        assert post(url, HELLO).is_success
    wait_until(lambda: engine.load.num_running == engine.load.num_used_blocks == 0, seconds=20)
    assert read_metrics(url)[left] == before + 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 2])
def test_a_deadline_before_any_output_is_a_504(url, stream, n):
    assert error_of(post(url, ENDLESS | {"timeout": 1e-6, "stream": stream, "n": n}), 504)["code"] == "timeout"


def test_a_full_engine_says_429_and_a_closed_one_503():
    with cgen.Engine(tiny.SMALL, max_batch=1, max_queue=0) as engine, running(create_app(engine)) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        stream = client.chat.completions.create(**ENDLESS, stream=True)
        for body in (HELLO, HELLO | {"stream": True}):
            refusal = post(url, body)
            assert error_of(refusal, 429)["type"] == "rate_limit_error"
            assert refusal.headers["retry-after"] == "1"

        engine.close()
        with pytest.raises(openai.APIError, match="closed") as failure:
            list(stream)
        assert failure.value.code == "unavailable"
        error_of(post(url, HELLO), 503)
        error_of(httpx.get(f"{url}/health"), 503)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_for_many_choices_is_refused_once(url, engine, monkeypatch, stream):
    spies = {name: Mock(wraps=getattr(engine, name)) for name in ("agenerate", "astream")}
    for name, spy in spies.items():
        monkeypatch.setattr(engine, name, spy)
    error_of(post(url, HELLO | {"messages": tiny.ask("word " * 9000), "n": 16, "stream": stream}), 400)
    assert sum(spy.call_count for spy in spies.values()) == 1


@pytest.mark.parametrize(
    "fields", [{}, {"tools": [tiny.FAN], "tool_choice": "set_fan", "max_tokens": 24}], ids=["text", "call"]
)
def test_many_choices_count_as_cached_only_what_was_cached_before(url, fields):
    body = HELLO | fields | {"messages": tiny.ask(f"{len(fields)} is a new start. " * 12), "n": 3}
    before = read_metrics(url)
    new, known = (post(url, body).json()["usage"] for _ in range(2))
    added = {name: value - before[name] for name, value in read_metrics(url).items()}
    num_read = [usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in (new, known)]
    assert num_read[0] > 60 > num_read[1]
    assert added["cgen_first_token_seconds_count"] == 6
    assert added["cgen_prompt_tokens_total"] == 6 * new["prompt_tokens"]
    assert added["cgen_prompt_tokens_total"] - added["cgen_cached_tokens_total"] >= sum(num_read)


@pytest.mark.parametrize("kind", [KeyError, BaseException])
def test_a_fault_is_a_500_that_keeps_its_details(url, engine, monkeypatch, caplog, kind):
    async def fail(*_, **__):
        raise kind("inner detail")

    monkeypatch.setattr(engine, "agenerate", fail)
    assert "inner detail" not in error_of(post(url, HELLO), 500)["message"]
    assert "inner detail" in caplog.text


def test_metrics_add_up_to_the_replies(url):
    body = HELLO | {"tools": [tiny.FAN], "tool_choice": "set_fan", "max_tokens": 96}
    before = read_metrics(url)
    usages = [post(url, body).json()["usage"] for _ in range(2)]
    added = {name: value - before[name] for name, value in read_metrics(url).items()}

    assert added['cgen_requests_total{status="200"}'] == added["cgen_tool_calls_total"] == 2
    assert added["cgen_request_seconds_count"] == added["cgen_first_token_seconds_count"] == 2
    assert added["cgen_prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert added["cgen_cached_tokens_total"] >= usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    written = [added[f'cgen_completion_tokens_total{{origin="{name}"}}'] for name in ("forced", "drafted", "sampled")]
    assert sum(written) == sum(usage["completion_tokens"] for usage in usages)
    assert written[0] > 0


def test_a_failed_request_leaves_no_cycle_that_holds_it(url):
    bodies = [
        ENDLESS | {"timeout": 0.01},
        HELLO | {"tool_choice": "absent"},
        HELLO | {"messages": tiny.ask("a " * 9000)},
    ]

    def num_held():
        return sum(type(each).__name__ in ("Query", "Prompt", "Sequence") for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = num_held()
        assert [post(url, body).status_code for body in [*bodies * 4, HELLO]] == [504, 400, 400] * 4 + [200]
        assert num_held() <= before + 3  # the loop's thread may still name the last
    finally:
        gc.enable()
