"""The keys and values of tool lists on disk, so that a new process need not read them again."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cgen.core.blocks import num_blocks_for
from cgen.core.cached_text import CachedText
from cgen.model.paging import PagedCache
from cgen.store import Entry
from cgen_kernels.backend import CpuBackend
from cgen_kernels.types import BLOCK_SIZE

Pages = Sequence[Sequence[int]]  # of a sequence, for each table


class Prefix(NamedTuple):
    num_tokens: int
    pages: list[dict[int, np.ndarray]]  # for each table, by place
    state: np.ndarray | None  # of the recurrent layers


class DiskPrefixes:
    """Only the loop's thread calls this.

    A prefix is found only by a text that holds all of it and may reuse it, just as in memory.
    """

    def __init__(self, entry: Callable[..., Entry], kernels: CpuBackend, cache: PagedCache, with_system: bool) -> None:
        self._entry, self._kernels, self._with_system = entry, kernels, with_system
        self._paging, self._pages = cache.paging, cache.pages.numpy()
        self._writers: dict[threading.Thread, set[int]] = {}  # each with the pages that it reads

    def find(self, text: CachedText, num_known: int) -> Prefix | None:
        """The longest stored prefix of `text`, if it has more than `num_known` tokens."""
        stored = (entry.get() for _, entry in self._entries(text, num_known, len(text.tokens) - 1))
        return next(filter(None, stored), None)

    def restore(self, prefix: Prefix, tables: Pages, first: int) -> None:
        """Fill a sequence's pages, from the place `first` on."""
        for table, stored in zip(tables, prefix.pages, strict=True):
            for place, page in stored.items():
                if place >= first:
                    self._pages[table[place]] = page

    def save(
        self,
        text: CachedText,
        pages: Callable[[], Pages],
        start: int,
        end: int,
        states: Mapping[int, np.ndarray] | None,
    ) -> None:
        """Store the prefixes that a pass over `text` from `start` to `end` has completed. The loop does not wait.

        With recurrent layers, those are the prefixes whose `states` it has saved, by their lengths.
        """
        for length, entry in self._entries(text, start - bool(states), end):
            if states is not None and length not in states:
                continue
            stored = self._gather(tables := pages(), length)
            prefix = Prefix(length, stored, states[length].copy() if states else None)
            # No daemon, so that a script ends only once it is done.
            writer = threading.Thread(target=entry.put, args=[prefix], name="cgen disk", daemon=False)
            try:
                writer.start()
            except RuntimeError:  # the interpreter is shutting down, or has no thread to spare
                return
            self._writers[writer] = {table[place] for table, kept in zip(tables, stored, strict=True) for place in kept}

    def wait_for(self, pages: list[int]) -> None:
        """Call before `pages` are put to a new use."""
        for writer, read in list(self._writers.items()):
            if not (writer.is_alive() and read.isdisjoint(pages)):
                writer.join()
                del self._writers[writer]

    def _gather(self, tables: Pages, length: int) -> list[dict[int, np.ndarray]]:
        kinds, last = self._paging.tables, num_blocks_for(length) - 1
        places = [range(last + 1)] * kinds.num_lasting + [kinds.seen(length, length)] * kinds.num_passing
        stored = [{at: self._pages[table[at]] for at in own} for table, own in zip(tables, places, strict=True)]
        for pages in filter(None, stored):
            pages[last] = pages[last].copy()  # it goes on with a message
        for layer in self._paging.layers:
            if pages := stored[layer.table]:
                self._kernels.clear_tail(pages[last], layer, length - last * BLOCK_SIZE)
        return stored

    def _entries(self, text: CachedText, start: int, end: int) -> Iterator[tuple[int, Entry]]:
        """Of the prefixes that may go to disk and have more than `start` tokens and at most `end`, longest first."""
        owners = {text.num_opening: text.owner} if self._with_system else {}
        for length, owner in (owners | {text.num_public: None}).items():
            if max(start, BLOCK_SIZE) < length <= end:
                yield length, self._entry(owner, text.is_long, text.tokens[:length].tobytes())
