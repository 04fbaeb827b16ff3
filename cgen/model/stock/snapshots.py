"""The prefix cache of the stock path. A recurrent state cannot be cut back, so it is copied at a few places."""

import copy
from collections import OrderedDict
from typing import Any, NamedTuple


class Footprint(NamedTuple):
    """The bytes of one sequence's cache."""

    fixed: int
    per_token: int

    def of(self, num_tokens: int) -> int:
        return self.fixed + num_tokens * self.per_token


class Snapshots:
    """Copies of caches, by the tokens that they hold. The least recently used go first."""

    def __init__(self, footprint: Footprint, max_bytes: int) -> None:
        self._footprint, self._max_bytes = footprint, max_bytes
        self._caches: OrderedDict[tuple[int, ...], Any] = OrderedDict()

    def longest(self, tokens: list[int]) -> tuple[int, ...]:
        """The longest known prefix that leaves a token to feed."""
        known = (key for key in self._caches if len(key) < len(tokens) and key == tuple(tokens[: len(key)]))
        return max(known, key=len, default=())

    def restore(self, prefix: tuple[int, ...]) -> Any:
        self._caches.move_to_end(prefix)
        return copy.deepcopy(self._caches[prefix])

    def offer(self, cache: Any, prompt: list[int], num_read: int, step: int) -> None:
        """Keep a cache if `step` more tokens would end the prompt, or part it from an earlier one.

        The first serves the conversation's next turn, and the second other questions about the same tools.
        """
        prefix, following = tuple(prompt[:num_read]), tuple(prompt[: num_read + step])
        if prefix in self._caches or self._footprint.of(num_read) > self._max_bytes:
            return
        is_fork = any(key[:num_read] == prefix and key[: len(following)] != following for key in self._caches)
        if is_fork or len(following) == len(prompt):
            while sum(self._footprint.of(len(key)) for key in (prefix, *self._caches)) > self._max_bytes:
                self._caches.popitem(last=False)
            self._caches[prefix] = copy.deepcopy(cache)
