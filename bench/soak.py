"""Good, bad, dear and abandoned requests against a server of its own: are all answered, and does anything leak?"""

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
from bench.harness import command
from bench.harness.http_server import calls_in, connect, read_metrics, send, serving
from bench.serving import talker
from cgen.bench.report import tables
from cgen.server.body import MAX_BODY_BYTES

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = {"max_batch": 8, "max_queue": 16, "kv_memory": 2**28, "prefix_cache_tokens": 2048}
NUM_CLIENTS = 6
BURST = 2 * (LIMITS["max_batch"] + LIMITS["max_queue"])
MIX: dict[str, float] = {"call": 2, "streamed call": 1, "text": 2, "streamed text": 2, "disconnect": 2, "deadline": 1}
MIX |= {"broken JSON": 2, "bad field": 2, "deep body": 1, "large body": 0.3, "long prompt, n=16": 0.5}
MAX_DEAR_SECONDS, MAX_HEALTH_SECONDS, MAX_SLOWDOWN = 2, 0.5, 2
Row = dict[str, Any]


def dear_schemas(number: int) -> dict[str, dict[str, Any]]:
    """Schemas that cost a plain compiler or validator minutes or gigabytes. `number` keeps them out of caches."""
    branches = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(24)}
    key = f"{number:a<48}!"
    layers: dict[str, Any] = {"type": "object", "properties": {"x": {"const": number}}, "required": ["x"]}
    for _ in range(15):
        layers = {"allOf": [layers], "unevaluatedProperties": False}
    return {
        "nested anyOf": {"$ref": "#/$defs/d0", "$defs": branches | {"d24": {"const": number}}},
        "backtracking key": {"const": {key: 1}, "patternProperties": {"^([a-z0-9]+_?)+$": {}}},
        "nested allOf": layers,
        "huge repeat": {"type": "string", "pattern": f"^(x{number}|((a{{1000}}){{1000}}){{100}})$", "maxLength": 9},
        "huge enum": {"enum": list(range(number, number + 120_000))},
    }


DEAR = [*dear_schemas(0), "long prompt, n=16", "many values"]


@dataclass(frozen=True)
class Probe:
    kind: str
    body: dict[str, Any] | bytes
    statuses: tuple[int, ...] = (200,)
    values: Sequence[int] = ()  # if given, the reply must be a call that switches to one of them


def switch(values: Sequence[int], mode: dict[str, Any] | None = None) -> dict[str, Any]:
    """A tool, with a second argument of the schema `mode`."""
    properties = {"to": {"enum": list(values)}} | ({"mode": mode} if mode else {})
    shared = {"$defs": mode.pop("$defs")} if mode and "$defs" in mode else {}
    schema = {"type": "object", "properties": properties, "required": list(properties), **shared}
    return {"name": "switch", "parameters": schema}


