"""Which sequences run in a step, with how many tokens, and in which blocks of the KV cache."""

from collections import deque
from collections.abc import Callable

from cgen.core.blocks import BlockPool, num_blocks_for
from cgen.core.sequence import Sequence, model_time
from cgen_kernels.types import BLOCK_SIZE

MAX_DECODE_ROWS = 32  # a sequence with more tokens than this to feed is reading its prompt


class Scheduler:
    def __init__(self, pool: BlockPool, copy_block: Callable[[int, int], None], max_batch: int, chunk: int) -> None:
        """`chunk` is the most prompt tokens in one pass."""
        self.pool, self.chunk = pool, chunk
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._copy_block, self._max_batch = copy_block, max_batch
        self._is_oldest_first = False

    def admit(self) -> None:
        """Start waiting sequences, in order, while they fit, and skip what others have read meanwhile."""
        for sequence in self.running:
            if _is_before_shared_block(sequence) or sequence.num_cached < sequence.state.num_tokens:
                self._release(sequence)
            if _is_reading(sequence) or not sequence.blocks:
                self._reuse_prefix(sequence)
        while self.waiting and len(self.running) < self._max_batch:
            sequence = self.waiting[0]
            self._reuse_prefix(sequence)
            if not self._grow(sequence, len(sequence.tokens)):
                self._release(sequence)
                return
            self.running.append(self.waiting.popleft())

    def plan(self) -> list[tuple[Sequence, int]]:
        """Each sequence of the next pass, with the number of its pending tokens to feed."""
        for sequence in list(self.running):
            # When the cache is full the newest gives way, and is read again later.
            while sequence in self.running and not self._grow(sequence, len(sequence.tokens)):
                self._release(self.running[-1])
                self.waiting.appendleft(self.running.pop())
        for sequence in self.running:
            if not self._grow(sequence, len(sequence.tokens) + len(sequence.draft)):
                sequence.draft = []
        plan = [(sequence, len(sequence.pending)) for sequence in self.running if not _is_reading(sequence)]
        room = self.chunk // 4 if plan else self.chunk  # those who wait for their next token get it sooner
        readers = list(filter(_is_reading, self.running))
        # Taking turns lets a short prompt pass a long one without starving it.
        self._is_oldest_first = not self._is_oldest_first
        if not self._is_oldest_first:
            readers.sort(key=lambda sequence: len(sequence.tokens) - sequence.num_cached)
        for sequence in readers:
            num_pending = len(sequence.pending)
            # A short remainder would cost a whole reading of the weights.
            count = num_pending if num_pending <= room + MAX_DECODE_ROWS else room
            plan.append((sequence, count))
            room -= count
            if room < MAX_DECODE_ROWS:
                break
        return plan

    def publish(self, sequence: Sequence) -> None:
        """Let others share the whole blocks of the prompt that a running sequence has read."""
        num_read = min(sequence.num_cached, sequence.num_prompt) // BLOCK_SIZE
        if num_read and not sequence.blocks[num_read - 1].parent:
            self.pool.publish(sequence.blocks, sequence.tokens[: num_read * BLOCK_SIZE])

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.publish(sequence.blocks, sequence.tokens[: sequence.num_cached])
        self.pool.release(sequence.blocks)
        if sequence.blocks:
            self.pool.trim(len(sequence.blocks))  # the latest conversation stays whole, however long
        sequence.blocks, sequence.num_cached = [], 0
        sequence.state.clear()

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        num_missing = num_blocks_for(num_tokens) - len(sequence.blocks)
        if num_missing > self.pool.num_available:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(num_missing)]
        return True

    def _reuse_prefix(self, sequence: Sequence) -> None:
        path, num_known = self.pool.find(sequence.tokens[:-1])  # the last token must be fed to give logits
        if num_known <= sequence.num_cached:
            return
        num_whole = num_known // BLOCK_SIZE
        replaced = sequence.blocks[:num_whole]
        sequence.blocks[:num_whole] = [self.pool.retain(block) for block in path[:num_whole]]
        self.pool.release(replaced)
        if len(path) > num_whole and self._grow(sequence, num_known):
            with model_time([sequence]):
                self._copy_block(path[-1].index, sequence.blocks[num_whole].index)
        else:
            num_known = num_whole * BLOCK_SIZE
        if not sequence.num_passes:
            num_earlier = sequence.num_reused if sequence.num_cached else 0
            sequence.num_reused = (
                num_earlier + min(num_known, sequence.num_prompt) - min(sequence.num_cached, sequence.num_prompt)
            )
        sequence.num_cached = num_known


def _is_before_shared_block(sequence: Sequence) -> bool:
    """Going back to resample can lead into a block that others read, and that must never be written again."""
    place = sequence.num_cached // BLOCK_SIZE
    return place < len(sequence.blocks) and sequence.blocks[place].parent is not None


def _is_reading(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.num_cached > MAX_DECODE_ROWS
