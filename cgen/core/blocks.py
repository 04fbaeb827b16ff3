"""Which blocks of the KV cache hold which tokens. Blocks that nobody uses stay findable: they are the prefix cache."""

import functools
import heapq
from collections import OrderedDict
from dataclasses import dataclass, field

from cgen.core.cached_text import CachedText
from cgen_kernels.types import BLOCK_SIZE


@dataclass(eq=False)
class Block:
    """Once it has a parent, a block is a node in the tree of known prefixes, and its content is final."""

    index: int
    num_users: int = 1
    parent: "Block | None" = None
    end: int = 0  # the position after its last token
    children: dict["Block", CachedText] = field(default_factory=dict)  # each with the text that it was published for


def num_blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class BlockPool:
    """Whoever uses a block uses all before it, so the block that has been idle longest is always a leaf."""

    def __init__(self, num_blocks: int, max_idle: int) -> None:
        self.num_blocks = num_blocks
        self._max_idle = max_idle
        self._free = list(range(num_blocks))  # a heap: reusing low blocks leaves high ones without memory
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._root = Block(-1)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def allocate(self) -> Block:
        if not self._free:
            self._evict()
        return Block(heapq.heappop(self._free))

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
        return path[::-1], length

    def retain(self, block: Block) -> Block:
        block.num_users += 1
        self._idle.pop(block, None)
        return block

    def publish(self, blocks: list[Block], text: CachedText, num_tokens: int) -> None:
        """Make known that `blocks` hold the start of `text`. One that it could have reused is swapped for its twin."""
        if not self._max_idle:
            return
        num_reusable = functools.cache(lambda source: source.num_reusable(text))
        for place in range(num_blocks_for(num_tokens)):
            if (block := blocks[place]).parent:
                continue
            parent, end = blocks[place - 1] if place else self._root, min(num_tokens, (place + 1) * BLOCK_SIZE)
            twins = (each for each, source in parent.children.items() if each.end == end <= num_reusable(source))
            if twin := next(twins, None):
                blocks[place] = self.retain(twin)
                self.release([block])
            else:
                block.parent, block.end, parent.children[block] = parent, end, text

    def release(self, blocks: list[Block]) -> None:
        for block in reversed(blocks):
            block.num_users -= 1
            if block.num_users:
                continue
            if block.parent:
                self._idle[block] = None
            else:
                heapq.heappush(self._free, block.index)

    def trim(self, num_kept: int) -> None:
        """Forget old prefixes down to the limit, or to `num_kept` blocks if that is more."""
        while len(self._idle) > max(self._max_idle, num_kept):
            self._evict()

    def _evict(self) -> None:
        block, _ = self._idle.popitem(last=False)
        assert block.parent and not block.children
        del block.parent.children[block]
        heapq.heappush(self._free, block.index)
