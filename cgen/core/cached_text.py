"""Who may reuse how much of the tokens in a cache."""

import bisect
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgen_kernels.types import BLOCK_SIZE


def num_common(first: list[int] | np.ndarray, second: list[int] | np.ndarray) -> int:
    """The tokens with which both begin."""
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())


class Owner(NamedTuple):
    """A request's `cache_scope` and `cache_salt`."""

    scope: str | None = None
    salt: str | None = None


@dataclass(frozen=True, eq=False)
class CachedText:
    """A sequence's tokens, in pieces: the tool list, each message and each reply.

    Reuse shows in usage and in time. It ends only where a piece does, so nobody can guess a piece token by token.
    """

    tokens: np.ndarray  # int32
    cuts: tuple[int, ...]  # where pieces end, in order
    num_public: int  # the tokens before the first message, which any owner may reuse
    num_opening: int  # the tokens before the first question, which many conversations share
    owner: Owner
    num_leading: int = 0  # to the end of a schema that stands before the question
    is_long: bool = False  # whether it is past the length at which the model rotates all its tokens in another way

    @functools.cached_property
    def marks(self) -> list[int]:
        """Where later texts are likely to go on: after the tools, the opening, a leading schema, the last message."""
        num_said = max((cut for cut in self.cuts if cut < self.cuts[-2] - 1), default=0)  # before the reply's header
        marks = {self.num_public, self.num_opening, self.num_leading, num_said}
        return [mark for mark in sorted(marks) if mark >= BLOCK_SIZE]

    def num_reusable(self, reader: "CachedText") -> int:
        if self.is_long != reader.is_long:
            return 0
        is_own = self.owner == reader.owner
        num_same = num_common(self.tokens if is_own else self.tokens[: self.num_public], reader.tokens)
        if is_own and self.owner.salt is not None:
            return num_same
        num_pieces = bisect.bisect_right(self.cuts, num_same)
        return self.cuts[num_pieces - 1] if num_pieces else 0
