"""Good, bad and abandoned requests against a loopback server of its own: are all answered, and does anything leak?"""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil

from bench.data import patterned_questions
from bench.data.workload import Task
from bench.harness import command
from bench.harness.http_server import calls_in, connect, read_metrics, send, serving
from bench.harness.scoring import score
from bench.report import tables
from cgen.server.body import MAX_BODY_BYTES

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = {"max_batch": 8, "max_queue": 8, "kv_memory": 2**28, "prefix_cache_tokens": 2048}
NUM_CLIENTS = 6
BURST = 2 * (LIMITS["max_batch"] + LIMITS["max_queue"])
MIX: dict[str, float] = {"call": 2, "streamed call": 1, "text": 2, "streamed text": 2, "disconnect": 2, "deadline": 1}
MIX |= {"broken JSON": 2, "bad field": 2, "deep body": 1, "large body": 0.3, "large schema": 0.7}


@dataclass(frozen=True)
class Probe:
    kind: str
    body: dict[str, Any] | bytes
    statuses: tuple[int, ...] = (200,)
    task: Task | None = None  # if the reply must be a valid call


def switch(values: Sequence[int]) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"to": {"enum": list(values)}}, "required": ["to"]}
    return {"name": "switch", "parameters": schema}


def probe(kind: str, rng: random.Random) -> Probe:
    messages = [{"role": "user", "content": f"Switch to {rng.randrange(1000)}."}]
    text = {"messages": messages, "max_tokens": 3, "temperature": 1, "stream": kind.startswith("streamed")}
    match kind:
        case "call" | "streamed call":
            task = Task(id=kind, messages=messages, tools=[switch([rng.randrange(8), 9])])
            return Probe(kind, text | {"tools": task.tools, "tool_choice": "switch", "max_tokens": 64}, task=task)
        case "disconnect":
            return Probe(kind, text | {"max_tokens": 500, "stream": rng.random() < 0.5})
        case "deadline":
            return Probe(kind, text | {"max_tokens": 20, "timeout": 0.001}, (504,))
        case "overload":
            return Probe(kind, text, (200, 429))
        case "broken JSON":
            whole = json.dumps(text | {"tools": patterned_questions.TOOLS}).encode()
            return Probe(kind, whole[: rng.randrange(len(whole))], (400,))
        case "bad field":
            bad: list[dict[str, Any]] = [{"n": 0}, {"top_p": 2}, {"messages": [{}]}, {"tool_choice": "x"}, {"tools": 1}]
            return Probe(kind, text | rng.choice(bad), (400,))
        case "deep body":
            return Probe(kind, b"[" * 10_000 + b"]" * 10_000, (400,))
        case "large body":
            return Probe(kind, b" " * (MAX_BODY_BYTES + 1), (413,))
        case "large schema":
            return Probe(kind, text | {"tools": [switch(range(120_000))]}, (400,))
    return Probe(kind, text)


def outcome(url: str, probe: Probe) -> str:
    """The status, "left", or what was wrong after "FAULT"."""
    try:
        with connect(url, timeout=120) as connection:
            send(connection, probe.body)
            if probe.kind == "disconnect":
                time.sleep(random.uniform(0, 0.2))
                return "left"
            response = connection.getresponse()
            text = response.read().decode()
        if response.status not in probe.statuses:
            return f"FAULT: status {response.status}"
        is_sound = is_answer(probe, text) if response.status == 200 else json.loads(text)["error"]["message"]
        return str(response.status) if is_sound else "FAULT: a wrong answer"
    except Exception as error:  # whatever it is, the request went unanswered
        return f"FAULT: {error!r}"


def is_answer(probe: Probe, text: str) -> bool:
    if probe.kind.startswith("streamed"):
        *chunks, done = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
        choices = [json.loads(chunk)["choices"][0] for chunk in chunks] if done == "[DONE]" else []
    else:
        choices = json.loads(text)["choices"]
    if probe.task is None:
        return choices[-1]["finish_reason"] in ("stop", "length")
    calls = [call for choice in choices for call in calls_in(choice.get("message") or choice["delta"])]
    return score(probe.task, calls).validates


def held_at_rest(url: str) -> int:
    """The requests and blocks that the server still holds, once it has had time to let go."""
    deadline = time.monotonic() + 10
    while True:
        metrics = read_metrics(url)
        held = sum(metrics[f"cgen_{name}"] for name in ("requests_running", "requests_waiting", "kv_blocks_used"))
        if not held or time.monotonic() > deadline:
            return int(held)
        time.sleep(0.05)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("soak", __doc__)
    parser.set_defaults(model=SMALL)
    parser.add_argument("--count", type=command.positive, default=2000, help="requests (default 2000)")
    parser.add_argument("--rounds", type=command.positive, default=10, help="each ends in overload (default 10)")
    parser.add_argument("--max-growth", type=command.positive, default=32, help="MB over the second half (default 32)")
    options = parser.parse_args(arguments)
    if options.rounds < 2 or options.count < options.rounds * BURST:
        parser.error(f"give at least 2 rounds, and {BURST} requests for each")
    return options


def soak(options: argparse.Namespace) -> tuple[Counter[tuple[str, str]], list[dict[str, int]]]:
    rng, rounds = random.Random(0), []
    outcomes: Counter[tuple[str, str]] = Counter()
    with serving(options.model, threads=options.threads, **LIMITS) as (url, process):
        for number in range(options.rounds):
            count = len(range(number, options.count, options.rounds))
            mixed = rng.choices(list(MIX), list(MIX.values()), k=count - BURST)
            for kinds, num_clients in [(mixed, NUM_CLIENTS), (["overload"] * BURST, BURST)]:
                probes = [probe(kind, rng) for kind in kinds]
                with ThreadPoolExecutor(num_clients) as pool:
                    outcomes.update(zip(kinds, pool.map(lambda each: outcome(url, each), probes), strict=True))
            held, megabytes = held_at_rest(url), psutil.Process(process.pid).memory_info().rss // 10**6
            rounds.append({"requests": outcomes.total(), "held at rest": held, "resident MB": megabytes})
    return outcomes, rounds


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with command.plain_errors():
        outcomes, rounds = soak(options)
    growth = rounds[-1]["resident MB"] - rounds[(len(rounds) - 1) // 2]["resident MB"]  # the caches fill at first
    checks = {
        "every request got its answer or its error": not any(text.startswith("FAULT") for _, text in outcomes),
        "overload was refused": outcomes["overload", "429"] > 0,
        "nothing was held at rest": not any(each["held at rest"] for each in rounds),
        f"memory grew by at most {options.max_growth} MB": growth <= options.max_growth,
    }
    results: dict[str, Any] = {
        "Outcomes": [
            {"kind": kind, "outcome": text, "count": count} for (kind, text), count in sorted(outcomes.items())
        ],
        "Rounds": rounds,
        "Checks": [{"check": check, "passed": has_passed} for check, has_passed in checks.items()],
    }
    markdown = "".join(tables.table(title, rows) for title, rows in results.items())
    tables.save(options.out, "soak", results | {"setting": command.setting(options)}, markdown)
    print(markdown, end="", flush=True)
    if not all(checks.values()):
        raise SystemExit("error: a check failed")


if __name__ == "__main__":
    main()
