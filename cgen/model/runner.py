"""A whole Batch in one pass over the model."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from cgen.batch import Batch
from cgen.errors import ModelError
from cgen.model.checkpoint import Progress
from cgen.model.fused import Decoder
from cgen.sample import Draw, Outcome
from cgen_kernels import ops
from cgen_kernels.types import Matrix, Norm, Rows, Sublayer

COMPILING = "Compiling the kernels (slow only the first time)"
Path = Literal["fused", "packed", "stock"]


class Route(NamedTuple):
    path: Path
    reason: str  # why no faster one


FUSED = Route("fused", "the model is Llama-shaped")


class AnyRunner(Protocol):
    """What the engine needs of a runner. `Runner` explains each part."""

    route: Route
    vocabulary_size: int
    num_blocks: int
    max_batch: int | None
    chunk: int
    row_cost: float

    def read(self, batch: Batch) -> Any: ...
    def choose(self, read: Any, masks: list[np.ndarray | None], draws: list[Draw], /) -> list[Outcome]: ...
    def copy_block(self, source: int, target: int) -> None: ...
    def use_threads(self, count: int) -> None: ...


def stack_masks(masks: list[np.ndarray | None]) -> np.ndarray | None:
    """int32 [rows, words], or None if no row has a mask."""
    if (some_mask := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    return np.array([np.full_like(some_mask, -1) if mask is None else mask for mask in masks])


def copy_block(cache: Tensor, source: int, target: int) -> None:
    # torch would copy on its own threads, which then spin against the kernels'.
    blocks = cache.view(torch.uint8).numpy() if cache.is_cpu else cache
    blocks[target] = blocks[source]


def require_self_check(kernels: ModuleType, sublayers: list[Sublayer], norm: Norm, head: Matrix, cache: Tensor) -> None:
    if fault := kernels.self_check(sublayers, norm, head, cache):
        raise ModelError(
            f"the GPU kernels failed their self-check on {cache.device}: {fault}; unless the weights are damaged, "
            'try another version of torch and triton, or use device="cpu"'
        )


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Say why a first pass is slow."""
    with Progress(total=1, desc=COMPILING, bar_format="{desc}") as progress:
        progress.refresh()
        yield
        progress.update()


@contextlib.contextmanager
def explaining_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"out of memory on {device} during a pass; free some, or load with a lower kv_memory"
        ) from error


class Runner:
    def __init__(self, decoder: Decoder, kernels: ModuleType, cache: Tensor) -> None:
        self.vocabulary_size, self.num_blocks = decoder.head.num_outputs, len(cache)
        self.route = FUSED
        self.max_batch: int | None = None  # the most sequences, if blocks are not the only limit
        self.chunk = 256  # the most prompt tokens in one pass
        self.row_cost = 0.1  # the time of one row among many, as a share of a pass with one row
        self._decoder, self._kernels, self._cache = decoder, kernels, cache
        self._whole = ops.stack(kernels, decoder.sublayers)
        # The last MLP feeds nothing but the logits, so only rows that need them go through it.
        self._body, self._tail = ops.stack(kernels, decoder.sublayers[:-1]), ops.stack(kernels, decoder.sublayers[-1:])

    def read(self, batch: Batch) -> Tensor:
        """Take the rows through the layers and into the cache. Gives fp32 [len(batch.logit_rows), width]."""
        tensors = [self._send(array) for array in self._arrays(batch)]
        return self._read(tensors, batch.size.max_query_length, wants_all=len(batch.logit_rows) == len(batch.tokens))

    def choose(self, hidden: Tensor, masks: list[np.ndarray | None], draws: list[Draw]) -> list[Outcome]:
        """An outcome for each row from `read`, under its mask. This runner leaves the draws to the host."""
        if not masks:
            return []
        stacked = None if (words := stack_masks(masks)) is None else self._send(words)
        logits = self._kernels.head(hidden, self._decoder.head, self._decoder.norm, stacked)
        return [Outcome(row) for row in logits.cpu().numpy()]

    def copy_block(self, source: int, target: int) -> None:
        copy_block(self._cache, source, target)

    def use_threads(self, count: int) -> None:
        """Set the number of threads for passes that the calling thread runs."""
        if hasattr(self._kernels, "use_threads"):
            self._kernels.use_threads(count)

    def _arrays(self, batch: Batch) -> list[np.ndarray]:
        angles = batch.positions[:, None].astype(np.float32) * self._decoder.frequencies
        cos, sin = (wave(angles) * np.float32(self._decoder.rope_factor) for wave in (np.cos, np.sin))
        return [*batch.arrays, cos, sin]

    def _read(self, tensors: list[Tensor], max_query_length: int, wants_all: bool = False) -> Tensor:
        tokens, logit_rows, positions, query_starts, block_tables, cos, sin = tensors
        rows = Rows(positions, query_starts, block_tables, cos, sin, max_query_length)
        x = self._kernels.embed(tokens, self._decoder.embedding)
        if wants_all:
            return self._whole(x, rows, self._cache)
        x = self._body(x, rows, self._cache)
        return self._tail(x.index_select(0, logit_rows), rows, self._cache) if len(logit_rows) else x[:0]

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._cache.device)
