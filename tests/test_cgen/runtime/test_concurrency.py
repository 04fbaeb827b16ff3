"""Many callers, limits and endings."""

import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cgen
import cgen.runtime.loop
from cgen.runtime.worker import start_check
from tiny import FAN, ask, tool

ENDLESS = {"logit_bias": {100: 100}}


def test_threads_tasks_and_streams_get_the_reply_of_a_lone_call(engine):
    requests = [{"messages": ask(f"Name {count} birds."), "max_tokens": 12} for count in range(2, 8)]
    expected = [engine.generate(**request).content for request in requests]

    async def streamed(request):
        return "".join([item.text async for item in engine.astream(**request) if item.kind == "text"])

    async def gather():
        whole = await asyncio.gather(*(engine.agenerate(**request) for request in requests))
        return [reply.content for reply in whole], await asyncio.gather(*map(streamed, requests))

    with ThreadPoolExecutor(6) as pool:
        assert [reply.content for reply in pool.map(lambda request: engine.generate(**request), requests)] == expected
    assert asyncio.run(gather()) == (expected, expected)


def test_partial_calls_join_to_the_whole_call(engine):
    *events, reply = engine.stream(ask("Fan."), [FAN], tool_choice="set_fan", partial_calls=True)
    assert (events[0].kind, events[0].text, events[-1].tool_call) == ("call_start", "set_fan", reply.tool_calls[0])
    assert "".join(event.text for event in events[1:-1]) == reply.tool_calls[0].function.arguments


def assert_idle(engine):
    engine.generate(ask("Hi"), max_tokens=2)  # cancelled work goes at the next step
    load = engine.load
    assert (load.num_running, load.num_waiting, load.num_used_blocks) == (0, 0, 0)


def test_leaving_a_stream_or_cancelling_a_task_frees_the_work(engine):
    for _ in engine.stream(ask("Hi"), **ENDLESS):
        break
    assert_idle(engine)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.agenerate(ask("Hi"), **ENDLESS), 0.2))
    assert_idle(engine)


def test_a_deadline_ends_the_request(engine):
    with pytest.raises(TimeoutError, match="timeout"):
        engine.generate(ask("Hi"), timeout=0.05, **ENDLESS)
    assert_idle(engine)


def test_a_full_engine_refuses_and_a_closed_one_fails_what_runs(engine):
    other = cgen.Engine(engine.model, max_batch=1, max_queue=0)
    stream = other.stream(ask("Hi"), **ENDLESS)
    next(stream)
    with pytest.raises(cgen.BusyError, match="max_queue"):
        other.generate(ask("Hi"))
    assert engine.generate(ask("Hi"), max_tokens=3).content  # two engines share the process
    other.close()
    with pytest.raises(cgen.ClosedError):
        list(stream)
    with pytest.raises(cgen.ClosedError):
        other.generate(ask("Hi"))


class Panic(BaseException):
    """As Rust libraries raise."""


def panic(*_, **__):
    raise Panic


def test_one_failure_touches_no_other_request(engine, monkeypatch):
    sample = cgen.runtime.loop.sample
    monkeypatch.setattr(cgen.runtime.loop, "sample", lambda *given: sample(*given) if given[2].seed else panic())
    healthy = engine.stream(ask("Hi"), seed=1, max_tokens=60, **ENDLESS)
    next(healthy)
    with pytest.raises(RuntimeError, match="internal error: Panic"):
        engine.generate(ask("Hi"), seed=0)
    monkeypatch.setattr("cgen.core.sequence.Constraint", panic)
    with pytest.raises(RuntimeError, match="internal error: Panic"):
        asyncio.run(engine.agenerate(ask("Hi")))
    assert list(healthy)[-1].usage.completion_tokens == 60


def test_a_fault_in_the_loop_leaves_no_caller_waiting(tiny_folder, monkeypatch):
    engine = cgen.Engine(tiny_folder)
    monkeypatch.setattr(cgen.runtime.loop.Loop, "add", panic)
    with pytest.raises(cgen.ClosedError, match="internal error"):
        engine.generate(ask("Hi"))
    assert engine.is_closed


