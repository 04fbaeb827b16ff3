"""Everyday conversations that show whether a model talks, asks and calls at the right times. Model-labelled."""

import itertools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cgen.bench.workload import Task

KINDS = ("small_talk", "missing_argument", "irrelevant", "call", "after_result")


class Conversation(Task):
    kind: str
    facts: tuple[str, ...] = ()  # after a result, the answer gives one of these


def load(kinds: Collection[str] = KINDS, per_kind: int | None = None, tuning: bool = False) -> list[Conversation]:
    """The held-out cases, or those for tuning. Each tool list gives an equal share, and its cases stand together."""
    lists = json.loads(Path(__file__).with_suffix(".json").read_bytes())["lists"]
    names = [name for name in lists if lists[name]["tuning"] == tuning]
    return [
        _conversation(f"{name}/{kind}/{index}", kind, case, lists[name])
        for (place, name), kind in itertools.product(enumerate(names), KINDS)
        for index, case in enumerate(lists[name][kind])
        if kind in kinds and (per_kind is None or index * len(names) + place < per_kind)
    ]


def _conversation(name: str, kind: str, case: Any, tool_list: dict[str, Any]) -> Conversation:
    said, *labels = case if kind in ("call", "after_result") else [case]
    turns = zip(itertools.cycle(["user", "assistant"]), [said] if isinstance(said, str) else said)
    system = [("system", tool_list["system"])] if "system" in tool_list else []
    messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in [*system, *turns]]
    facts = ()
    if kind == "after_result":
        tool, arguments, result, facts = labels
        call = {"id": "call00001", "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        content = result if isinstance(result, str) else json.dumps(result)
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
    tools = [{"type": "function", "function": tool} for tool in tool_list["tools"]]
    answers = [{labels[0]: labels[1]}] if kind == "call" else []
    return Conversation(id=name, kind=kind, messages=messages, tools=tools, answers=answers, facts=facts)
