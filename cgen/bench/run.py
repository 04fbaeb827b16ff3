"""One run: each request on each side in turn, kept in a journal, and then the report's files."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cgen.bench import machine
from cgen.bench.journal import Condition, Journal
from cgen.bench.report import plot, summary, tables
from cgen.bench.sides import Cgen, Sampling, Side, attempt, warm_up
from cgen.bench.workload import Task
from cgen.engine import Engine


class Lineup(contextlib.ExitStack):
    """cgen and regex-only parsing, on no more engines than fairness needs. `load` takes more settings."""

    def __init__(self, load: Callable[..., Engine]) -> None:
        super().__init__()
        self._load = functools.partial(load, disk_prefixes="none")  # or a second run would find no tools new

    def names(self, condition: Condition, index: int, task: Task) -> list[str]:
        """The sides that answer a request. cgen goes first, so that no other has prepared its tools or prompt."""
        return ["cgen", "regex"]

    def side(self, name: str, is_cached: bool, stack: contextlib.ExitStack) -> Side:
        return Cgen(self.engine(is_cached, stack), constrain=name == "cgen")

    def engine(self, is_cached: bool, stack: contextlib.ExitStack) -> Engine:
        """An engine that remembers serves one side under one condition. One that does not can serve all."""
        return stack.enter_context(self._load(prefix_cache=True)) if is_cached else self.cold_engine

    @functools.cached_property
    def cold_engine(self) -> Engine:
        return self.enter_context(self._load(prefix_cache=False))


class Run:
    """Its files are in `folder`. With the same `setting` and `sampling`, it goes on from what is there."""

    def __init__(self, folder: Path, setting: dict[str, Any], sampling: Sampling) -> None:
        self.folder, self.setting, self.sampling = folder, setting, sampling
        self.journal = Journal(folder / "journal.jsonl", setting | vars(sampling))
        print(f"Results go to {folder}; name it as --out to resume.", file=sys.stderr)

    def measure(self, lineup: Lineup, condition: Condition, tasks: list[Task]) -> None:
        plan = [(task, lineup.names(condition, index, task)) for index, task in enumerate(tasks)]
        plan = [(task, names) for task, names in plan if not self.journal.get(condition, task.key).keys() >= set(names)]
        is_cached = condition.mode == "cached"
        with contextlib.ExitStack() as stack:
            needed = dict.fromkeys(name for _, names in plan for name in names)
            sides = {name: lineup.side(name, is_cached, stack) for name in needed}
            for side in sides.values():
                warm_up(side)
            for task, names in tqdm(plan, str(condition), len(tasks), initial=len(tasks) - len(plan), unit="request"):
                seed = self.sampling.seed + int(task.key[:7], 16)
                sampling = replace(self.sampling, temperature=condition.temperature, seed=seed)
                outcomes = {name: attempt(sides[name], task, sampling, is_cached) for name in names}
                self.journal.add(condition, task.key, outcomes)

    def report(self, conditions: list[Condition], tasks: list[Task]) -> dict[str, summary.Figures]:
        """Writes calls.json, calls.md and calls.png, and gives each condition's figures."""
        judged = {
            str(condition): [summary.judge(task, self.journal.get(condition, task.key)) for task in tasks]
            for condition in conditions
        }
        figures = {condition: summary.summarize(requests) for condition, requests in judged.items()}
        replies = [
            {"condition": condition, "id": result.task.id, "row": row} | asdict(result.outcome) | asdict(result.score)
            for condition, requests in judged.items()
            for request in requests
            for row, result in request.items()
        ]
        self.save("calls", figures, replies, "".join(summary.tables(*each) for each in figures.items()))
        plot.draw(self.folder / "calls.png", machine.caption(self.setting), figures)
        return figures

    def save(self, name: str, figures: Any, replies: list[dict[str, Any]], markdown: str) -> None:
        head = f"{machine.caption(self.setting)}. Brackets hold 95% confidence intervals.\n\n"
        results = {"setting": self.setting, "figures": figures, "replies": replies}
        tables.save(self.folder, name, results, head + markdown)
