"""A whole Batch in one forward pass of a transformers module, as if its rows were one sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.model.hf.runner import GeneralRunner
from cgen.model.packed.attention import PagedCache
from cgen.model.runner import copy_block
from cgen_kernels.backend import Backend


class PackedRunner(GeneralRunner):
    def __init__(self, model: Any, kernels: Backend, device: torch.device, cache: PagedCache) -> None:
        """The model's attention implementation must be `attention.PAGED`."""
        super().__init__(model, kernels, device)
        self.num_blocks, self._cache, self._head = cache.num_blocks, cache, model.get_output_embeddings()

    @property
    def caches(self) -> list[tuple[Tensor, int]]:
        return [(tensor, head_dim) for (_, head_dim), tensor in self._cache.tensors.items()]

    def logits(self, batch: Batch, masks: np.ndarray | None) -> Tensor:
        tensors = [torch.from_numpy(array).to(self._device) for array in batch.arrays]
        return self._forward(tensors, batch.size.max_query_length, masks)

    def _forward(self, tensors: list[Tensor], max_query_length: int, masks: np.ndarray | None) -> Tensor:
        tokens, logit_rows, positions, query_starts, block_tables = tensors
        words = None if masks is None else torch.from_numpy(masks).to(self._device)
        with self._head.narrowed(logit_rows, words):
            return self._model(
                input_ids=tokens.long()[None],
                position_ids=positions.long()[None],
                use_cache=False,
                return_dict=True,
                paged=self._cache.begin(positions, query_starts, block_tables, max_query_length),
            ).logits[0]

    def copy_block(self, source: int, target: int) -> None:
        for tensor in self._cache.tensors.values():
            copy_block(tensor, source, target)
