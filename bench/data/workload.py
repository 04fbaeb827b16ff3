"""The requests of a benchmark, from BFCL or from a JSONL file."""

import codecs
import hashlib
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from bench.data import packages
from bench.harness.command import BenchError
from cgen_grammars import RequestError, prepare_tools

CALL_SPLITS = ("simple_python", "multiple", "parallel")
WARM_UP_QUESTION = "Hello."
Answer = Annotated[dict[str, dict[str, list[Any]]], pydantic.Field(min_length=1, max_length=1)]


class Task(pydantic.BaseModel):
    """A request and its right calls, each `{tool: {argument: [accepted values]}}`. None if nobody knows them."""

    model_config = pydantic.ConfigDict(frozen=True)

    id: str
    messages: Annotated[list[dict[str, Any]], pydantic.Field(min_length=1)]
    tools: Annotated[list[dict[str, Any]], pydantic.Field(min_length=1)]
    answers: list[Answer] | None = None

    @property
    def key(self) -> str:
        """The same for the same request, wherever it stands in its file."""
        return hashlib.sha256(json.dumps([self.messages, self.tools]).encode()).hexdigest()[:16]

    @property
    def needs_call(self) -> bool:
        return self.answers != []

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {tool.name: tool.parameters for tool in prepare_tools(self.tools)}

    def with_other_question(self) -> "Task":
        """A request that fills the caches with all but the question."""
        return self.model_copy(
            update={"messages": [*self.messages[:-1], self.messages[-1] | {"content": WARM_UP_QUESTION}]}
        )


WARM_UP = Task(id="warm-up", messages=[{"role": "user", "content": "Ring."}], tools=[{"name": "ring_bell"}])


def from_bfcl(splits: Sequence[str], seed: int = 0, skip: int = 0) -> list[Task]:
    """The splits take turns, each shuffled and without its first `skip` requests.

    A split's order does not depend on which others are chosen, and no question comes twice, so what is skipped is
    truly held out and no earlier reply holds a later one's answer.
    """
    seen: set[str] = set()
    chosen = []
    for split in packages.BFCL_SPLITS:
        rows = {json.dumps(row["messages"]): row for row in packages.bfcl(split)}
        tasks = [
            Task.model_validate(row | {"answers": row["answers"] or []})
            for question, row in rows.items()
            if question not in seen
        ]
        seen |= rows.keys()
        random.Random(f"{seed} {split}").shuffle(tasks)
        if split in splits:
            chosen.append(tasks[skip:])
    return [task for turn in itertools.zip_longest(*chosen) for task in turn if task]


def from_file(path: Path) -> list[Task]:
    """One request a line, in order. A repeated request counts once."""
    tasks: dict[str, Task] = {}
    for number, line in enumerate(path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines(), start=1):
        if line.strip():
            task = _task(line, f"{path}:{number}")
            tasks.setdefault(task.key, task)
    if not tasks:
        raise BenchError(f"{path}: holds no request")
    return list(tasks.values())


def _task(line: bytes, where: str) -> Task:
    try:
        fields = json.loads(line.decode())
        if not isinstance(fields, dict):
            raise BenchError(f'{where}: a line must be an object with "messages" and "tools"')
        task = Task.model_validate(fields | {"id": where})
        names = [tool.name for tool in prepare_tools(task.tools)]
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(f"{where}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except json.JSONDecodeError as error:
        raise BenchError(f"{where}: not JSON: {error.msg} at column {error.colno}") from None
    except (UnicodeDecodeError, RecursionError, RequestError) as error:
        raise BenchError(f"{where}: {error}") from None
    if unknown := [name for answer in task.answers or [] for name in answer if name not in names]:
        raise BenchError(f"{where}: answers: no tool {unknown[0]!r}")
    return task