def test_a_slow_check_holds_up_only_its_own_request_and_changes_no_token(engine, monkeypatch):
    picky = tool("pick", number={"type": "integer", "minimum": 10, "maximum": 99, "not": {"multipleOf": 3}})
    options = {"messages": ask("Pick two."), "tools": [picky], "tool_choice": "required", "temperature": 2}
    replies = ((seed, engine.generate(**options, seed=seed, max_tokens=80)) for seed in range(20))
    seed, expected = next((seed, reply) for seed, reply in replies if reply.stats.resamples)
    is_checking, may_end = threading.Event(), threading.Event()

    def start_slowly(check):
        is_checking.set()
        return start_check(lambda: may_end.wait() and not time.sleep(0.02) and check())

    monkeypatch.setattr("cgen.engine.start_check", start_slowly)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(engine.generate, **options, seed=seed, max_tokens=80)
        try:
            assert is_checking.wait(60)
            assert engine.generate(ask("Hi"), max_tokens=3, timeout=60).content and not slow.done()
        finally:
            may_end.set()
    assert (slow.result().text, slow.result().stats.resamples) == (expected.text, expected.stats.resamples)


def test_a_batch_keeps_its_replies_when_one_request_fails(engine):
    hopeless = tool("pick", side={"type": "string", "pattern": "^[ab]$", "not": {"pattern": "a|b"}})
    good = {"messages": ask("Hi"), "max_tokens": 3}
    requests = [good, {"messages": ask("Pick."), "tools": [hopeless], "tool_choice": "pick"}, good | {"timeout": 1e-9}]
    with pytest.raises(cgen.InvalidCallError, match=r"requests\[1\]: .*pick") as raised:
        engine.batch([*requests, good])
    kinds = [type(each) for each in raised.value.replies]
    assert kinds == [cgen.Reply, cgen.InvalidCallError, TimeoutError, cgen.Reply]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_told_at_once_what_to_do(engine):
    def child():
        for call in (lambda: engine.generate(ask("Hi")), lambda: cgen.Engine(engine.model)):
            with pytest.raises(cgen.ClosedError, match="spawn"):
                call()
        assert engine.is_closed
        engine.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert engine.generate(ask("Hi"), max_tokens=2).content


def test_a_batch_may_exceed_the_queue_and_names_a_bad_request(tiny_folder):
    with cgen.Engine(tiny_folder, max_batch=2, max_queue=0) as engine:
        requests = [{"messages": ask("Hi"), "max_tokens": count, **ENDLESS} for count in (9, 1, 5, 2, 7)]
        assert [reply.usage.completion_tokens for reply in engine.batch(requests)] == [9, 1, 5, 2, 7]
        with pytest.raises(cgen.RequestError, match=r"requests\[5\]: messages"):
            engine.batch([*requests, {}])


def test_a_batch_keeps_tools_that_come_as_an_iterator(engine):
    (reply,) = engine.batch([{"messages": ask("Fan."), "tools": iter([FAN]), "tool_choice": "set_fan"}])
    assert [call.function.name for call in reply.tool_calls] == ["set_fan"]


def test_a_short_request_passes_a_long_prompt(engine):
    async def race():
        long = asyncio.create_task(engine.agenerate(ask("tick tock " * 900), max_tokens=1))
        while not engine.load.num_running:
            await asyncio.sleep(0)
        await engine.agenerate(ask("Hi"), max_tokens=2)
        return long.done()

    assert not asyncio.run(race())


def test_a_forgotten_engine_stops_its_thread(tiny_folder):
    before = set(threading.enumerate())
    cgen.Engine(tiny_folder).generate(ask("Hi"), max_tokens=1)
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "cgen"]


def test_a_program_exits_with_work_in_flight_and_torch_settings_untouched(tiny_folder):
    program = f"""
import sys, cgen
cgen.dialect("hermes")
assert "torch" not in sys.modules
import torch
settings = lambda: (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype())
before = settings()
stream = cgen.Engine({str(tiny_folder)!r}, threads=1).stream({ask("Hi")!r}, **{ENDLESS!r})
next(stream)
assert settings() == before
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
