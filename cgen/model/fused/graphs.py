"""The pass on a GPU: replayed as CUDA graphs, and sampled on the device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.sample import Draw, Outcome
from cgen.core.states import StatePool
from cgen.model.fused.decoder import Decoder
from cgen.model.fused.runner import FusedRunner
from cgen.model.paging import PagedCache
from cgen.model.replay import Replays, padded_sizes
from cgen.model.runner import explaining_memory
from cgen_kernels.backend import GpuBackend
from cgen_kernels.cuda.graphs import Inputs, send
from cgen_kernels.cuda.sample import NUM_SETTINGS, encode_settings
from cgen_kernels.types import num_mask_words

CHOICE_COUNTS = (1, 16, 64)


class PaddedRunner(FusedRunner):
    """`read` only queues work, so the host fills masks meanwhile. `choose` waits once, for the tokens."""

    _kernels: GpuBackend

    def __init__(
        self,
        decoder: Decoder,
        kernels: GpuBackend,
        cache: PagedCache,
        max_batch: int,
        max_context: int,
        states: StatePool | None = None,
    ) -> None:
        super().__init__(decoder, kernels, cache, states)
        self.chunk = 2048
        self.row_cost = 0.01  # an estimate: up to 16 rows share one tile of each matmul
        most = CHOICE_COUNTS[-1]
        self._hidden = torch.zeros(most, decoder.head.num_inputs, dtype=torch.float32, device=self._device)
        # Each row is a mask and then the settings of its draw, so that one copy brings both.
        num_words = num_mask_words(self.vocabulary_size)
        self._choices = torch.zeros(most, num_words + NUM_SETTINGS, dtype=torch.int32, device=self._device)
        # Between them these sizes launch every variant of every kernel, so a longer pass compiles nothing.
        sizes = padded_sizes(max_batch, max_context, cache)
        self._bodies = Replays(self._read, self._arrays, sizes, cache)
        # Captured last, these reuse none of the memory that holds a body's result.
        self._heads = {count: self._bodies.graphs.capture(partial(self._sample, count)) for count in CHOICE_COUNTS}

    def read(self, batch: Batch) -> Tensor:
        """The result lasts until the next call."""
        with explaining_memory(self._device):
            if (hidden := self._bodies.run(batch)) is not None:
                return hidden
            return self._read(Inputs(self._arrays(batch), self._device).tensors, batch.size.max_query_length)

    def choose(self, hidden: Tensor, masks: list[np.ndarray | None], draws: list[Draw]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for start in range(0, len(draws), len(self._hidden)):
            part = slice(start, start + len(self._hidden))
            with explaining_memory(self._device):
                outcomes += self._choose(hidden[part], masks[part], draws[part])
        return outcomes

    def _choose(self, hidden: Tensor, masks: list[np.ndarray | None], draws: list[Draw]) -> list[Outcome]:
        choices = np.empty((len(draws), self._choices.shape[1]), np.int32)
        for row, mask, draw in zip(choices, masks, draws, strict=True):
            row[:-NUM_SETTINGS] = -1 if mask is None else mask
            key = int(draw.generator().integers(2**31)) if draw.temperature else 0
            row[-NUM_SETTINGS:] = encode_settings(draw.temperature, draw.top_p, draw.min_p, draw.top_k, key)
        send(choices, self._choices[: len(draws)])
        self._hidden[: len(draws)] = hidden
        logits, picks = next(head for count, head in self._heads.items() if count >= len(draws))()
        return [
            Outcome(logits[row].cpu().numpy().copy() if draw.needs_logits else None, int(token), probability)
            for row, (draw, (token, probability)) in enumerate(zip(draws, picks.tolist(), strict=False))
        ]

    def _sample(self, count: int) -> tuple[Tensor, Tensor]:
        """The logits, and each row's token and its probability. fp32 holds any token exactly."""
        choices = self._choices[:count]
        logits = self._logits(self._hidden[:count], choices)
        tokens = self._kernels.sample(logits, choices[:, -NUM_SETTINGS:])[:, None]
        return logits, torch.cat([tokens.float(), logits.softmax(-1).gather(1, tokens.clamp(min=0).long())], dim=1)
