"""The pass on a GPU: padded to one of a few sizes, replayed as CUDA graphs, and sampled on the device."""

from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from cgen.checkpoint.progress import Progress
from cgen.core.batch import Batch, Size
from cgen.core.blocks import num_blocks_for
from cgen.core.sample import Draw, Outcome
from cgen.model.fused.decoder import Decoder
from cgen.model.fused.runner import FusedRunner
from cgen.model.runner import COMPILING, explaining_memory
from cgen_kernels.cuda.graphs import Graphs, Inputs, send
from cgen_kernels.cuda.sample import NUM_SETTINGS, encode_settings
from cgen_kernels.types import num_mask_words

ROW_COUNTS = (1, 16, 32, 64, 128, 256, 384, 512, 768, 1024)  # a longer pass is enough work to hide its launches
CONTEXTS = (2048, 16384)  # and the longest; attention keeps room for each chunk that a table could hold
MAX_QUERY_LENGTH = 32  # of a sequence that shares a graph with others; attention splits no longer ones
CHOICE_COUNTS = (1, 16, 64)


def padded_sizes(max_batch: int, max_context: int, num_blocks: int) -> list[Size]:
    """In order, so that the first that holds a batch is the cheapest."""
    max_blocks = min(num_blocks, num_blocks_for(max_context))
    lengths = {min(num_blocks_for(context), max_blocks) for context in CONTEXTS} | {max_blocks}
    shapes = {(count, 1, count) for count in ROW_COUNTS}
    shapes |= {(count, min(count, max_batch), min(count, MAX_QUERY_LENGTH)) for count in ROW_COUNTS}
    return sorted(Size(*shape, length) for shape in shapes for length in lengths)


class PaddedRunner(FusedRunner):
    """`read` only queues work, so the host fills masks meanwhile. `choose` waits once, for the tokens."""

    def __init__(self, decoder: Decoder, kernels: ModuleType, cache: Tensor, max_batch: int, max_context: int) -> None:
        super().__init__(decoder, kernels, cache)
        self.chunk = 2048
        self.row_cost = 0.01  # an estimate: up to 16 rows share one tile of each matmul
        sizes = padded_sizes(max_batch, max_context, len(cache))
        graphs, most = Graphs(cache.device), CHOICE_COUNTS[-1]
        self._hidden = torch.zeros(most, decoder.head.num_inputs, dtype=torch.float32, device=cache.device)
        # Each row is a mask and then the settings of its draw, so that one copy brings both.
        num_words = num_mask_words(self.vocabulary_size)
        self._choices = torch.zeros(most, num_words + NUM_SETTINGS, dtype=torch.int32, device=cache.device)
        self._inputs = {size: Inputs(self._arrays(Batch.blank(size)), cache.device) for size in sizes}
        # Between them these sizes launch every variant of every kernel, so a longer pass compiles nothing.
        self._bodies = {
            size: graphs.capture(partial(self._read, self._inputs[size].tensors, size.max_query_length))
            for size in Progress(sizes[::-1], desc=COMPILING)  # the largest first, whose memory the others reuse
        }
        # Captured last, these reuse none of the memory that holds a body's result.
        self._heads = {count: graphs.capture(partial(self._sample, count)) for count in CHOICE_COUNTS}

    def read(self, batch: Batch) -> Tensor:
        """The result lasts until the next call."""
        needed = batch.size
        with explaining_memory(self._cache.device):
            if size := needed.first_fit(self._inputs):
                self._inputs[size].fill(self._arrays(batch))
                return self._bodies[size]()[: len(batch.logit_rows)]
            return self._read(Inputs(self._arrays(batch), self._cache.device).tensors, needed.max_query_length)

    def choose(self, hidden: Tensor, masks: list[np.ndarray | None], draws: list[Draw]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for start in range(0, len(draws), len(self._hidden)):
            part = slice(start, start + len(self._hidden))
            with explaining_memory(self._cache.device):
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
        logits, tokens = next(head for count, head in self._heads.items() if count >= len(draws))()
        return [
            Outcome(logits[row].cpu().numpy().copy() if draw.needs_logits else None, token)
            for row, (draw, token) in enumerate(zip(draws, tokens.tolist(), strict=False))
        ]

    def _sample(self, count: int) -> tuple[Tensor, Tensor]:
        choices = self._choices[:count]
        logits = self._kernels.head(self._hidden[:count], self._decoder.head, self._decoder.norm, choices)
        return logits, self._kernels.sample(logits, choices[:, -NUM_SETTINGS:])
