"""The packed path on a GPU. Python takes far longer than the card for a few rows, so such passes replay as graphs."""

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgen.checkpoint.progress import Progress
from cgen.core.batch import Batch, Size
from cgen.model.packed.attention import PagedCache
from cgen.model.packed.runner import PackedRunner
from cgen.model.runner import COMPILING
from cgen_kernels.cuda.graphs import Graphs, Inputs

MAX_ROWS = 64  # a graph computes logits for all of its rows


class ReplayedRunner(PackedRunner):
    def __init__(
        self, model: Any, kernels: ModuleType, device: torch.device, cache: PagedCache, sizes: list[Size]
    ) -> None:
        """`sizes` are in order. Those at which the model's code waits for the card get no graph."""
        super().__init__(model, kernels, device, cache)
        graphs, sizes = Graphs(device), [size for size in sizes if size.num_rows <= MAX_ROWS]
        self._logits = torch.empty(MAX_ROWS, self.vocabulary_size, dtype=torch.float32, device=device)
        self._steps = {}
        for size in Progress(sizes[::-1], desc=COMPILING):  # the largest first, whose memory the others reuse
            inputs = Inputs(Batch.blank(size).arrays, device)
            step = partial(self._step, inputs.tensors, size)
            if graphs.can_capture(step):
                self._steps[size] = inputs, graphs.capture(step)

    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        if not (size := batch.size.first_fit(reversed(self._steps))):
            return super().logits(batch, masks)
        inputs, replay = self._steps[size]
        inputs.fill(batch.arrays)
        replay()
        return self._logits[: len(batch.logit_rows)]

    @torch.no_grad()
    def _step(self, tensors: list[Tensor], size: Size) -> None:
        self._logits[: size.num_rows] = self._forward(tensors, size.max_query_length, None)
