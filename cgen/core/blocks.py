"""Which blocks of the KV cache hold which tokens. Blocks that nobody uses stay findable: they are the prefix cache."""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field

from cgen_kernels.types import BLOCK_SIZE


@dataclass(eq=False)
class Block:
    """Once it has a parent, a block is a node in the tree of known prefixes, and its content is final."""

    index: int
    num_users: int = 1
    tokens: tuple[int, ...] = ()
    parent: "Block | None" = None
    children: dict[tuple[int, ...], "Block"] = field(default_factory=dict)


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

    def find(self, tokens: list[int]) -> tuple[list[Block], int]:
        """The blocks that hold the longest known prefix, and its length. The last may match only in part."""
        path: list[Block] = []
        node = self._root
        for start in range(0, len(tokens), BLOCK_SIZE):
            chunk = tuple(tokens[start : start + BLOCK_SIZE])
            if chunk not in node.children:
                matches = ((_num_common(chunk, known), child) for known, child in node.children.items())
                length, child = max(matches, key=lambda match: match[0], default=(0, node))
                return ([*path, child] if length else path), start + length
            node = node.children[chunk]
            path.append(node)
        return path, len(tokens)

    def retain(self, block: Block) -> Block:
        block.num_users += 1
        self._idle.pop(block, None)
        return block

    def publish(self, blocks: list[Block], tokens: list[int]) -> None:
        """Make known that `blocks` hold `tokens`. One whose content is known already is swapped for its twin."""
        if not self._max_idle:
            return
        for place in range(num_blocks_for(len(tokens))):
            if (block := blocks[place]).parent:
                continue
            parent = blocks[place - 1] if place else self._root
            chunk = tuple(tokens[place * BLOCK_SIZE : (place + 1) * BLOCK_SIZE])
            if chunk in parent.children:
                blocks[place] = self.retain(parent.children[chunk])
                self.release([block])
            else:
                block.tokens, block.parent, parent.children[chunk] = chunk, parent, block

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
        del block.parent.children[block.tokens]
        heapq.heappush(self._free, block.index)


def _num_common(left: tuple[int, ...], right: tuple[int, ...]) -> int:
    return next((at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))
