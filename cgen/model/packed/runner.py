"""A whole Batch in one forward pass of a transformers module, as if its rows were one sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.states import StatePool
from cgen.model.hf.runner import GeneralRunner
from cgen.model.packed.attention import Pass
from cgen.model.paging import PagedCache
from cgen_kernels.backend import Backend
from cgen_kernels.types import Rows


class PackedRunner(GeneralRunner):
    cache: PagedCache

    def __init__(
        self, model: Any, kernels: Backend, device: torch.device, cache: PagedCache, states: StatePool | None
    ) -> None:
        """The model must be adapted, and its attention implementation `attention.PAGED`."""
        super().__init__(model, kernels, device)
        self.states, self.cache, self.num_pages = states, cache, len(cache.pages)
        self._head = model.get_output_embeddings()

    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        tensors = [torch.from_numpy(array).to(self._device) for array in self._arrays(batch)]
        return self._forward(tensors, batch.size.max_query_length, masks)

    def _arrays(self, batch: Batch) -> list[np.ndarray]:
        return [*batch.arrays, *(self.states.arrays(batch) if self.states else ())]

    def _forward(self, tensors: list[Tensor], max_query_length: int, masks: np.ndarray | None) -> Tensor:
        tokens, logit_rows, positions, query_starts, block_tables, *places = tensors
        unused = torch.empty(len(tokens), 1, dtype=torch.float32, device=self._device)  # the model rotates by itself
        seats = self.states.seats(*places) if self.states else None
        rows = Rows(positions, query_starts, block_tables, unused, unused, max_query_length, seats)
        words = None if masks is None else torch.from_numpy(masks).to(self._device)
        with self._head.narrowed(logit_rows, words):
            return self._model(
                input_ids=tokens.long()[None],
                position_ids=positions.long()[None],
                use_cache=False,
                return_dict=True,
                paged=Pass(self._kernels, iter(self.cache.paging.layers), rows, self.cache.pages),
            ).logits[0]
