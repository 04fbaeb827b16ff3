"""A whole Batch in one pass over the model."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from cgen.batch import Batch
from cgen.model.fused import Decoder
from cgen_kernels import ops
from cgen_kernels.types import Rows


class Runner:
    def __init__(self, decoder: Decoder, kernels: ModuleType, cache: Tensor) -> None:
        self.vocabulary_size, self.num_blocks = decoder.head.num_outputs, len(cache)
        self.chunk = 256 if cache.device.type == "cpu" else 2048  # the most prompt tokens in one pass
        self.row_cost = 0.1
        self._decoder, self._kernels, self._cache = decoder, kernels, cache
        # The last MLP feeds nothing but the logits, so only rows that need them go through it.
        self._body, self._tail = ops.stack(kernels, decoder.sublayers[:-1]), ops.stack(kernels, decoder.sublayers[-1:])

    def forward(self, batch: Batch) -> np.ndarray:
        """Masked logits, fp32 [len(batch.logit_rows), vocabulary]."""
        decoder, send = self._decoder, self._send
        angles = batch.positions[:, None].astype(np.float32) * decoder.frequencies
        rows = Rows(
            send(batch.positions),
            send(batch.query_starts),
            send(batch.block_tables),
            send(np.cos(angles) * np.float32(decoder.rope_factor)),
            send(np.sin(angles) * np.float32(decoder.rope_factor)),
            int(np.diff(batch.query_starts).max()),
        )
        x = self._body(self._kernels.embed(send(batch.tokens), decoder.embedding), rows, self._cache)
        if not len(batch.logit_rows):
            return np.empty((0, self.vocabulary_size), np.float32)
        x = self._tail(x.index_select(0, send(batch.logit_rows)), rows, self._cache)
        masks = None if batch.masks is None else send(batch.masks)
        return self._kernels.head(x, decoder.head, decoder.norm, masks).cpu().numpy()

    def copy_block(self, source: int, target: int) -> None:
        # torch would copy on its own threads, which then spin against the kernels'.
        blocks = self._cache.view(torch.uint8).numpy() if self._cache.is_cpu else self._cache
        blocks[target] = blocks[source]

    def use_threads(self, count: int) -> None:
        """Set the number of threads for passes that the calling thread runs."""
        if hasattr(self._kernels, "use_threads"):
            self._kernels.use_threads(count)

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._cache.device)
