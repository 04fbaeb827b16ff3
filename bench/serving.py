"""The server under several clients: beside llama.cpp's, batching, its own cost, and stalls by a long prompt."""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import cgen
from bench.data import patterned_questions
from bench.harness import command
from bench.harness.http_server import calls_in, chat, connect, read_metrics, read_reply, send, serving
from bench.harness.sides import LlamaCpp, Prompts
from bench.peers import llama_cpp
from cgen.bench import regex_parsing
from cgen.bench.machine import caption
from cgen.bench.report import intervals, tables
from cgen.bench.scoring import score
from cgen.bench.sides import PLAIN_SAMPLING, Sampling
from cgen.bench.workload import WARM_UP_QUESTION, Task
from cgen.checkpoint import Checkpoint

SLOT_CONTEXT = 1024
TOPICS = ("tides", "bread", "glaciers", "chess", "bees", "radio", "maps", "glass")
ANGLES = ("Explain {} to a child, at length.", "Write a long history of {}.")
Row = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("serving", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--clients", nargs="+", type=positive, default=[1, 4, 16], help="each is also the number of slots")
    add("--count", type=positive, default=16, help="calls: requests at each level (default 16)")
    add("--per-client", type=positive, default=2, help="calls: but at least this many for each client (default 2)")
    add("--max-tokens", type=positive, default=96, help="calls: a longer reply fails (default 96)")
    add("--answer-tokens", type=positive, default=32, help="batching: the length of each answer (default 32)")
    add("--overhead-count", type=positive, default=100, help="overhead: requests (default 100)")
    add("--prompt-tokens", type=positive, default=4000, help="long-prompt: its length (default 4000)")
    return parser.parse_args(arguments)


def body(question: str, max_tokens: int, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **PLAIN_SAMPLING, **fields}


def unstoppable(model: str) -> dict[str, Any]:
    """Fields that make a reply run to its token limit."""
    checkpoint = Checkpoint(model)
    return {"logit_bias": dict.fromkeys(checkpoint.stop_ids(checkpoint.load_tokenizer(), ()), -100)}


def talker(model: str) -> dict[str, Any]:
    """A request for a long, steady stream."""
    return body(ANGLES[1].format(TOPICS[0]), 2000, stream=True, temperature=1, seed=0, **unstoppable(model))


def timed(work: Callable[[Item], Result], items: Sequence[Item], num_clients: int) -> tuple[float, list[Result]]:
    """Each client takes the next item as soon as it is done with its last."""
    start = time.perf_counter()
    with ThreadPoolExecutor(num_clients) as pool:
        results = list(pool.map(work, items))
    return time.perf_counter() - start, results


def spread(seconds: Sequence[float], percents: Sequence[int]) -> Row:
    estimates = {f"p{percent} ms": intervals.percentile(seconds, percent) for percent in percents}
    return {name: estimate and round(1000 * estimate.value, 2) for name, estimate in estimates.items()}


def call_figures(answer: Callable[[Task], tuple[float, int]], tasks: list[Task], num_clients: int) -> Row:
    """`answer` gives a request's seconds and its number of valid calls."""
    seconds, results = timed(answer, tasks, num_clients)
    num_valid = sum(count for _, count in results)
    row = {"clients": num_clients, "requests": len(tasks), "valid calls": num_valid}
    return row | {"valid calls/s": round(num_valid / seconds, 3)} | spread([each for each, _ in results], (50, 95, 99))


def count_valid(task: Task, calls: list[regex_parsing.Call] | None, is_cut_off: bool) -> int:
    """A reply that repeats a call has made it once."""
    return len({json.dumps(call) for call in calls or []}) if score(task, calls, is_cut_off).validates else 0


def cgen_calls(options: argparse.Namespace, tasks: list[Task], num_clients: int) -> Row:
    with serving(options.model, threads=options.threads, max_batch=num_clients) as (url, _):

        def answer(task: Task) -> tuple[float, int]:
            start = time.perf_counter()
            reply = chat(url, body("", options.max_tokens, messages=task.messages, tools=task.tools))
            seconds, choice = time.perf_counter() - start, reply["choices"][0]
            return seconds, count_valid(task, calls_in(choice["message"]), choice["finish_reason"] == "length")

        chat(url, body(WARM_UP_QUESTION, 1, tools=patterned_questions.TOOLS))
        return {"server": "cgen"} | call_figures(answer, tasks, num_clients)


def llama_calls(options: argparse.Namespace, tasks: list[Task], num_clients: int, prompts: Prompts) -> Row:
    settings: dict[str, Any] = {"context": SLOT_CONTEXT, "threads": options.threads, "arguments": options.llama_args}
    with llama_cpp.serve(options.llama_server, options.gguf, slots=num_clients, **settings) as url:
        side = LlamaCpp(url, prompts, is_cached=True)

        def answer(task: Task) -> tuple[float, int]:
            outcome = side.answer(task, Sampling(options.max_tokens))
            calls = regex_parsing.extract(outcome.text, outcome.dialect, task.tools)
            return outcome.seconds, count_valid(task, calls, outcome.is_cut_off)

        for slot in range(num_clients):  # each slot has its own cache
            side.answer(patterned_questions.task(WARM_UP_QUESTION), Sampling(1), id_slot=slot)
        return {"server": "llama.cpp"} | call_figures(answer, tasks, num_clients)


def calls(options: argparse.Namespace) -> list[Row]:
    levels = {
        count: patterned_questions.tasks(max(options.count, options.per_client * count)) for count in options.clients
    }
    rows = [cgen_calls(options, tasks, count) for count, tasks in levels.items()]
    if not options.llama_server:
        return rows
    with cgen.Engine(options.model, threads=options.threads) as engine:  # it only renders the peer's prompts
        peers = [llama_calls(options, tasks, count, Prompts(engine)) for count, tasks in levels.items()]
    for ours, theirs in zip(rows, peers, strict=True):
        if theirs["valid calls/s"]:
            ours["times llama.cpp"] = round(ours["valid calls/s"] / theirs["valid calls/s"], 2)
    return [row for pair in zip(rows, peers, strict=True) for row in pair]


def batching(options: argparse.Namespace) -> list[Row]:
    fields = unstoppable(options.model)
    bodies = [
        body(ANGLES[index % 2].format(topic), options.answer_tokens, **fields) for index, topic in enumerate(TOPICS)
    ]

    def seconds(num_clients: int) -> float:
        with serving(options.model, threads=options.threads) as (url, _):  # a new one, which remembers no answer
            chat(url, body(WARM_UP_QUESTION, 1))
            return timed(lambda each: chat(url, each), bodies, num_clients)[0]

    in_turn, at_once = seconds(1), seconds(len(bodies))
    return [{"in turn s": round(in_turn, 2), "at once s": round(at_once, 2), "ratio": round(at_once / in_turn, 3)}]


def overhead(options: argparse.Namespace) -> list[Row]:
    """For each protocol, the client's time for a one-token reply, less the engine's own time to that token."""
    request = body(WARM_UP_QUESTION, 1, tools=patterned_questions.TOOLS)
    functions = [tool["function"] for tool in request["tools"]]
    as_responses = [{"type": "function", **function} for function in functions]
    as_messages = [function | {"input_schema": function["parameters"], "parameters": None} for function in functions]
    requests = {
        "chat/completions": request,
        "responses": request | {"messages": None, "input": request["messages"], "tools": as_responses},
        "messages": request | {"tools": as_messages},
    }
    with serving(options.model, threads=options.threads) as (url, _), connect(url) as connection:

        def seconds_added(route: str) -> float:
            before, start = read_metrics(url)["cgen_first_token_seconds_sum"], time.perf_counter()
            send(connection, requests[route], route)
            read_reply(connection)
            return time.perf_counter() - start - (read_metrics(url)["cgen_first_token_seconds_sum"] - before)

        added = {route: [seconds_added(route) for _ in range(1 + options.overhead_count)][1:] for route in requests}
    return [{"route": route, "requests": len(each)} | spread(each, (50, 95, 99)) for route, each in added.items()]


def long_prompt(options: argparse.Namespace) -> list[Row]:
    """The gaps between one client's chunks, before and while another's long prompt is read."""
    tokenizer = Checkpoint(options.model).load_tokenizer()
    text = " ".join(task.id for task in patterned_questions.tasks(options.prompt_tokens // 8 + 1))
    question = tokenizer.decode(
        tokenizer.encode(text, add_special_tokens=False, verbose=False)[: options.prompt_tokens]
    )
    with (
        serving(options.model, threads=options.threads) as (url, _),
        connect(url) as connection,
        ThreadPoolExecutor(1) as pool,
    ):
        send(connection, talker(options.model))
        arrivals = (time.perf_counter() for line in connection.getresponse() if b'"content"' in line)
        gaps = (after - before for before, after in itertools.pairwise(arrivals))
        alone = list(itertools.islice(gaps, 20))
        reading = pool.submit(timed, lambda each: chat(url, each), [body(question, 1)], 1)
        beside = []
        for gap in gaps:
            beside.append(gap)
            if reading.done():
                break
        seconds, (reply,) = reading.result()
    label = f"while {reply['usage']['prompt_tokens']} tokens are read in {seconds:.1f} s"
    return [
        {"when": when, "gaps": len(each)} | spread(each, (50, 95, 100))
        for when, each in [("alone", alone), (label, beside)]
    ]


PARTS = {"calls": calls, "batching": batching, "overhead": overhead, "long-prompt": long_prompt}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with command.plain_errors():
        setting = command.setting(options)
        for part in options.parts:
            rows = PARTS[part](options)
            markdown = tables.table(f"{part}: {caption(setting)}", rows)
            tables.save(options.out, f"serving-{part}", {"setting": setting, "rows": rows}, markdown)
            print(markdown, end="", flush=True)


if __name__ == "__main__":
    main()
