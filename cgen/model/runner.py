"""What the engine needs of a runner, and what runners share."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch

from cgen.core.batch import Batch
from cgen.core.blocks import Tables
from cgen.core.cached_text import CachedText
from cgen.core.sample import Draw, Outcome
from cgen.core.states import StatePool
from cgen.errors import ModelError
from cgen.model.disk_prefixes import DiskPrefixes
from cgen.model.paging import PagedCache
from cgen_kernels.backend import Backend, GpuBackend
from cgen_kernels.types import Attention, Matrix, Recurrence

_SETTING_THREADS = threading.Lock()
Path = Literal["fused", "packed", "stock"]


class Route(NamedTuple):
    path: Path
    reason: str  # why no faster one


FUSED = Route("fused", "cgen's own decoder has all of its layers")


class Runner(Protocol):
    """Takes a `Batch` to logits. Sequences are known to it only by their keys."""

    route: Route = FUSED
    vocabulary_size: int
    num_pages: int
    cache: PagedCache | None = None
    max_batch: int | None = None  # the most sequences, if blocks are not the only limit
    chunk: int = 256  # the most prompt tokens in one pass
    row_cost: float = 0.1  # the time of one row among many, as a share of a pass with one row
    can_rewind: bool = True  # whether a sequence may go back to an earlier token, as after a wrong draft
    shares_blocks: bool = True  # whether its blocks hold a prefix, so that other sequences can start from them
    states: StatePool | None = None  # of its recurrent layers
    rope_switch: int | None = None  # the length past which a sequence `is_long`, and must be read anew
    disk_prefixes: DiskPrefixes | None = None

    @property
    def tables(self) -> Tables:
        return self.cache.paging.tables if self.cache else Tables()

    def read(self, batch: Batch) -> Any:
        """Begin to take the rows through the layers and into the cache."""

    def choose(self, read: Any, masks: list[np.ndarray | None], draws: list[Draw], /) -> list[Outcome]:
        """An outcome for each of the batch's `logit_rows`, under its mask."""

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        assert self.cache
        self.cache.copy_pages(sources, targets)

    def use_threads(self, count: int) -> None:
        """Set the number of threads for passes that the calling thread runs."""

    def begin(self, key: int, text: CachedText) -> None:
        """Set up what a sequence keeps outside the blocks, unless that is done."""
        return None

    def end(self, key: int) -> None:
        """Free what `begin` set up."""
        return None


def stack_masks(masks: list[np.ndarray | None]) -> np.ndarray | None:
    """int32 [rows, words], or None if no row has a mask."""
    if (some_mask := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    return np.array([np.full_like(some_mask, -1) if mask is None else mask for mask in masks])


def use_threads(kernels: Backend, count: int) -> None:
    """Give the calling thread's work `count` threads: the kernels' own if they have any, and else torch's."""
    kernels.use_threads(count)
    use_torch_threads(1 if kernels.HAS_THREADS else count)


def use_torch_threads(count: int) -> None:
    """For the calling thread alone."""
    with _SETTING_THREADS, ThreadPoolExecutor(1) as other:
        default = other.submit(torch.get_num_threads).result()
        torch.get_num_threads()  # a thread's first use of torch would set its number anew
        torch.set_num_threads(count)
        other.submit(torch.set_num_threads, default).result()  # that also set the number for new threads


def require_self_check(
    kernels: GpuBackend,
    linears: list[Matrix],
    mixers: Sequence[Attention | Recurrence],
    head: Matrix,
    cache_dtype: torch.dtype,
) -> None:
    kinds = {(type(each), each.num_inputs, getattr(each, "window", None)): each for each in mixers}
    if fault := kernels.self_check(linears, list(kinds.values()), head, cache_dtype):
        raise ModelError(
            f"the GPU kernels failed their self-check on {head.data.device}: {fault}; unless the weights are damaged, "
            'try another version of torch and triton, or use device="cpu"'
        )


@contextlib.contextmanager
def explaining_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"out of memory on {device} during a pass; free some, or load with a lower kv_memory"
        ) from error
