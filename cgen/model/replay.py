"""Passes on a GPU, padded to one of a few sizes and replayed as CUDA graphs. This imports triton."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from cgen.checkpoint.progress import Progress
from cgen.core.batch import Batch, Size
from cgen.core.blocks import num_blocks_for
from cgen.model.paging import PagedCache
from cgen_kernels.cuda.graphs import Graphs, Inputs

ROW_COUNTS = (1, 16, 32, 64, 128, 256, 384, 512, 768, 1024)  # a longer pass is enough work to hide its launches
CONTEXTS = (2048, 16384)  # and the longest; attention keeps room for each chunk that a table could hold
MAX_QUERY_LENGTH = 32  # of a sequence that shares a graph with others; attention splits no longer ones


def padded_sizes(max_batch: int, max_context: int, cache: PagedCache) -> list[Size]:
    """In order, so that the first that holds a batch is the cheapest."""
    max_blocks = num_blocks_for(min(max_context, cache.paging.tables.capacity(len(cache.pages), reach=1)))
    lengths = {min(num_blocks_for(context), max_blocks) for context in CONTEXTS} | {max_blocks}
    shapes = {(count, 1, count) for count in ROW_COUNTS}
    shapes |= {(count, min(count, max_batch), min(count, MAX_QUERY_LENGTH)) for count in ROW_COUNTS}
    return sorted(Size(*shape, length) for shape in shapes for length in lengths)


class Replays:
    """A graph of `step`, which takes a batch's `arrays` on the device and its longest query, for each of `sizes`.

    If the step `may_wait` for the card, the sizes at which it does get no graph.
    """

    def __init__(
        self,
        step: Callable[[list[Tensor], int], Tensor],
        arrays: Callable[[Batch], list[np.ndarray]],
        sizes: list[Size],
        cache: PagedCache,
        may_wait: bool = False,
    ) -> None:
        device, num_tables = cache.pages.device, cache.paging.tables.num_all
        self.graphs, self._arrays = Graphs(device), arrays
        self._replays = {}
        # The largest first, whose memory the others reuse.
        for size in Progress(sizes[::-1], desc="Recording the GPU's graphs"):
            inputs = Inputs(arrays(Batch.blank(size, num_tables)), device)
            padded = partial(step, inputs.tensors, size.max_query_length)
            if not may_wait or self.graphs.can_capture(padded):
                self._replays[size] = inputs, self.graphs.capture(padded)
        self.sizes = sorted(self._replays)

    def run(self, batch: Batch) -> Tensor | None:
        """The step's result for the batch's `logit_rows`, valid until the next run; None if no graph holds it."""
        if not (size := batch.size.first_fit(self.sizes)):
            return None
        inputs, replay = self._replays[size]
        inputs.fill(self._arrays(batch))
        return replay()[: len(batch.logit_rows)]
