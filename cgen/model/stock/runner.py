"""One sequence at a time, on transformers' own cache and attention."""

import inspect
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from cgen.core.batch import Batch
from cgen.core.sequence import Sequence
from cgen.core.sequence import State as State
from cgen.model.hf.runner import GeneralRunner
from cgen.model.stock.snapshots import Snapshots

MAX_FIRST_PASS = 2048  # tokens of a prompt that are read at once, where later ones must go singly
Feed = Literal["several", "one", "all"]  # the tokens that may follow a filled cache; with "all", none is kept


@dataclass(frozen=True)
class Habits:
    """How a model must be fed."""

    feed: Feed
    rope_switch: int | None  # a longer sequence than this has another rotation, from its first token on


def cache_keyword(model: Any) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ALL_CACHE_NAMES if name in parameters), None)


class StockRunner(GeneralRunner):
    """Its blocks hold nothing. The scheduler counts them, which bounds the tokens in all the sequences' caches."""

    can_rewind = shares_blocks = False

    def __init__(
        self,
        model: Any,
        kernels: ModuleType,
        device: torch.device,
        habits: Habits,
        num_blocks: int,
        max_batch: int,
        snapshots: Snapshots,
    ) -> None:
        super().__init__(model, kernels, device)
        self.habits, self.num_blocks, self.max_batch = habits, num_blocks, max_batch
        self._snapshots = snapshots
        self._cache_keyword = cache_keyword(model)
        self._keywords = set(inspect.signature(model.forward).parameters)

    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        rows = [torch.empty(0, self.vocabulary_size, dtype=torch.float32, device=self._device)]
        for sequence, end in zip(batch.sequences, batch.query_starts[1:], strict=True):
            logits = self._resume(sequence, int(batch.positions[end - 1]) + 1)
            if end - 1 in batch.logit_rows:  # without drafts, no other row is a choice
                assert logits is not None
                rows.append(logits)
        return torch.cat(rows)

    def copy_block(self, source: int, target: int) -> None:
        raise AssertionError("sequences share no blocks on this runner")

    def advance(self, state: State, tokens: list[int], end: int, num_prompt: int = 0) -> Tensor | None:
        """Bring `state` towards `tokens[:end]`. Gives the last token's logits once `end` is the end of `tokens`."""
        feed, switch, chunk = self.habits.feed, self.habits.rope_switch, self.chunk
        if feed == "all":
            return self._forward(tokens, use_cache=False).logits[0, -1:] if end == len(tokens) else None
        num_first = min(len(tokens), chunk if feed == "several" else MAX_FIRST_PASS)
        if switch is not None and len(tokens) > switch:
            num_first = max(num_first, switch + 1)
            if state.num_tokens <= switch:
                state.clear()
        if end < len(tokens):  # a cut changes the rounding, so its place must not depend on other sequences
            end -= end % chunk
        logits, step = None, chunk if feed == "several" else 1
        while (start := state.num_tokens) < end and (start or end >= num_first):
            stop = min(end, start - start % step + step) if start else num_first
            logits = self._extend(state, tokens[start:stop])
            if stop < num_prompt and stop % chunk == 0:
                self._snapshots.offer(state.cache, tokens[:num_prompt], stop, chunk)
        return logits

    def _resume(self, sequence: Sequence, end: int) -> Tensor | None:
        """`advance`, from the longest snapshot. Passes that end within it have nothing to do."""
        state, tokens, switch = sequence.state, sequence.tokens, self.habits.rope_switch
        prefix = () if state.num_tokens else self._snapshots.longest(tokens)
        if prefix and not (switch and len(prefix) <= switch < len(tokens)):
            if end <= len(prefix):
                return None
            state.cache, state.num_tokens = self._snapshots.restore(prefix), len(prefix)
            if not sequence.num_passes:
                sequence.num_reused = len(prefix)
        return self.advance(state, tokens, end, sequence.num_prompt)

    def _extend(self, state: State, tokens: list[int]) -> Tensor:
        assert self._cache_keyword
        if not state.num_tokens and self._model._supports_default_dynamic_cache():  # the others make their own
            state.cache = DynamicCache(config=self._model.config)
        inputs = {self._cache_keyword: state.cache}
        if "position_ids" in self._keywords:
            inputs["position_ids"] = self._row(range(state.num_tokens, state.num_tokens + len(tokens)))
        output = self._forward(tokens, use_cache=True, **inputs)
        state.cache, state.num_tokens = output.get(self._cache_keyword, state.cache), state.num_tokens + len(tokens)
        return output.logits[0, -1:]

    def _forward(self, tokens: list[int], **inputs: Any) -> Any:
        if "logits_to_keep" in self._keywords:
            inputs["logits_to_keep"] = 1
        return self._model(input_ids=self._row(tokens), return_dict=True, **inputs)

    def _row(self, numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.int64, device=self._device)[None]
