"""The requests of a benchmark: the user's, or cgen's own."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import pydantic

from cgen.bench import BenchError
from cgen.core import json_lines
from cgen_grammars import RequestError, prepare_tools
from cgen_grammars.prompt.messages import message_list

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


def built_in() -> list[Task]:
    """Model-written and model-labelled. The tool lists take turns."""
    lists = json.loads(Path(__file__).with_name("requests.json").read_bytes())
    tasks = [
        [
            Task(id=question, messages=message_list(question), tools=each["tools"], answers=answers)
            for question, answers in each["answers"].items()
        ]
        for each in lists
    ]
    return list(itertools.chain.from_iterable(zip(*tasks, strict=True)))


def from_file(path: Path, tools: list[dict[str, Any]] | None = None) -> list[Task]:
    """One request a line, in order. A repeated request counts once. `tools` serve the lines that have none."""
    tasks: dict[str, Task] = {}
    for number, line in json_lines.numbered(path.read_bytes()):
        task = _task(line, f"{path}:{number}", {"tools": tools} if tools else {})
        tasks.setdefault(task.key, task)
    if not tasks:
        raise BenchError(f"{path}: holds no request")
    return list(tasks.values())


def _task(line: bytes, where: str, defaults: dict[str, Any]) -> Task:
    try:
        fields = defaults | json_lines.parse(line)
        task = Task.model_validate(fields | {"id": where, "messages": message_list(fields.get("messages"))})
        names = [tool.name for tool in prepare_tools(task.tools)]
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(f"{where}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except RequestError as error:
        raise BenchError(f"{where}: {error}") from None
    if unknown := [name for answer in task.answers or [] for name in answer if name not in names]:
        raise BenchError(f"{where}: answers: no tool {unknown[0]!r}")
    return task
