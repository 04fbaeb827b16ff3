"""cgen in front of a running vLLM on loopback: beside vLLM's own tool parser, in every dialect, and under load."""

import argparse
import asyncio
import contextlib
import json
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import cgen
from bench.harness import command, http_server
from cgen.bench import workload
from cgen.bench.regex_parsing import Call, calls_of
from cgen.bench.report import intervals
from cgen.bench.scoring import Score, score
from cgen.bench.sides import PLAIN_SAMPLING
from cgen.upstream.client import Client

GREEDY: dict[str, Any] = PLAIN_SAMPLING | {"temperature": 0}
NUM_STREAMS = 64
FAN = workload.Task(
    id="fan",
    messages=[{"role": "user", "content": "Set the fan to high for 2 hours."}],
    tools=[
        {
            "name": "set_fan",
            "parameters": {
                "type": "object",
                "properties": {"speed": {"enum": ["low", "high"]}, "hours": {"type": "integer", "enum": [1, 2, 3]}},
                "required": ["speed", "hours"],
            },
        }
    ],
)


def calls(engine: cgen.Engine, options: argparse.Namespace) -> None:
    """The sides take turns to go first. Each has its own salt, so that neither reads what the other has cached."""
    settings, salt = GREEDY | {"max_tokens": options.max_tokens}, secrets.token_hex(8)

    def ours(task: workload.Task) -> tuple[list[Call] | None, str]:
        reply = engine.generate(task.messages, task.tools, cache_salt=salt, **settings)
        return calls_of(reply.tool_calls), reply.finish_reason

    def theirs(task: workload.Task) -> tuple[list[Call] | None, str]:
        body = {"messages": task.messages, "tools": task.tools, "cache_salt": salt} | settings
        (choice,) = http_server.chat(options.url, body)["choices"]
        with contextlib.suppress(json.JSONDecodeError):
            found = http_server.calls_in(choice["message"])
            if not any(trigger in (choice["message"]["content"] or "") for trigger in engine.dialect.triggers):
                return found, choice["finish_reason"]
        return None, choice["finish_reason"]

    tasks, sides = workload.built_in()[: options.count], {"cgen": ours, "vLLM's parser": theirs}
    scores: dict[str, list[Score]] = {name: [] for name in sides}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for index, task in enumerate(tasks):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            found, reason = sides[name](task)
            seconds[name].append(time.perf_counter() - start)
            scores[name].append(score(task, found, is_cut_off=reason == "length"))
    for name, results in scores.items():
        num_valid, num_right = sum(each.validates for each in results), sum(bool(each.is_right) for each in results)
        num_bad, num_cut = sum(each.has_bad_call for each in results), sum(each.is_cut_off for each in results)
        print(f"{name}, of {len(tasks)}: {num_valid} valid, {num_right} right, {num_bad} invalid, {num_cut} cut off")
    print(f"cgen's time over that of vLLM's parser: {intervals.ratio(*seconds.values()):.2f}")


def dialects(engine: cgen.Engine, options: argparse.Namespace) -> None:
    def attempt(name: str) -> bool:
        settings = GREEDY | {"tool_choice": "set_fan", "reasoning_effort": "none", "max_tokens": 2 * options.max_tokens}
        with cgen.Engine(engine.model, upstream=options.url, dialect=name) as other:
            reply = other.generate(FAN.messages, FAN.tools, **settings)
        return bool(reply.tool_calls) and score(FAN, calls_of(reply.tool_calls)).validates

    with ThreadPoolExecutor(len(names := cgen.dialects())) as pool:
        failed = [name for name, is_valid in zip(names, pool.map(attempt, names), strict=True) if not is_valid]
    print(f"Dialects with a valid call: {len(names) - len(failed)} of {len(names)}", *failed)


def overhead(engine: cgen.Engine, options: argparse.Namespace) -> None:
    """A reply of one token, beside the request that cgen sends for it. This process's CPU time ignores other load."""
    task = workload.built_in()[0]

    def ours() -> None:
        engine.generate(task.messages, task.tools, max_tokens=1, **GREEDY)

    def bare() -> None:
        http_server.send(connection, body, "completions")
        connection.getresponse().read()

    def timed(work: Callable[[], None]) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        return time.perf_counter() - wall, time.process_time() - cpu

    with mock.patch.object(Client, "complete", autospec=True, side_effect=Client.complete) as spy:
        ours()
    body = json.dumps(spy.call_args.args[1]).encode()
    with http_server.connect(options.url) as connection:
        pairs = [(timed(ours), timed(bare)) for _ in range(options.count)]
    wall, cpu = (1000 * statistics.median(a[clock] - b[clock] for a, b in pairs) for clock in (0, 1))
    print(f"With {len(task.tools)} known tools, cgen adds {wall:.1f} ms at the median, and {cpu:.1f} ms of CPU time")


def streams(engine: cgen.Engine, options: argparse.Namespace) -> None:
    async def run() -> tuple[int, list[cgen.Reply]]:
        settings = {"tool_choice": "set_fan", "temperature": 1, "max_tokens": options.max_tokens}
        replies = asyncio.gather(*(engine.agenerate(FAN.messages, FAN.tools, **settings) for _ in range(NUM_STREAMS)))
        most_open = 0
        while not replies.done():
            most_open = max(most_open, engine.load.num_running)
            await asyncio.sleep(0.05)
        return most_open, replies.result()

    engine.generate(FAN.messages, FAN.tools, tool_choice="set_fan", constrain=False, max_tokens=1)  # reads the prompt
    most_open, replies = asyncio.run(run())
    num_valid = sum(bool(reply.tool_calls) and score(FAN, calls_of(reply.tool_calls)).validates for reply in replies)
    print(f"{most_open} streams at once gave {num_valid} valid calls of {NUM_STREAMS}")


PARTS = {part.__name__: part for part in (calls, dialects, overhead, streams)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.upstream", description=__doc__)
    parser.add_argument("url", help="of vLLM, without a key; `calls` needs its --enable-auto-tool-choice and parser")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--count", type=command.positive, default=24, help="requests in `calls` and `overhead`")
    parser.add_argument("--max-tokens", type=command.positive, default=96)
    options = parser.parse_args()
    with command.plain_errors(), cgen.Engine(upstream=options.url) as engine:
        for name in options.parts:
            PARTS[name](engine, options)


if __name__ == "__main__":
    main()
