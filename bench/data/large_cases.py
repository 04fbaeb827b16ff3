"""Requests that are large in one way each. A case is a cold request, then a new question on the same tools."""

import json
from collections.abc import Callable
from typing import Any

from bench.data import filler, workload
from cgen.bench import BenchError
from cgen.bench.workload import Task

Count = Callable[[str], int]
NUM_TURNS = 4
READ_PAGE = {
    "name": "read_page",
    "description": "Read one page of the user's notes.",
    "parameters": {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]},
}
SAVE_NOTE = {
    "name": "save_note",
    "description": "Save a note, word for word.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}


def many_tools(size: int, count_tokens: Count, seed: int) -> list[Task]:
    sources = _one_tool_tasks(size, seed)
    tools = sorted((task.tools[0] for task in sources), key=json.dumps)
    return [task.model_copy(update={"tools": tools}) for task in (sources * 2)[:2]]


def long_history(size: int, count_tokens: Count, seed: int) -> list[Task]:
    """Earlier calls with long results. After mere small talk, a small model answers with more of it."""
    sources = _one_tool_tasks(2, seed)
    history: list[dict[str, Any]] = []
    for page in range(1, NUM_TURNS + 1):
        notes = filler.text(max(1, size // NUM_TURNS), count_tokens, f"history {seed} {page}")
        function = {"name": READ_PAGE["name"], "arguments": json.dumps({"page": page})}
        history += [
            {"role": "user", "content": f"Open page {page} of my notes."},
            {"role": "assistant", "tool_calls": [{"id": f"call{page}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"call{page}", "content": notes},
            {"role": "assistant", "content": f"Page {page} holds a list of questions."},
        ]
    tools = [{"type": "function", "function": READ_PAGE}, *(task.tools[0] for task in sources)]
    return [task.model_copy(update={"messages": history + task.messages, "tools": tools}) for task in sources]


def long_argument(size: int, count_tokens: Count, seed: int) -> list[Task]:
    """The second request has a new text: the first reply must not hold its answer."""
    notes = [filler.text(size, count_tokens, f"argument {seed} {number}") for number in range(2)]
    return [
        Task(
            id="copy",
            messages=[
                {"role": "user", "content": f'Note: "{note}"\n\nCall save_note with this whole note, word for word.'}
            ],
            tools=[{"type": "function", "function": SAVE_NOTE}],
            answers=[{"save_note": {"text": [note]}}],
        )
        for note in notes
    ]


def _one_tool_tasks(count: int, seed: int) -> list[Task]:
    """From the shorter half of the tools, so that 50 fit a context of 8,192 tokens."""
    tasks = list({next(iter(task.schemas)): task for task in workload.from_bfcl(["simple_python"], seed)}.values())
    limit = sorted(len(json.dumps(task.tools)) for task in tasks)[len(tasks) // 2]
    short = [task for task in tasks if len(json.dumps(task.tools)) <= limit]
    if count > len(short):
        raise BenchError(f"--tools: there are only {len(short)}")
    return short[:count]


CASES = {"tools": many_tools, "history": long_history, "argument": long_argument}
