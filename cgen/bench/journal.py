"""Outcomes on disk as they come, so that a run can resume."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from cgen.bench import BenchError
from cgen.bench.sides import Outcome
from cgen.core import json_lines


class Condition(NamedTuple):
    mode: str
    temperature: float

    def __str__(self) -> str:
        tools = "New tools each time" if self.mode == "cold" else "Tools cached"
        return f"{tools}, " + (f"temperature {self.temperature:g}" if self.temperature else "greedy")


class Journal:
    """The first line holds the settings. Each other holds one request on all its sides, measured back to back."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._file = json_lines.ResultFile(path)
        self._unwritten = [] if self._file.lines else [settings]  # a run that measures nothing leaves nothing
        self._entries: dict[tuple[Condition, str], dict[str, Outcome]] = {}
        for number, line in self._file.lines:
            try:
                entry = json_lines.parse(line)
                if number > 1:
                    outcomes = {side: Outcome(**fields) for side, fields in entry["outcomes"].items()}
                    self._entries[Condition(*entry["condition"]), entry["key"]] = outcomes
                changed = [name for name in settings if number == 1 and entry.get(name) != settings[name]]
            except (ValueError, KeyError, TypeError, AttributeError):
                raise BenchError(f"{path}:{number}: damaged; name another --out") from None
            if changed:
                raise BenchError(f"{path} was started with {changed[0]} {entry.get(changed[0])}; name another --out")

    def get(self, condition: Condition, key: str) -> dict[str, Outcome]:
        return self._entries.get((condition, key), {})

    def add(self, condition: Condition, key: str, outcomes: dict[str, Outcome]) -> None:
        self._entries[condition, key] = outcomes
        fields = {side: asdict(outcome) for side, outcome in outcomes.items()}
        if self._unwritten:
            self._file.append(self._unwritten.pop())
        self._file.append({"condition": condition, "key": key, "outcomes": fields})
