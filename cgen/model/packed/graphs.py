"""The packed path on a GPU. Python takes far longer than the card for a few rows, so such passes replay as graphs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.states import StatePool
from cgen.model.packed.runner import PackedRunner
from cgen.model.paging import PagedCache
from cgen.model.replay import Replays, padded_sizes
from cgen_kernels.backend import Backend

MAX_ROWS = 64  # a graph computes logits for all of its rows


class ReplayedRunner(PackedRunner):
    def __init__(
        self,
        model: Any,
        kernels: Backend,
        device: torch.device,
        cache: PagedCache,
        states: StatePool | None,
        max_batch: int,
        max_context: int,
    ) -> None:
        super().__init__(model, kernels, device, cache, states)
        sizes = [size for size in padded_sizes(max_batch, max_context, cache) if size.num_rows <= MAX_ROWS]
        self._logits = torch.empty(MAX_ROWS, self.vocabulary_size, dtype=torch.float32, device=device)
        self._replays = Replays(self._step, self._arrays, sizes, cache, may_wait=True)

    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        replayed = self._replays.run(batch)
        return super().logits(batch, masks) if replayed is None else replayed

    @torch.no_grad()
    def _step(self, tensors: list[Tensor], max_query_length: int) -> Tensor:
        """All graphs write to one buffer, since each result of their own would stay allocated."""
        logits = self._forward(tensors, max_query_length, None)
        return self._logits[: len(logits)].copy_(logits)
