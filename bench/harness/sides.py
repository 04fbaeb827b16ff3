"""Other engines as sides of a benchmark, on cgen's own prompts."""

import time
from dataclasses import dataclass
from typing import Any

import cgen
from bench.peers import llama_cpp
from cgen.bench.sides import Outcome, Sampling
from cgen.bench.workload import Task
from cgen.checkpoint import Checkpoint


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

    def cache_tools(self, task: Task, sampling: Sampling) -> None:
        self.answer(task.with_other_question(), Sampling(1, reasoning_effort=sampling.reasoning_effort))