def probe(kind: str, rng: random.Random) -> Probe:
    """Each brings tools that the server has not seen."""
    values = rng.sample(range(10**6), 2)
    messages = [{"role": "user", "content": f"Switch to {values[0]}."}]
    text = {"messages": messages, "max_tokens": 3, "temperature": 1, "stream": kind.startswith("streamed")}
    text |= {"tools": [switch(rng.sample(range(10**6), 8000))], "tool_choice": "none"}  # these fill the caches
    call = text | {"tools": [switch(values)], "tool_choice": "switch", "max_tokens": 128}
    match kind:
        case "call" | "streamed call":
            return Probe(kind, call, values=values)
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
        case "many values":
            return Probe(kind, b"[" + b"[]," * (MAX_BODY_BYTES // 3 - 2) + b"0]", (413,))
        case "long prompt, n=16":
            messages = [{"role": "user", "content": f"{values[0]} " + "word " * 100_000}]
            return Probe(kind, text | {"messages": messages, "n": 16}, (400,))
        case "plain, as long":  # as the longest dear one, to tell the model's reading from the compiler's work
            tool = switch(values) | {"description": json.dumps(dear_schemas(values[0])["nested anyOf"])}
            return Probe(kind, call | {"tools": [tool]}, values=values)
        case _ if kind in DEAR:
            return Probe(kind, call | {"tools": [switch(values, dear_schemas(values[0])[kind])]}, (200, 400), values)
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
    if not probe.values:
        return choices[-1]["finish_reason"] in ("stop", "length")
    calls = [call for choice in choices for call in calls_in(choice.get("message") or choice["delta"])]
    return bool(calls) and all(call["name"] == "switch" and call["arguments"]["to"] in probe.values for call in calls)


def beside_a_stream(url: str, talk: dict[str, Any], probe: Probe | None) -> Row:
    """Send `probe` while another client streams and a third asks for `/health`, and watch them for at least 1 s."""

    def answer() -> tuple[str, float]:
        text = outcome(url, probe) if probe else "200"
        seconds = time.perf_counter() - start
        time.sleep(max(0, 1 - seconds))
        return text, seconds

    def slowest_health() -> float:
        slowest = 0.0
        with connect(url, timeout=120) as connection:
            while True:
                asked = time.perf_counter()
                connection.request("GET", "/health")
                if json.load(connection.getresponse()) != {"status": "ok"}:
                    raise command.BenchError("the server's engine has stopped")
                slowest = max(slowest, time.perf_counter() - asked)
                if answered.done():
                    return slowest
                time.sleep(0.05)

    with connect(url, timeout=120) as connection, ThreadPoolExecutor(2) as pool:
        send(connection, talk)
        chunks = (line for line in connection.getresponse() if b'"content"' in line)
        next(chunks)
        start = time.perf_counter()
        answered = pool.submit(answer)
        health = pool.submit(slowest_health)
        num_chunks = next((count for count, _ in enumerate(chunks) if answered.done()), 0)
        watched = time.perf_counter() - start
        text, seconds = answered.result()
        return {
            "outcome": text,
            "seconds": seconds,
            "chunks": num_chunks,
            "watched": watched,
            "health": health.result(),
        }


def pace(rows: Sequence[Row]) -> float:
    return sum(row["chunks"] for row in rows) / sum(row["watched"] for row in rows)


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
    parser.add_argument("--count", type=command.positive, default=1800, help="ordinary requests (default 1800)")
    parser.add_argument("--rounds", type=command.positive, default=12, help="each has the dear requests (default 12)")
    parser.add_argument("--max-growth", type=command.positive, default=32, help="MB over the second half (default 32)")
    parser.add_argument("--memory-cap", type=command.positive, default=1000, help="MB past loading (default 1000)")
    options = parser.parse_args(arguments)
    if options.rounds < 2 or options.count < options.rounds * BURST:
        parser.error(f"give at least 2 rounds, and {BURST} requests for each")
    return options


def soak(options: argparse.Namespace) -> tuple[Counter[tuple[str, str]], list[Row], dict[str, list[Row]]]:
    """The count of each kind's outcomes, a row for each round, and each dear kind's timings."""
    rng, rounds, talk = random.Random(0), [], talker(options.model)
    outcomes: Counter[tuple[str, str]] = Counter()
    timings: dict[str, list[Row]] = {kind: [] for kind in ("none", "plain, as long", *DEAR)}
    with serving(options.model, threads=options.threads, **LIMITS) as (url, process):
        server = psutil.Process(process.pid)
        for each in (server, *server.children(recursive=True)):
            each.rlimit(psutil.RLIMIT_DATA, (each.memory_info().data + options.memory_cap * 10**6,) * 2)
        for number in range(options.rounds):
            count = len(range(number, options.count, options.rounds))
            mixed = rng.choices(list(MIX), list(MIX.values()), k=count - BURST)
            for kinds, num_clients in [(mixed, NUM_CLIENTS), (["overload"] * BURST, BURST)]:
                probes = [probe(kind, rng) for kind in kinds]
                with ThreadPoolExecutor(num_clients) as pool:
                    outcomes.update(zip(kinds, pool.map(lambda each: outcome(url, each), probes), strict=True))
            for kind, rows in timings.items():
                rows.append(beside_a_stream(url, talk, probe(kind, rng) if kind != "none" else None))
            outcomes.update((kind, timings[kind][-1]["outcome"]) for kind in DEAR)
            held = held_at_rest(url)
            megabytes = sum(each.memory_info().rss for each in (server, *server.children(recursive=True))) // 10**6
            rounds.append({"requests": outcomes.total(), "held at rest": held, "resident MB": megabytes})
    return outcomes, rounds, timings


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with command.plain_errors():
        outcomes, rounds, timings = soak(options)
    growth = rounds[-1]["resident MB"] - rounds[(len(rounds) - 1) // 2]["resident MB"]  # the caches fill at first
    _, plain, *dear = beside = [
        {
            "dear request": kind,
            "slowest s": round(max(row["seconds"] for row in rows), 2),
            "other's tokens/s": round(pace(rows), 1),
            "slowest /health s": round(max(row["health"] for row in rows), 3),
        }
        for kind, rows in timings.items()
    ]
    slowed_pace = pace([row for kind in DEAR for row in timings[kind]])
    checks = {
        "every request got its answer or its error": not any(text.startswith("FAULT") for _, text in outcomes),
        "overload was refused": outcomes["overload", "429"] > 0,
        f"dear requests took at most {MAX_DEAR_SECONDS} s, beyond reading the prompt if answered": all(
            row["seconds"] <= MAX_DEAR_SECONDS + plain["slowest s"] * (row["outcome"] == "200")
            for kind in DEAR
            for row in timings[kind]
        ),
        f"they slowed another at most {MAX_SLOWDOWN} times": 0 < pace(timings["none"]) <= MAX_SLOWDOWN * slowed_pace,
        f"/health took at most {MAX_HEALTH_SECONDS} s": all(
            row["slowest /health s"] <= MAX_HEALTH_SECONDS for row in dear
        ),
        "nothing was held at rest": not any(each["held at rest"] for each in rounds),
        f"memory grew by at most {options.max_growth} MB": growth <= options.max_growth,
    }
    results: dict[str, Any] = {
        "Outcomes": [
            {"kind": kind, "outcome": text, "count": count} for (kind, text), count in sorted(outcomes.items())
        ],
        "Beside a stream": beside,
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
