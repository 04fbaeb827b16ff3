"""Which sequences run in a step, with how many tokens, and in which blocks of the KV cache."""

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from cgen.core.blocks import BlockPool, Holding, num_blocks_for
from cgen.core.cached_text import CachedText
from cgen.core.sequence import Sequence
from cgen.model import Runner
from cgen_kernels.types import BLOCK_SIZE, MAX_UNSURE

MAX_DECODE_ROWS = 32  # a sequence with more tokens than this to feed is reading its prompt


@dataclass(eq=False)
class Slot:
    """A sequence's place in the cache. Only the scheduler changes it."""

    sequence: Sequence
    key: int
    text: CachedText  # as of its start, or of its latest release
    held: Holding = field(default_factory=Holding)
    num_cached: int = 0
    num_rewinds: int = 0  # those of the sequence that `num_cached` allows for

    @property
    def num_pending(self) -> int:
        return len(self.sequence.tokens) - self.num_cached

    @property
    def is_reading(self) -> bool:
        return self.num_pending > MAX_DECODE_ROWS

    def refresh(self) -> None:
        self.text = replace(self.sequence.cached_text(), is_long=self.text.is_long)


class Scheduler:
    def __init__(self, runner: Runner, max_batch: int, num_kept_tokens: int) -> None:
        """`num_kept_tokens` is the size of the prefix cache."""
        num_kept_blocks = num_blocks_for(num_kept_tokens) if runner.shares_blocks else 0
        self.pool = BlockPool(runner.num_pages, runner.tables, num_kept_blocks)
        self._reach = runner.chunk + MAX_DECODE_ROWS  # the most rows of one sequence in a pass
        self.max_tokens = runner.tables.capacity(runner.num_pages, self._reach)  # of one sequence
        self.waiting: deque[Slot] = deque()
        self.running: list[Slot] = []  # oldest first
        self._runner, self._max_batch = (
            runner,
            runner.states.num_seats if runner.states else runner.max_batch or max_batch,
        )
        self._slots: dict[Sequence, Slot] = {}
        self._keys = itertools.count()
        self._is_oldest_first = False

    def add(self, sequence: Sequence) -> None:
        text = replace(sequence.cached_text(), is_long=self._is_long(sequence))
        self._slots[sequence] = Slot(sequence, next(self._keys), text)
        self.waiting.append(self._slots[sequence])

    def remove(self, sequence: Sequence) -> None:
        slot = self._slots.pop(sequence)
        (self.running if slot in self.running else self.waiting).remove(slot)
        self._release(slot)

    def admit(self) -> None:
        """Start waiting sequences, in order, while they fit, and skip what others have read meanwhile."""
        for slot in self.running:
            if slot.is_reading or not slot.held.blocks:
                self._reuse_prefix(slot)
        while self.waiting and len(self.running) < self._max_batch:
            slot = self.waiting[0]
            if not self._runner.shares_blocks and num_blocks_for(len(slot.sequence.tokens)) > self.pool.num_available:
                return  # no prefix can make it fit
            self._reuse_prefix(slot)
            if not self._grow(slot, len(slot.sequence.tokens)):
                self._release(slot)
                return
            self.running.append(self.waiting.popleft())

    def plan(self, num_drafted: Mapping[Slot, int]) -> dict[Slot, int]:
        """Each slot of the next pass, with the number of its pending and drafted tokens to feed."""
        for slot in list(self.running):
            # When the cache is full the newest gives way, and is read again later.
            while slot in self.running and not self._grow(slot, len(slot.sequence.tokens)):
                self._release(self.running[-1])
                self.waiting.appendleft(self.running.pop())
        counts = {}
        for slot in self.running:
            if not slot.sequence.is_finished and not slot.sequence.check:
                # The last token waits for a draft and its mask.
                count = slot.num_pending + min(num_drafted.get(slot, -1), self._draft_room(slot))
                counts[slot] = count if self._grow(slot, slot.num_cached + count) else slot.num_pending
        plan = {slot: count for slot, count in counts.items() if not slot.is_reading}
        room = self.prompt_room(sum(plan.values()))
        readers = [slot for slot in counts if slot.is_reading]
        # Taking turns lets a short prompt pass a long one without starving it.
        self._is_oldest_first = not self._is_oldest_first
        if not self._is_oldest_first:
            readers.sort(key=lambda slot: slot.num_pending)
        for slot in readers:
            # A short remainder would cost a whole reading of the weights.
            plan[slot] = counts[slot] if counts[slot] <= room + MAX_DECODE_ROWS else room
            room -= plan[slot]
            if room < MAX_DECODE_ROWS:
                break
        return plan

    def prompt_room(self, num_other_rows: int) -> int:
        """The prompt tokens in a pass. Beside sequences that write, no more than would double their wait."""
        if not num_other_rows:
            return self._runner.chunk
        return min(self._runner.chunk // 4, max(num_other_rows, int(1.25 / self._runner.row_cost)))

    def advance(self, slot: Slot, num_cached: int) -> None:
        """Record what a pass has left in the cache, less what the sequence has taken back since."""
        sequence, states, held = slot.sequence, self._runner.states, slot.held
        saved = states.confirm(slot.key, slot.text) if states else None
        if (disk := self._runner.disk_prefixes) and slot.num_cached < sequence.num_prompt:
            disk.save(slot.text, lambda: self.pool.pages(held), slot.num_cached, num_cached, saved)
        rewinds, slot.num_rewinds = sequence.rewinds[slot.num_rewinds :], len(sequence.rewinds)
        slot.num_cached = min(num_cached, len(sequence.tokens) - 1, *(length - 1 for length in rewinds))
        if rewinds:
            slot.refresh()
            # A block that others read must never be written again.
            is_shared = any(each.parent for each in held.blocks[slot.num_cached // BLOCK_SIZE :])
            has_window = held.passing.keys() >= set(self.pool.tables.seen(slot.num_cached, slot.num_cached))
            if is_shared or not has_window or not self._runner.can_rewind:
                self._release(slot)
        is_long = self._is_long(sequence)
        if is_long != slot.text.is_long or (states and not states.can_resume(slot.key, slot.num_cached)):
            self._release(slot)
            slot.text = replace(slot.text, is_long=is_long)
        # Others may share the whole blocks of the prompt at once.
        num_read = min(slot.num_cached, sequence.num_prompt) // BLOCK_SIZE
        if num_read and not held.blocks[num_read - 1].parent:
            self.pool.publish(held, slot.text, num_read * BLOCK_SIZE)
        self.pool.slide(held, slot.num_cached, slot.text.marks)

    def _is_long(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > (self._runner.rope_switch or math.inf)

    def _draft_room(self, slot: Slot) -> int:
        """A state can take back only so many rows, and one pass cannot cross to another rotation."""
        room, switch = MAX_UNSURE - 1 if self._runner.states else self._runner.chunk, self._runner.rope_switch
        return min(room, switch - len(slot.sequence.tokens)) if switch and not slot.text.is_long else room

    def _release(self, slot: Slot) -> None:
        if slot.held.blocks:
            slot.refresh()
            self.pool.publish(slot.held, slot.text, slot.num_cached)
            self.pool.release(slot.held, [*slot.text.marks, slot.num_cached])
        if states := self._runner.states:
            states.end(slot.key, slot.text, slot.num_cached)
        slot.num_cached = 0
        self._runner.end(slot.key)

    def _grow(self, slot: Slot, num_tokens: int, start: int | None = None) -> bool:
        """Get blocks for `num_tokens`, with the passing pages for one pass: the next, or one from `start`."""
        start = slot.num_cached if start is None else start
        seen = self.pool.tables.seen(start, min(num_tokens, start + self._reach))
        if (pages := self.pool.grow(slot.held, num_tokens, seen)) and (disk := self._runner.disk_prefixes):
            disk.wait_for(pages)
        return pages is not None

    def _reuse_prefix(self, slot: Slot) -> None:
        sequence, num_before, states = slot.sequence, slot.num_cached, self._runner.states
        self._share_blocks(slot)
        if states and slot.num_cached > num_before and not self._grow(slot, len(sequence.tokens)):
            self._release(slot)  # one that has to wait must not copy a state at every step
        self._runner.begin(slot.key, slot.text)
        if states:
            states.begin(slot.key, slot.text)
            if slot.num_cached > num_before:
                with model_time([slot]):
                    states.restore(slot.key, slot.num_cached)
        if not num_before:
            self._restore_prefix(slot)
        if not sequence.meter.num_passes:
            num_skipped = min(slot.num_cached, sequence.num_prompt) - min(num_before, sequence.num_prompt)
            sequence.meter.num_reused = num_skipped + (sequence.meter.num_reused if num_before else 0)

    def _share_blocks(self, slot: Slot) -> None:
        path, num_known = self.pool.find(slot.text, len(slot.sequence.tokens) - 1)  # the last token gives the logits
        states = self._runner.states
        while states and num_known > slot.num_cached and (saved := states.longest(slot.text, num_known)) < num_known:
            path, num_known = self.pool.find(slot.text, saved)
        if num_known > slot.num_cached:
            num_whole, last = num_known // BLOCK_SIZE, path[-1]
            sources = last.pages + (last.passing.pages if last.passing else [])
            self.pool.share(slot.held, path[:num_whole])
            slot.num_cached = max(slot.num_cached, num_whole * BLOCK_SIZE)
            if num_known % BLOCK_SIZE and self._grow(slot, num_known):
                with model_time([slot]):
                    self._runner.copy_pages(sources, [table[num_whole] for table in self.pool.pages(slot.held)])
                slot.num_cached = num_known

    def _restore_prefix(self, slot: Slot) -> None:
        """Only once the whole sequence fits, so that one that has to wait does not read the disk at every step."""
        disk, num_tokens = self._runner.disk_prefixes, len(slot.sequence.tokens)
        if disk and self._grow(slot, num_tokens):
            with model_time([slot]):
                prefix = disk.find(slot.text, slot.num_cached)
                if prefix and self._grow(slot, num_tokens, prefix.num_tokens):
                    disk.restore(prefix, self.pool.pages(slot.held), slot.num_cached // BLOCK_SIZE)
                    slot.num_cached = prefix.num_tokens
                    if states := self._runner.states:
                        states.restore(slot.key, prefix.num_tokens, prefix.state)


@contextlib.contextmanager
def model_time(slots: Iterable[Slot]) -> Iterator[None]:
    """Count the time of a block as the model's work for these slots."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    for slot in slots:
        slot.sequence.meter.in_model += seconds
