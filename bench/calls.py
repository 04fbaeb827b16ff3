"""How valid, right and quick tool calls are: cgen beside regex-only parsing and other engines."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

import cgen
from bench.data import workload
from bench.data.workload import Task
from bench.harness import command
from bench.harness.journal import Condition, Journal
from bench.harness.sides import Cgen, LlamaCpp, Outcome, Prompts, Sampling, Side, warm_up
from bench.peers import model_card, transformers_generate
from bench.report import plot, summary, tables

ROWS = ("regex", "card", "transformers", "outlines")
MODES = ("cold", "cached")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = command.parser("calls", f"{__doc__} Naming the same --out again resumes.")
    add, natural, splits = parser.add_argument, command.natural, workload.CALL_SPLITS
    add("--requests", type=Path, metavar="JSONL", help="your own requests, in place of BFCL")
    add("--splits", nargs="+", choices=splits, default=splits)
    add("--count", type=natural, default=100, help="requests (default 100)")
    add("--irrelevance", type=natural, default=20, help="more BFCL requests, which need no call (default 20)")
    add(
        "--skip", "--offset", type=natural, default=0, help="leave out this many at the start of each split or the file"
    )
    add("--seed", type=natural, default=0, help="for the shuffle and for sampling")
    add("--rows", nargs="*", choices=ROWS, default=["regex"], help="what runs beside cgen (default regex)")
    add("--llama-count", type=natural, default=20, help="how many of the requests llama.cpp gets (default 20)")
    add("--transformers-count", type=natural, default=10, help="the same for transformers and outlines (default 10)")
    add("--modes", nargs="+", choices=MODES, default=["cold"])
    add("--temperatures", nargs="+", type=float, default=[0.0], help="other engines run at the first only")
    add("--max-tokens", type=command.positive, default=256, help="a longer reply is cut off, and fails (default 256)")
    add("--dialect", help="in place of the one that cgen finds")
    options = parser.parse_args(arguments)
    if not all(0 <= temperature < float("inf") for temperature in options.temperatures):
        parser.error("--temperatures: each must be 0 or more")
    return options


def choose_tasks(options: argparse.Namespace) -> list[Task]:
    if options.requests:
        tasks = workload.from_file(options.requests)[options.skip :][: options.count]
    else:
        tasks = workload.from_bfcl(options.splits, options.seed, options.skip)[: options.count]
        tasks += workload.from_bfcl(["irrelevance"], options.seed, options.skip)[: options.irrelevance]
    if not tasks:
        raise command.BenchError("no request is left after --skip and --count")
    return tasks


def side_names(options: argparse.Namespace, condition: Condition, index: int, task: Task) -> list[str]:
    """cgen goes first, so that no other side has prepared its tools or its prompt for it."""
    names = ["cgen", *(["llama.cpp"] if options.llama_server else []), *(row for row in ROWS if row in options.rows)]
    counts = dict.fromkeys(["transformers", "outlines"], options.transformers_count) | {
        "llama.cpp": options.llama_count
    }
    has_peers = condition.temperature == options.temperatures[0] and task.needs_call
    return [name for name in names if name not in counts or (has_peers and index < counts[name])]


class Lineup:
    """Builds the sides, loading no more models than fairness needs."""

    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._options, self._stack = options, stack

    def side(self, name: str, is_cached: bool, stack: contextlib.ExitStack) -> Side:
        side: Side
        if name == "llama.cpp":
            side = LlamaCpp(self._llama_url, self._prompts, is_cached)
        elif name in ("transformers", "outlines"):
            side = transformers_generate.Transformers(
                self._transformers_model, self._prompts, constrain=name == "outlines"
            )
        else:
            # An engine that remembers serves one row under one condition. One that does not can serve all.
            engine = stack.enter_context(self._load(prefix_cache=True)) if is_cached else self._cold_engine
            side = model_card.Card(engine) if name == "card" else Cgen(engine, constrain=name == "cgen")
        warm_up(side)
        return side

    def _load(self, prefix_cache: bool) -> cgen.Engine:
        options = self._options
        return cgen.Engine(options.model, dialect=options.dialect, prefix_cache=prefix_cache, threads=options.threads)

    @functools.cached_property
    def _cold_engine(self) -> cgen.Engine:
        return self._stack.enter_context(self._load(prefix_cache=False))

    @functools.cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._cold_engine)

    @functools.cached_property
    def _llama_url(self) -> str:
        return str(
            self._stack.enter_context(command.llama_server(self._options, min(8192, self._cold_engine.max_context)))
        )

    @functools.cached_property
    def _transformers_model(self) -> Any:
        return transformers_generate.load(self._options.model, self._options.threads)


def attempt(side: Side, task: Task, sampling: Sampling, is_cached: bool) -> Outcome:
    """A request that a side refuses is a failure of that side, and the run goes on."""
    try:
        if is_cached:
            side.cache_tools(task)
        return side.answer(task, sampling)
    except (ValueError, cgen.InvalidCallError) as error:
        tqdm.write(f"{task.id}: {error}", file=sys.stderr)
        return Outcome(error=str(error), calls=[])


def measure(options: argparse.Namespace, conditions: list[Condition], tasks: list[Task], journal: Journal) -> None:
    with contextlib.ExitStack() as whole_run:
        lineup = Lineup(options, whole_run)
        for condition in conditions:
            plan = [(task, side_names(options, condition, index, task)) for index, task in enumerate(tasks)]
            plan = [(task, names) for task, names in plan if not journal.get(condition, task.key).keys() >= set(names)]
            is_cached = condition.mode == "cached"
            with contextlib.ExitStack() as stack:
                needed = dict.fromkeys(name for _, names in plan for name in names)
                sides = {name: lineup.side(name, is_cached, stack) for name in needed}
                num_done = len(tasks) - len(plan)
                for task, names in tqdm(plan, str(condition), len(tasks), initial=num_done, unit="request"):
                    sampling = Sampling(options.max_tokens, condition.temperature, options.seed + int(task.key[:7], 16))
                    outcomes = {name: attempt(sides[name], task, sampling, is_cached) for name in names}
                    journal.add(condition, task.key, outcomes)


def report(options: argparse.Namespace, conditions: list[Condition], tasks: list[Task], journal: Journal) -> None:
    judged = {
        str(condition): [summary.judge(task, journal.get(condition, task.key)) for task in tasks]
        for condition in conditions
    }
    figures = {condition: summary.summarize(requests) for condition, requests in judged.items()}
    setting = command.setting(options)
    caption = command.caption(setting)
    markdown = f"{caption}. Brackets hold 95% confidence intervals.\n\n"
    markdown += "".join(summary.tables(condition, each) for condition, each in figures.items())
    replies = [
        {"condition": condition, "id": result.task.id, "row": row} | asdict(result.outcome) | asdict(result.score)
        for condition, requests in judged.items()
        for request in requests
        for row, result in request.items()
    ]
    tables.save(options.out, "calls", {"setting": setting, "figures": figures, "replies": replies}, markdown)
    plot.draw(options.out / "calls.png", caption, figures)
    print(markdown, end="")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with command.plain_errors():
        tasks = choose_tasks(options)
        conditions = list(
            dict.fromkeys(Condition(mode, each) for mode in options.modes for each in options.temperatures)
        )
        fixed = {name: getattr(options, name) for name in ("max_tokens", "seed", "dialect")}
        journal = Journal(options.out / "journal.jsonl", command.setting(options) | fixed)
        print(f"Results go to {options.out}; name it as --out to resume.", file=sys.stderr)
        measure(options, conditions, tasks, journal)
        report(options, conditions, tasks, journal)


if __name__ == "__main__":
    main()
