"""The prefix cache of the stock path. A recurrent state cannot be cut back, so it is copied at a few places."""

import copy
from collections import OrderedDict
from typing import Any, NamedTuple

from cgen.core.cached_text import CachedText


class Footprint(NamedTuple):
    """The bytes of one sequence's cache."""

    fixed: int
    per_token: int

    def of(self, num_tokens: int) -> int:
        return self.fixed + num_tokens * self.per_token


class Snapshot(NamedTuple):
    text: CachedText
    num_tokens: int


class Snapshots:
    """Copies of caches. The least recently used go first."""

    def __init__(self, footprint: Footprint, max_bytes: int) -> None:
        self._footprint, self._max_bytes = footprint, max_bytes
        self._caches: OrderedDict[Snapshot, Any] = OrderedDict()

    def longest(self, text: CachedText) -> Snapshot | None:
        """Of those that `text` may reuse, and that leave it a token to feed."""
        usable = (
            each for each in self._caches if each.num_tokens <= min(each.text.num_reusable(text), len(text.tokens) - 1)
        )
        return max(usable, key=lambda each: each.num_tokens, default=None)

    def restore(self, snapshot: Snapshot) -> Any:
        self._caches.move_to_end(snapshot)
        return copy.deepcopy(self._caches[snapshot])

    def offer(self, cache: Any, text: CachedText, num_read: int, step: int) -> None:
        """Keep a cache if `step` more tokens would reach the first question, or end the text.

        The first serves other questions about the same tools, and the second the conversation's next turn.
        """
        is_wanted = any(num_read <= end < num_read + step for end in (text.num_opening, len(text.tokens) - 1))
        is_known = is_wanted and (known := self.longest(text)) and known.num_tokens >= num_read
        if is_wanted and not is_known and self._footprint.of(num_read) <= self._max_bytes:
            self._caches[Snapshot(text, num_read)] = copy.deepcopy(cache)
            while sum(self._footprint.of(each.num_tokens) for each in self._caches) > self._max_bytes:
                self._caches.popitem(last=False)
