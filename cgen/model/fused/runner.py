"""A whole Batch in one pass over the model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.cached_text import CachedText
from cgen.core.sample import Draw, Outcome
from cgen.core.states import StatePool
from cgen.model.fused.decoder import Decoder
from cgen.model.paging import PagedCache
from cgen.model.runner import Runner, stack_masks, use_threads
from cgen_kernels.backend import Backend, stack
from cgen_kernels.types import Rows


class FusedRunner(Runner):
    cache: PagedCache

    def __init__(self, decoder: Decoder, kernels: Backend, cache: PagedCache, states: StatePool | None = None) -> None:
        self.states, self.rope_switch = states, decoder.rotation.switch
        self._long_keys: set[int] = set()
        self.vocabulary_size, self.cache, self.num_pages = decoder.head.num_outputs, cache, len(cache.pages)
        self._decoder, self._kernels, self._device = decoder, kernels, cache.pages.device
        placed = iter(cache.paging.layers)
        sublayers = [replace(each, mixer=next(placed)) if each.attention else each for each in decoder.sublayers]
        self._whole = stack(kernels, sublayers)
        # The last MLP feeds nothing but the logits, so only rows that need them go through it.
        self._body, self._tail = stack(kernels, sublayers[:-1]), stack(kernels, sublayers[-1:])

    def read(self, batch: Batch) -> Tensor:
        """Gives fp32 [len(batch.logit_rows), width]."""
        tensors = [self._send(array) for array in self._arrays(batch)]
        return self._read(tensors, batch.size.max_query_length, wants_all=len(batch.logit_rows) == len(batch.tokens))

    def choose(self, hidden: Tensor, masks: list[np.ndarray | None], draws: list[Draw]) -> list[Outcome]:
        """This runner leaves the draws to the host."""
        if not masks:
            return []
        stacked = None if (words := stack_masks(masks)) is None else self._send(words)
        return [Outcome(row) for row in self._logits(hidden, stacked).cpu().numpy()]

    def use_threads(self, count: int) -> None:
        use_threads(self._kernels, count)

    def begin(self, key: int, text: CachedText) -> None:
        if text.is_long:
            self._long_keys.add(key)

    def end(self, key: int) -> None:
        self._long_keys.discard(key)

    def _arrays(self, batch: Batch) -> list[np.ndarray]:
        is_long: np.ndarray | int = 0
        if self._long_keys:
            is_long = np.repeat([int(key in self._long_keys) for key in batch.keys], np.diff(batch.query_starts))
        waves = self._decoder.rotation.waves(batch.positions, is_long)
        return [*batch.arrays, *waves, *(self.states.arrays(batch) if self.states else ())]

    def _read(self, tensors: list[Tensor], max_query_length: int, wants_all: bool = False) -> Tensor:
        tokens, logit_rows, positions, query_starts, block_tables, cos, sin, *places = tensors
        seats = self.states.seats(*places) if self.states else None
        rows = Rows(positions, query_starts, block_tables, cos, sin, max_query_length, seats)
        x = self._kernels.embed(tokens, self._decoder.embedding)
        if self._decoder.embedding_factor != 1:
            x *= self._decoder.embedding_factor
        if wants_all:
            return self._whole(x, rows, self.cache.pages)
        x = self._body(x, rows, self.cache.pages)
        return self._tail(x.index_select(0, logit_rows), rows, self.cache.pages) if len(logit_rows) else x[:0]

    def _logits(self, hidden: Tensor, masks: Tensor | None) -> Tensor:
        logits, cap = self._kernels.head(hidden, self._decoder.head, self._decoder.norm, masks), self._decoder.logit_cap
        return logits.where(logits.isinf(), (logits / cap).tanh() * cap) if cap else logits

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
