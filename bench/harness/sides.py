"""The engines under test, behind one call that answers a request and times it."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

import cgen
from bench.data.workload import WARM_UP, Task
from bench.peers import llama_cpp
from bench.peers.regex_parsing import Call, calls_of
from cgen.checkpoint import Checkpoint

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
    error: str | None = None


class Side(Protocol):
    def answer(self, task: Task, sampling: Sampling) -> Outcome: ...

    def cache_tools(self, task: Task) -> None:
        """Read all that comes before the question, and write nothing that a draft could learn from."""


def warm_up(side: Side) -> None:
    """Load the kernels and touch every weight."""
    side.answer(WARM_UP, Sampling(max_tokens=4))


@dataclass
class Cgen:
    engine: cgen.Engine
    constrain: bool = True

    def answer(self, task: Task, sampling: Sampling, **options: Any) -> Outcome:
        options |= vars(sampling) | PLAIN_SAMPLING
        start = time.perf_counter()
        reply = self.engine.generate(task.messages, task.tools or None, constrain=self.constrain, **options)
        return Outcome(
            seconds=time.perf_counter() - start,
            text=reply.text,
            content=reply.content or "",
            dialect=self.engine.dialect.name,
            is_cut_off=reply.finish_reason == "length",
            first_token_seconds=reply.stats.first_token_seconds,
            num_prompt_tokens=reply.usage.prompt_tokens,
            num_cached_tokens=reply.usage.cached_tokens,
            num_output_tokens=reply.usage.completion_tokens,
            num_passes=reply.stats.forward_passes + 1,
            model_seconds=reply.stats.model_seconds,
            calls=calls_of(reply.tool_calls) if self.constrain else None,
        )

    def cache_tools(self, task: Task) -> None:
        self.answer(task.with_other_question(), Sampling(max_tokens=1))


class Prompts:
    """cgen's prompts and stop tokens, for the peers. They get token ids, so rendering costs them no time."""

    def __init__(self, engine: cgen.Engine) -> None:
        self.engine, self.checkpoint = engine, Checkpoint(engine.model)
        self.tokenizer = self.checkpoint.load_tokenizer()
        self.stop_ids = sorted(self.checkpoint.stop_ids(self.tokenizer, engine.dialect.stop_tokens))

    def token_ids(self, task: Task) -> list[int]:
        return list(self.engine.render(task.messages, task.tools or None).token_ids)

    def decode(self, token_ids: list[int]) -> str:
        kept = [token for token in token_ids if token not in self.stop_ids]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)


@dataclass
class LlamaCpp:
    """Unconstrained, since a grammar would only slow it."""

    url: str
    prompts: Prompts
    is_cached: bool = False

    def answer(self, task: Task, sampling: Sampling, **settings: Any) -> Outcome:
        token_ids = self.prompts.token_ids(task)
        settings |= {"n_predict": sampling.max_tokens, "temperature": sampling.temperature, "seed": sampling.seed}
        start = time.perf_counter()
        result = llama_cpp.complete(self.url, token_ids, cache_prompt=self.is_cached, **settings)
        timings = result["timings"]
        return Outcome(
            seconds=time.perf_counter() - start,
            text=self.prompts.decode(result["tokens"]),
            dialect=self.prompts.engine.dialect.name,
            is_cut_off=result["stop_type"] == "limit",
            first_token_seconds=timings["prompt_ms"] / 1000,  # by its own clock: streaming would take a core from it
            num_prompt_tokens=len(token_ids),
            num_cached_tokens=timings["cache_n"],
            num_output_tokens=timings["predicted_n"],
            num_passes=timings["predicted_n"] - timings.get("draft_n_accepted", 0),
        )

    def cache_tools(self, task: Task) -> None:
        self.answer(task.with_other_question(), Sampling(max_tokens=1))
