"""How valid, right and quick tool calls are: cgen beside regex-only parsing and other engines."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import cgen
from bench.data import conversations, workload
from bench.data.conversations import KINDS, Conversation
from bench.data.workload import Task
from bench.harness import command
from bench.harness.journal import Condition, Journal
from bench.harness.sides import Cgen, LlamaCpp, Outcome, Prompts, Sampling, Side, warm_up
from bench.peers import model_card, transformers_generate
from bench.report import plot, summary, tables, verdicts

ROWS = ("regex", "card", "transformers", "outlines")
MODES = ("cold", "cached")
UNTIMED = Condition("cached", 0.0)
TEXT_TOKENS = 48  # enough to judge most replies in text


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
    add("--reasoning-effort", help="such as none, for a model that thinks by default")
    add("--kinds", nargs="*", choices=KINDS, help="everyday conversations in place of BFCL: these kinds, or all")
    add("--per-kind", type=command.positive, metavar="N", help="at most this many conversations of each kind")
    add("--tuning", action="store_true", help="the conversations for tuning, in place of the held-out ones")
    options = parser.parse_args(arguments)
    if not options.kinds and (options.kinds == [] or options.per_kind or options.tuning):
        options.kinds = KINDS
    if (options.kinds or options.reasoning_effort) and (options.llama_server or set(options.rows) - {"regex"}):
        parser.error("--kinds and --reasoning-effort run beside the regex row only")
    if options.kinds and (options.requests or options.temperatures != [0]):
        parser.error("--kinds brings its own requests and is greedy: leave out --requests and --temperatures")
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
                    seed = options.seed + int(task.key[:7], 16)
                    sampling = Sampling(options.max_tokens, condition.temperature, seed, options.reasoning_effort)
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


def converse(side: Side, task: Conversation, sampling: Sampling) -> Outcome:
    """Where text is due, a short reply is tried first. It stands unless the cut leaves its verdict open."""
    if not task.needs_call and sampling.max_tokens > TEXT_TOKENS:
        outcome = attempt(side, task, replace(sampling, max_tokens=TEXT_TOKENS), is_cached=False)
        if not outcome.is_cut_off or verdicts.verdict(task, outcome) == "right":
            return outcome
    return attempt(side, task, sampling, is_cached=False)


def run_conversations(options: argparse.Namespace, journal: Journal) -> None:
    """Nothing is timed, so the rows share one engine and its cache."""
    tasks = conversations.load(options.kinds, options.per_kind, options.tuning)
    rows = dict.fromkeys(["cgen", *options.rows])
    sampling = Sampling(options.max_tokens, reasoning_effort=options.reasoning_effort)
    if left := [task for task in tasks if not journal.get(UNTIMED, task.key).keys() >= rows.keys()]:
        with cgen.Engine(options.model, dialect=options.dialect, threads=options.threads) as engine:
            for task in tqdm(left, total=len(tasks), initial=len(tasks) - len(left), unit="request"):
                outcomes = {row: converse(Cgen(engine, constrain=row == "cgen"), task, sampling) for row in rows}
                journal.add(UNTIMED, task.key, outcomes)
    replies = [
        {"id": task.id, "kind": task.kind, "row": row, "verdict": verdicts.verdict(task, outcome)} | asdict(outcome)
        for task in tasks
        for row, outcome in journal.get(UNTIMED, task.key).items()
        if row in rows
    ]
    setting, figures = command.setting(options), verdicts.tally(replies)
    title = f"{'Tuning' if options.tuning else 'Held-out'} conversations, model-labelled, greedy"
    markdown = f"{command.caption(setting)}. Brackets hold 95% confidence intervals.\n\n"
    markdown += verdicts.kinds_table(title, figures)
    tables.save(options.out, "kinds", {"setting": setting, "figures": figures, "replies": replies}, markdown)
    print(markdown, end="")


def open_journal(options: argparse.Namespace) -> Journal:
    fixed = {name: getattr(options, name) for name in ("max_tokens", "seed", "dialect", "reasoning_effort")}
    journal = Journal(options.out / "journal.jsonl", command.setting(options) | fixed)
    print(f"Results go to {options.out}; name it as --out to resume.", file=sys.stderr)
    return journal


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with command.plain_errors():
        if options.kinds:
            run_conversations(options, open_journal(options))
            return
        tasks = choose_tasks(options)
        conditions = list(
            dict.fromkeys(Condition(mode, each) for mode in options.modes for each in options.temperatures)
        )
        journal = open_journal(options)
        measure(options, conditions, tasks, journal)
        report(options, conditions, tasks, journal)


if __name__ == "__main__":
    main()
