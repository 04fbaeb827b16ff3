"""One sequence at a time, on transformers' own cache and attention."""

import inspect
import itertools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from cgen.core.batch import Batch
from cgen.core.cached_text import CachedText
from cgen.model.hf import internals
from cgen.model.hf.runner import GeneralRunner
from cgen_kernels.backend import Backend

MAX_FIRST_PASS = 2048  # tokens of a prompt that are read at once, where later ones must go singly
Feed = Literal["several", "one", "all"]  # the tokens that may follow a filled cache; with "all", none is kept


@dataclass(frozen=True)
class Habits:
    """How a model must be fed."""

    feed: Feed
    rope_switch: int | None  # a longer sequence than this has another rotation, from its first token on


class Footprint(NamedTuple):
    """The bytes of one sequence's cache."""

    fixed: int
    per_token: int


@dataclass
class State:
    """One sequence's cache. It can only grow or start again."""

    cache: Any = None
    num_tokens: int = 0
    tokens: list[int] = field(default_factory=list)  # all that it has been given, read or not


def cache_keyword(model: Any) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ALL_CACHE_NAMES if name in parameters), None)


class StockRunner(GeneralRunner):
    """Its pages hold nothing. The scheduler counts them, which bounds the tokens in all the sequences' caches."""

    can_rewind = shares_blocks = False

    def __init__(
        self, model: Any, kernels: Backend, device: torch.device, habits: Habits, num_pages: int, max_batch: int
    ) -> None:
        super().__init__(model, kernels, device)
        self.habits, self.num_pages, self.max_batch = habits, num_pages, max_batch
        self._states: dict[int, State] = {}
        self._cache_keyword = cache_keyword(model)
        self._keywords = set(inspect.signature(model.forward).parameters)

    def begin(self, key: int, text: CachedText) -> None:
        if key not in self._states:
            self._states[key] = State(tokens=text.tokens.tolist())

    def end(self, key: int) -> None:
        self._states.pop(key, None)

    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        rows = [torch.empty(0, self.vocabulary_size, dtype=torch.float32, device=self._device)]
        for key, (first, last) in zip(batch.keys, itertools.pairwise(batch.query_starts), strict=True):
            state, start = self._states[key], int(batch.positions[first])
            end, is_choice = start + int(last - first), last - 1 in batch.logit_rows  # without drafts, no other row is
            state.tokens[start:end] = batch.tokens[first:last].tolist()
            logits = self.advance(state, state.tokens if is_choice else [*state.tokens, 0], end)  # 0: more will come
            if is_choice:
                assert logits is not None
                rows.append(logits)
        return torch.cat(rows)

    def advance(self, state: State, tokens: list[int], end: int) -> Tensor | None:
        """Bring `state` towards `tokens[:end]`. Gives the last token's logits once `end` is the end of `tokens`."""
        feed, switch, chunk = self.habits.feed, self.habits.rope_switch, self.chunk
        if feed == "all":
            return self._forward(tokens, use_cache=False).logits[0, -1:] if end == len(tokens) else None
        num_first = min(len(tokens), chunk if feed == "several" else MAX_FIRST_PASS)
        if switch is not None and len(tokens) > switch:
            num_first = max(num_first, switch + 1)
            if state.num_tokens <= switch:
                state.cache, state.num_tokens = None, 0
        if end < len(tokens):  # a cut changes the rounding, so its place must not depend on other sequences
            end -= end % chunk
        logits, step = None, chunk if feed == "several" else 1
        while (start := state.num_tokens) < end and (start or end >= num_first):
            stop = min(end, start - start % step + step) if start else num_first
            logits = self._extend(state, tokens[start:stop])
        return logits

    def _extend(self, state: State, tokens: list[int]) -> Tensor:
        assert self._cache_keyword
        if not state.num_tokens and internals.takes_dynamic_cache(self._model):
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
