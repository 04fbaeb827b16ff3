"""Which recurrent states belong to which sequences, and which are kept as snapshots for the prefix cache.

A state cannot be cut back as blocks can. So a prefix is reused only up to a place where a snapshot was taken, and a
sequence can take back only the rows of its latest pass that were not sure.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cgen.core.batch import Batch
from cgen.core.cached_text import CachedText
from cgen_kernels.types import BLOCK_SIZE, MAX_UNSURE, Recurrence, Seats


class _Snapshot(NamedTuple):
    text: CachedText
    num_tokens: int


@dataclass
class _Seat:
    text: CachedText
    state: int
    log: int
    num_settled: int = 0  # the tokens that the state has taken in
    is_sound: bool = True  # not during a pass, nor after one that failed
    saving: dict[int, int] = field(default_factory=dict)  # the states that the pass fills, by their numbers of tokens


def state_bytes(layers: Sequence[Recurrence]) -> tuple[int, int]:
    """Of one state, and of one log."""
    return 4 * len(layers) * layers[0].state_size, 4 * len(layers) * MAX_UNSURE * layers[0].log_width


class StatePool:
    """For a model's recurrent `layers`, which all have one shape. Sequences are known by their keys."""

    def __init__(self, layers: Sequence[Recurrence], num_seats: int, num_snapshots: int) -> None:
        first = layers[0]
        self._states = first.taps.new_empty(num_seats + num_snapshots, len(layers), first.state_size)
        self._logs = first.taps.new_empty(num_seats, len(layers), MAX_UNSURE, first.log_width)
        # torch would copy on its own threads, which then spin against the kernels'.
        self._data: Any = self._states.numpy() if self._states.is_cpu else self._states
        self.num_seats, self.num_bytes = num_seats, self._states.nbytes + self._logs.nbytes
        # Heaps: reusing low places leaves high ones without memory.
        self._free_states, self._free_logs = list(range(len(self._states))), list(range(num_seats))
        self._seats: dict[int, _Seat] = {}
        self._snapshots: OrderedDict[int, _Snapshot] = OrderedDict()  # by state; the least recently used first

    def longest(self, text: CachedText, limit: int) -> int:
        """The most tokens, up to `limit`, after which `text` may go on from a snapshot."""
        lengths = (each.num_tokens for each in self._snapshots.values() if _serves(each, text))
        return max((length for length in lengths if length <= limit), default=0)

    def begin(self, key: int, text: CachedText) -> None:
        if key not in self._seats:
            self._seats[key] = _Seat(text, heapq.heappop(self._free_states), heapq.heappop(self._free_logs))
            for mark in text.marks:  # a long conversation must not push out the snapshot of its tools
                self._find(text, mark)

    def restore(self, key: int, num_tokens: int, state: Any = None) -> None:
        """Move a sequence on to `num_tokens`, with this `state` or else with the snapshot that `longest` found."""
        seat = self._seats[key]
        self._data[seat.state] = self._data[self._find(seat.text, num_tokens)] if state is None else state
        seat.num_settled = num_tokens

    def can_resume(self, key: int, num_tokens: int) -> bool:
        return key not in self._seats or num_tokens >= self._seats[key].num_settled

    def arrays(self, batch: Batch) -> list[np.ndarray]:
        """For `seats`. Call this once for each pass, and `confirm` after it.

        A batch without keys has its sequences in the first seats, and all that they were fed before counts as right.
        """
        starts, choices = batch.query_starts.tolist(), batch.logit_rows.tolist()
        places, saves = np.empty((len(starts) - 1, 4), np.int32), np.full(len(batch.tokens), -1, np.int32)
        for index, (first, end) in enumerate(itertools.pairwise(starts)):
            start = int(batch.positions[first])
            if not batch.keys:
                places[index] = index, index, min(start, 1), end - first - 1
                continue
            # The row of the first choice is unsure too: a sequence that ends there feeds it again if it goes on.
            seat, unsure = self._seats[batch.keys[index]], next((row for row in choices if row >= first), end)
            num_replayed, num_sure = start - seat.num_settled, min(unsure, end - 1) - first
            assert 0 <= num_replayed <= MAX_UNSURE and end - first - num_sure <= MAX_UNSURE
            places[index] = seat.state, seat.log, num_replayed, num_sure
            seat.num_settled, seat.is_sound = start + num_sure, False
            for mark in seat.text.marks:
                if start <= mark <= seat.num_settled and self._find(seat.text, mark) is None and self._make_room():
                    saves[first + mark - start] = seat.saving[mark] = heapq.heappop(self._free_states)
        return [places, saves]

    def seats(self, places: Tensor, saves: Tensor) -> Seats:
        return Seats(places, saves, self._states, self._logs)

    def confirm(self, key: int, text: CachedText) -> dict[int, Any]:
        """Record that a pass over `text` has ended. Gives its new snapshots, by their numbers of tokens."""
        if not (seat := self._seats.get(key)):
            return {}
        saved, seat.saving, seat.is_sound = seat.saving, {}, True
        return {length: self._data[state] for length, state in saved.items() if self._keep(state, text, length)}

    def end(self, key: int, text: CachedText, num_right: int) -> None:
        """A state that has taken in only `text` becomes a snapshot, for the conversation's next turn."""
        if not (seat := self._seats.pop(key, None)):
            return
        for state in seat.saving.values():
            heapq.heappush(self._free_states, state)
        heapq.heappush(self._free_logs, seat.log)
        if seat.is_sound and BLOCK_SIZE <= seat.num_settled <= num_right and self._make_room(num_wanted=0):
            self._keep(seat.state, text, seat.num_settled)
        else:
            heapq.heappush(self._free_states, seat.state)

    def _find(self, text: CachedText, num_tokens: int) -> int | None:
        for state, snapshot in self._snapshots.items():
            if snapshot.num_tokens == num_tokens and _serves(snapshot, text):
                self._snapshots.move_to_end(state)
                return state
        return None

    def _keep(self, state: int, text: CachedText, num_tokens: int) -> bool:
        if is_new := self._find(text, num_tokens) is None:
            self._snapshots[state] = _Snapshot(text, num_tokens)
        else:
            heapq.heappush(self._free_states, state)
        return is_new

    def _make_room(self, num_wanted: int = 1) -> bool:
        """Drop old snapshots until `num_wanted` states are free, beside one for each empty seat."""
        while len(self._free_states) < len(self._free_logs) + num_wanted:
            if not self._snapshots:
                return False
            heapq.heappush(self._free_states, self._snapshots.popitem(last=False)[0])
        return True


def _serves(snapshot: _Snapshot, text: CachedText) -> bool:
    return snapshot.num_tokens <= snapshot.text.num_reusable(text)
