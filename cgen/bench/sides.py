"""The engines under test, behind one call that answers a request and times it."""

import sys
import time
from dataclasses import dataclass
from typing import Any, Protocol

from tqdm import tqdm

from cgen.bench.regex_parsing import Call, calls_of
from cgen.bench.workload import WARM_UP, Task
from cgen.engine import Engine
from cgen_grammars import catalog

# Temperature alone shapes the draw on every side, whatever the model's own defaults.
PLAIN_SAMPLING: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0
    seed: int = 0
    reasoning_effort: str | None = None  # only sides that run on cgen's engine follow it


@dataclass(frozen=True)
class Outcome:
    text: str = ""
    content: str = ""  # what a user is shown, without reasoning or calls; from cgen's engine only
    dialect: str = ""
    is_cut_off: bool = False
    seconds: float = 0
    first_token_seconds: float = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    num_passes: int = 0  # with the one that ends the prompt
    model_seconds: float | None = None
    calls: list[Call] | None = None  # from a side that parses its own text
    is_malformed: bool = False  # that side found a call that it cannot read
    error: str | None = None


class Side(Protocol):
    def answer(self, task: Task, sampling: Sampling) -> Outcome: ...

    def cache_tools(self, task: Task, sampling: Sampling) -> None:
        """Read all that comes before the question, and write nothing that a draft could learn from."""


def warm_up(side: Side) -> None:
    """Load the kernels and touch every weight."""
    side.answer(WARM_UP, Sampling(max_tokens=4))


def attempt(side: Side, task: Task, sampling: Sampling, is_cached: bool) -> Outcome:
    """A request that a side refuses is a failure of that side, and the run goes on."""
    try:
        if is_cached:
            side.cache_tools(task, sampling)
        return side.answer(task, sampling)
    except ValueError as error:
        tqdm.write(f"{task.id}: {error}", file=sys.stderr)
        return Outcome(error=str(error), calls=[])


@dataclass
class Cgen:
    engine: Engine
    constrain: bool = True

    def answer(self, task: Task, sampling: Sampling, **options: Any) -> Outcome:
        options |= vars(sampling) | PLAIN_SAMPLING
        start = time.perf_counter()
        reply = self.engine.generate(task.messages, task.tools or None, constrain=self.constrain, **options)
        seconds, dialect = time.perf_counter() - start, self.engine.dialect
        is_unlisted = dialect.name not in catalog.names()  # learnt from a template, so a report could not find it
        return Outcome(
            seconds=seconds,
            text=reply.text,
            content=reply.content or "",
            dialect=dialect.name,
            is_cut_off=reply.finish_reason == "length",
            first_token_seconds=reply.stats.first_token_seconds,
            num_prompt_tokens=reply.usage.prompt_tokens,
            num_cached_tokens=reply.usage.cached_tokens,
            num_output_tokens=reply.usage.completion_tokens,
            num_passes=reply.stats.forward_passes + 1,
            model_seconds=reply.stats.model_seconds,
            calls=calls_of(reply.tool_calls) if self.constrain or is_unlisted else None,
            is_malformed=is_unlisted and not self.constrain and bool(dialect.parse(reply.text, task.tools).errors),
        )

    def cache_tools(self, task: Task, sampling: Sampling) -> None:
        self.answer(task.with_other_question(), Sampling(1, reasoning_effort=sampling.reasoning_effort))
