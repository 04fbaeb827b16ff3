"""Which pages of the KV cache hold which tokens. Blocks that nobody uses stay findable: they are the prefix cache."""

import functools
import heapq
import sys
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cgen.core.cached_text import CachedText
from cgen_kernels.types import BLOCK_SIZE


def num_blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class Tables(NamedTuple):
    """A block of tokens takes a page for each table. The last tables are those of layers with a window."""

    num_lasting: int = 1
    num_passing: int = 0
    window: int = 1  # the longest

    @property
    def num_all(self) -> int:
        return self.num_lasting + self.num_passing

    def seen(self, start: int, end: int) -> range:
        """The places of the blocks whose passing pages are needed to feed the tokens from `start` to `end`."""
        first = max(0, start // BLOCK_SIZE - num_blocks_for(self.window - 1))
        return range(first, num_blocks_for(end) if self.num_passing else first)

    def capacity(self, num_pages: int, reach: int) -> int:
        """The tokens of the longest sequence that fits, if no pass feeds more than `reach`."""
        num_seen = num_blocks_for(self.window - 1) + num_blocks_for(reach) + 1
        if num_pages < num_seen * self.num_all:
            return num_pages // self.num_all * BLOCK_SIZE
        num_left = num_pages - num_seen * self.num_passing
        return num_left // self.num_lasting * BLOCK_SIZE if self.num_lasting else sys.maxsize


@dataclass(eq=False)
class Block:
    """Once it has a parent, a block is a node in the tree of known prefixes, and its content is final.

    The passing pages of its tokens are a block of their own: a leaf, which can be forgotten before its parent.
    """

    pages: list[int]
    num_users: int = 1
    parent: "Block | None" = None
    end: int = 0  # the position after its last token
    children: dict["Block", CachedText] = field(default_factory=dict)  # each with the text that it was published for
    passing: "Block | None" = None


@dataclass
class Holding:
    """The blocks that one sequence uses."""

    blocks: list[Block] = field(default_factory=list)
    passing: dict[int, Block] = field(default_factory=dict)  # by place


class BlockPool:
    """Whoever uses a block uses all before it, so the block that has been idle longest is always a leaf."""

    def __init__(self, num_pages: int, tables: Tables, num_kept_blocks: int) -> None:
        self.num_pages, self.tables, self.num_idle = num_pages, tables, 0
        self._max_idle = num_kept_blocks * tables.num_all
        self._free = list(range(num_pages))  # a heap: reusing low pages leaves high ones without memory
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._root = Block([])

    @property
    def num_available(self) -> int:
        return len(self._free) + self.num_idle

    def pages(self, held: Holding) -> list[tuple[int, ...]]:
        """For each table, the page of each block. Page 0 stands for those that have left the window."""
        lasting, unseen = zip(*(block.pages for block in held.blocks), strict=True), [0] * self.tables.num_passing
        places = range(len(held.blocks) if unseen else 0)
        passing = (held.passing[place].pages if place in held.passing else unseen for place in places)
        return [*lasting, *zip(*passing, strict=True)]

    def grow(self, held: Holding, num_tokens: int, seen: range) -> list[int] | None:
        """Add blocks for `num_tokens`, and passing ones at the places `seen`. Gives their pages, if they fit."""
        num_missing = max(0, num_blocks_for(num_tokens) - len(held.blocks))
        places, tables = [place for place in seen if place not in held.passing], self.tables
        if num_missing * tables.num_lasting + len(places) * tables.num_passing > self.num_available:
            return None
        lasting = [self._allocate(tables.num_lasting) for _ in range(num_missing)]
        passing = {place: self._allocate(tables.num_passing) for place in places}
        held.blocks += lasting
        held.passing |= passing
        return [page for block in (*lasting, *passing.values()) for page in block.pages]

    def find(self, text: CachedText, limit: int) -> tuple[list[Block], int]:
        """The blocks of the longest prefix that `text` may reuse, and its length. The last may serve only in part."""
        num_reusable = functools.cache(lambda source: min(limit, source.num_reusable(text)))
        best, length, pending = self._root, 0, [self._root]
        while pending:
            for child, source in pending.pop().children.items():
                end = min(child.end, num_reusable(source))
                if end > length and num_blocks_for(end) == num_blocks_for(child.end):
                    best, length = child, end
                if end == child.end:
                    pending.append(child)
        path = []
        while best.parent:
            path.append(best)
            best = best.parent
        path.reverse()
        for place in reversed(range(len(path))):
            if not path[place].passing and place in self.tables.seen(length, length):
                length = place * BLOCK_SIZE
        return path[: num_blocks_for(length)], length

    def share(self, held: Holding, path: list[Block]) -> None:
        """Begin with these whole blocks, which `find` gave."""
        replaced = [held.passing.pop(place) for place in list(held.passing) if place < len(path)]
        replaced += reversed(held.blocks[: len(path)])
        held.blocks[: len(path)] = map(self._retain, path)
        held.passing |= self._retain_passing(held, [len(path) * BLOCK_SIZE])
        self._release(replaced)

    def publish(self, held: Holding, text: CachedText, num_tokens: int) -> None:
        """Make known that the blocks hold the start of `text`. One that it could reuse is swapped for its twin."""
        if not self._max_idle:
            return
        blocks, num_reusable = held.blocks, functools.cache(lambda source: source.num_reusable(text))
        for place in range(num_blocks_for(num_tokens)):
            if (block := blocks[place]).parent:
                continue
            parent, end = blocks[place - 1] if place else self._root, min(num_tokens, (place + 1) * BLOCK_SIZE)
            twins = (each for each, source in parent.children.items() if each.end == end <= num_reusable(source))
            if twin := next(twins, None):
                blocks[place] = self._retain(twin)
                self._release([block])
            else:
                block.parent, block.end, parent.children[block] = parent, end, text
            if (passing := held.passing.get(place)) and not blocks[place].passing:
                passing.parent, blocks[place].passing = blocks[place], passing

    def slide(self, held: Holding, num_cached: int, marks: list[int]) -> None:
        """Give up what has left the window. The windows before `marks` are the last to be forgotten."""
        first = self.tables.seen(num_cached, num_cached).start
        if left := [held.passing.pop(place) for place in sorted(held.passing) if place < first]:
            self._set_aside([*left, *self._retain_passing(held, marks).values()], num_kept=0)

    def release(self, held: Holding, marks: list[int]) -> None:
        """The latest conversation stays whole, however long, with the windows before its `marks`."""
        blocks = [*held.passing.values(), *self._retain_passing(held, marks).values(), *reversed(held.blocks)]
        self._set_aside(blocks, num_kept=sum(len(block.pages) for block in set(blocks)))
        held.blocks, held.passing = [], {}

    def _set_aside(self, blocks: list[Block], num_kept: int) -> None:
        """Release `blocks`, and forget old prefixes down to the limit, or to `num_kept` pages if that is more."""
        self._release(blocks)
        while self.num_idle > max(self._max_idle, num_kept):
            self._evict()

    def _allocate(self, num_pages: int) -> Block:
        while len(self._free) < num_pages:
            self._evict()
        return Block([heapq.heappop(self._free) for _ in range(num_pages)])

    def _retain(self, block: Block) -> Block:
        if not block.num_users:
            del self._idle[block]
            self.num_idle -= len(block.pages)
        block.num_users += 1
        return block

    def _retain_passing(self, held: Holding, ends: list[int]) -> dict[int, Block]:
        """All that is known of the windows before these positions."""
        places = {place for end in ends for place in self.tables.seen(end, end) if place < len(held.blocks)}
        return {place: self._retain(known) for place in sorted(places) if (known := held.blocks[place].passing)}

    def _release(self, blocks: Iterable[Block]) -> None:
        """Each must come before its parent."""
        for block in blocks:
            block.num_users -= 1
            if block.num_users:
                continue
            if block.parent:
                self._idle[block] = None
                self.num_idle += len(block.pages)
            else:
                self._free_pages(block)

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        assert block.parent and not block.children and not block.passing
        if block.parent.passing is block:
            block.parent.passing = None
        else:
            del block.parent.children[block]
        self.num_idle -= len(block.pages)
        self._free_pages(block)

    def _free_pages(self, block: Block) -> None:
        for page in block.pages:
            heapq.heappush(self._free, page)
