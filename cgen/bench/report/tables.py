"""Results as Markdown tables and JSON files."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def cell(value: Any, spec: str = "") -> str:
    return "" if value is None else format(value, spec)


def table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """The rows' keys are the headings. No rows give no table."""
    if not rows:
        return ""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    lines = [headings, ["---"] * len(headings), *([cell(row.get(key)) for key in headings] for row in rows)]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def save(folder: Path, name: str, results: Any, markdown: str) -> None:
    """Write NAME.json and NAME.md."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1, default=dataclasses.asdict), encoding="utf-8")
    (folder / f"{name}.md").write_text(markdown, encoding="utf-8")
