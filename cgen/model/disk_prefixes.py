"""The keys and values of tool lists on disk, so that a new process need not read them again."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cgen.core.blocks import num_blocks_for
from cgen.core.cached_text import CachedText
from cgen.store import Entry
from cgen_kernels.backend import CpuBackend
from cgen_kernels.types import BLOCK_SIZE


class Prefix(NamedTuple):
    num_tokens: int
    blocks: list[list[np.ndarray]]  # for each tensor of the cache
    state: np.ndarray | None  # of the recurrent layers


class DiskPrefixes:
    """Only the loop's thread calls this. `caches` are the tensors of the KV cache, each with its `head_dim`.

    A prefix is found only by a text that holds all of it and may reuse it, just as in memory.
    """

    def __init__(
        self, entry: Callable[..., Entry], kernels: CpuBackend, caches: list[tuple[Tensor, int]], with_system: bool
    ) -> None:
        self._entry, self._kernels, self._with_system = entry, kernels, with_system
        self._caches = [(cache.numpy(), head_dim) for cache, head_dim in caches]
        self._writers: dict[threading.Thread, set[int]] = {}  # each with the blocks that it reads

    def find(self, text: CachedText, num_known: int) -> Prefix | None:
        """The longest stored prefix of `text`, if it has more than `num_known` tokens."""
        stored = (entry.get() for _, entry in self._entries(text, num_known, len(text.tokens) - 1))
        return next(filter(None, stored), None)

    def restore(self, prefix: Prefix, blocks: list[int], first: int) -> None:
        """Fill a sequence's `blocks`, from the place `first` on."""
        for (cache, _), stored in zip(self._caches, prefix.blocks, strict=True):
            for place in range(first, len(stored)):
                cache[blocks[place]] = stored[place]

    def save(
        self, text: CachedText, blocks: list[int], start: int, end: int, states: Mapping[int, np.ndarray] | None
    ) -> None:
        """Store the prefixes that a pass over `text` from `start` to `end` has completed. The loop does not wait.

        With recurrent layers, those are the prefixes whose `states` it has saved, by their lengths.
        """
        for length, entry in self._entries(text, start - bool(states), end):
            if states is not None and length not in states:
                continue
            *whole, last = blocks[: num_blocks_for(length)]
            stored = []
            for cache, head_dim in self._caches:
                tail = cache[last].copy()  # it goes on with a message
                self._kernels.clear_tail(tail, length - len(whole) * BLOCK_SIZE, head_dim)
                stored.append([*(cache[index] for index in whole), tail])
            prefix = Prefix(length, stored, states[length].copy() if states else None)
            # No daemon, so that a script ends only once it is done.
            writer = threading.Thread(target=entry.put, args=[prefix], name="cgen disk", daemon=False)
            try:
                writer.start()
            except RuntimeError:  # the interpreter is shutting down, or has no thread to spare
                return
            self._writers[writer] = set(whole)

    def wait_for(self, blocks: list[int]) -> None:
        """Call before `blocks` are put to a new use."""
        for writer, read in list(self._writers.items()):
            if not (writer.is_alive() and read.isdisjoint(blocks)):
                writer.join()
                del self._writers[writer]

    def _entries(self, text: CachedText, start: int, end: int) -> Iterator[tuple[int, Entry]]:
        """Of the prefixes that may go to disk and have more than `start` tokens and at most `end`, longest first."""
        owners = {text.num_opening: text.owner} if self._with_system else {}
        for length, owner in (owners | {text.num_public: None}).items():
            if max(start, BLOCK_SIZE) < length <= end:
                yield length, self._entry(owner, text.is_long, text.tokens[:length].tobytes())
