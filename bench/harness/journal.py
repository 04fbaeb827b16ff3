"""Outcomes on disk as they come, so that a run can resume."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.command import BenchError
from bench.harness.sides import Outcome


class Condition(NamedTuple):
    mode: str
    temperature: float

    def __str__(self) -> str:
        tools = "New tools each time" if self.mode == "cold" else "Tools cached"
        return f"{tools}, " + (f"temperature {self.temperature:g}" if self.temperature else "greedy")


class Journal:
    """The first line holds the settings. Each other holds one request on all its sides, measured back to back."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path = path
        self._entries: dict[tuple[Condition, str], dict[str, Outcome]] = {}
        content = path.read_bytes() if path.exists() else b""
        whole = content[: content.rfind(b"\n") + 1]  # a killed run may leave half a line
        for number, line in enumerate(whole.splitlines(), start=1):
            try:
                entry = json.loads(line)
                if number > 1:
                    outcomes = {side: Outcome(**fields) for side, fields in entry["outcomes"].items()}
                    self._entries[Condition(*entry["condition"]), entry["key"]] = outcomes
                changed = [name for name in settings if number == 1 and entry.get(name) != settings[name]]
            except (ValueError, KeyError, TypeError, AttributeError):
                raise BenchError(f"{path}:{number}: damaged; name another --out") from None
            if changed:
                raise BenchError(f"{path} was started with {changed[0]} {entry.get(changed[0])}; name another --out")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.truncate(len(whole))
        if not whole:
            self._append(settings)

    def get(self, condition: Condition, key: str) -> dict[str, Outcome]:
        return self._entries.get((condition, key), {})

    def add(self, condition: Condition, key: str, outcomes: dict[str, Outcome]) -> None:
        self._entries[condition, key] = outcomes
        fields = {side: asdict(outcome) for side, outcome in outcomes.items()}
        self._append({"condition": condition, "key": key, "outcomes": fields})

    def _append(self, entry: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
