"""How valid, right and quick tool calls are: cgen beside regex-only parsing and other engines."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import cgen
from bench.data import conversations, workload
from bench.data.conversations import KINDS, Conversation
from bench.harness import command
from bench.harness.sides import LlamaCpp, Prompts
from bench.peers import model_card, transformers_generate
from bench.report import verdicts
from cgen.bench import BenchError
from cgen.bench.journal import Condition
from cgen.bench.run import Lineup, Run
from cgen.bench.sides import Cgen, Outcome, Sampling, Side, attempt
from cgen.bench.workload import Task, from_file

ROWS = ("regex", "card", "transformers", "outlines")
MODES = ("cold", "cached")
UNTIMED = Condition("cached", 0.0)
TEXT_TOKENS = 48  # enough to judge most replies in text
NUM_AT_ONCE = 12  # conversations; a batch changes no token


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
    add("--gguf-q4", type=Path, metavar="PATH", help="the model at Q4_0, for a second row of llama.cpp")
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
        tasks = from_file(options.requests)[options.skip :][: options.count]
    else:
        tasks = workload.from_bfcl(options.splits, options.seed, options.skip)[: options.count]
        tasks += workload.from_bfcl(["irrelevance"], options.seed, options.skip)[: options.irrelevance]
    if not tasks:
        raise BenchError("no request is left after --skip and --count")
    return tasks


def engine_loader(options: argparse.Namespace) -> Callable[..., cgen.Engine]:
    return functools.partial(cgen.Engine, options.model, dialect=options.dialect, threads=options.threads)


class WithPeers(Lineup):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(engine_loader(options))
        self._options = options
        self._ggufs = {"llama.cpp": options.gguf} if options.llama_server else {}
        self._ggufs |= {"llama.cpp q4": options.gguf_q4} if options.llama_server and options.gguf_q4 else {}
        self._llama_urls: dict[str, str] = {}

    def names(self, condition: Condition, index: int, task: Task) -> list[str]:
        options = self._options
        names = ["cgen", *self._ggufs, *(row for row in ROWS if row in options.rows)]
        counts = dict.fromkeys(["transformers", "outlines"], options.transformers_count)
        counts |= dict.fromkeys(self._ggufs, options.llama_count)
        has_peers = condition.temperature == options.temperatures[0] and task.needs_call
        return [name for name in names if name not in counts or (has_peers and index < counts[name])]

    def side(self, name: str, is_cached: bool, stack: contextlib.ExitStack) -> Side:
        if name in self._ggufs:
            return LlamaCpp(self._llama_url(name), self._prompts, is_cached)
        if name in ("transformers", "outlines"):
            return transformers_generate.Transformers(self._transformers_model, self._prompts, name == "outlines")
        if name == "card":
            return model_card.Card(self.engine(is_cached, stack))
        return super().side(name, is_cached, stack)

    @functools.cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.cold_engine)

    def _llama_url(self, name: str) -> str:
        if name not in self._llama_urls:
            server = command.llama_server(self._options, min(8192, self.cold_engine.max_context), self._ggufs[name])
            self._llama_urls[name] = str(self.enter_context(server))
        return self._llama_urls[name]

    @functools.cached_property
    def _transformers_model(self) -> Any:
        return transformers_generate.load(self._options.model, self._options.threads)


def run_calls(options: argparse.Namespace) -> Path:
    tasks, run = choose_tasks(options), open_run(options)
    conditions = list(dict.fromkeys(Condition(mode, each) for mode in options.modes for each in options.temperatures))
    with WithPeers(options) as lineup:
        for condition in conditions:
            run.measure(lineup, condition, tasks)
    run.report(conditions, tasks)
    return run.folder / "calls.md"


def converse(side: Side, task: Conversation, sampling: Sampling) -> Outcome:
    """Where text is due, a short reply is tried first. It stands unless the cut leaves its verdict open."""
    if not task.needs_call and sampling.max_tokens > TEXT_TOKENS:
        outcome = attempt(side, task, replace(sampling, max_tokens=TEXT_TOKENS), is_cached=False)
        if not outcome.is_cut_off or verdicts.verdict(task, outcome) == "right":
            return outcome
    return attempt(side, task, sampling, is_cached=False)


def run_conversations(options: argparse.Namespace) -> Path:
    """Nothing is timed, so the rows share one engine, its cache and its batches."""
    tasks = conversations.load(options.kinds, options.per_kind, options.tuning)
    rows = dict.fromkeys(["cgen", *options.rows])
    run = open_run(options)
    journal, sampling = run.journal, run.sampling
    if left := [task for task in tasks if not journal.get(UNTIMED, task.key).keys() >= rows.keys()]:
        with engine_loader(options)(disk_prefixes="none") as engine, ThreadPoolExecutor(NUM_AT_ONCE) as pool:

            def answer(task: Conversation) -> dict[str, Outcome]:
                return {row: converse(Cgen(engine, constrain=row == "cgen"), task, sampling) for row in rows}

            answers = zip(left, pool.map(answer, left), strict=True)
            for task, outcomes in tqdm(answers, total=len(tasks), initial=len(tasks) - len(left), unit="request"):
                journal.add(UNTIMED, task.key, outcomes)
    replies = [
        {"id": task.id, "kind": task.kind, "row": row, "verdict": verdicts.verdict(task, outcome)} | asdict(outcome)
        for task in tasks
        for row, outcome in journal.get(UNTIMED, task.key).items()
        if row in rows
    ]
    figures = verdicts.tally(replies)
    title = f"{'Tuning' if options.tuning else 'Held-out'} conversations, model-labelled, greedy"
    run.save("kinds", figures, replies, verdicts.kinds_table(title, figures))
    return run.folder / "kinds.md"


def open_run(options: argparse.Namespace) -> Run:
    sampling = Sampling(options.max_tokens, seed=options.seed, reasoning_effort=options.reasoning_effort)
    return Run(options.out, command.setting(options) | {"dialect": options.dialect}, sampling)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with command.plain_errors():
        report = run_conversations(options) if options.kinds else run_calls(options)
        print(report.read_text(encoding="utf-8"), end="")


if __name__ == "__main__":
    main()
