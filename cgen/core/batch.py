"""The input of one pass, as plain data."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Feed(NamedTuple):
    """One sequence's part of a pass."""

    key: int
    tokens: list[int]
    start: int  # the position of the first
    pages: Sequence[Sequence[int]]  # for each table, that of each block
    choices: list[int]  # the positions whose tokens are picked


class Size(NamedTuple):
    """All that the shapes of a pass depend on."""

    num_rows: int
    num_sequences: int
    max_query_length: int  # the most rows of one sequence
    table_length: int

    def first_fit(self, sizes: Iterable["Size"]) -> "Size | None":
        return next((size for size in sizes if all(map(operator.ge, size, self))), None)


@dataclass(frozen=True)
class Batch:
    """int32 arrays. A row is one token of one sequence."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    query_starts: np.ndarray  # [sequences + 1]
    block_tables: np.ndarray  # [tables, sequences, blocks]
    logit_rows: np.ndarray  # [choices]: the rows whose next token is picked
    keys: tuple[int, ...] = ()  # of the sequences, for a runner that keeps state outside the blocks

    @classmethod
    def of(cls, feeds: list[Feed]) -> Self:
        tokens: list[int] = []
        positions: list[int] = []
        starts, logit_rows = [0], []
        tables = np.zeros((len(feeds[0].pages), len(feeds), max(len(feed.pages[0]) for feed in feeds)), np.int32)
        for index, feed in enumerate(feeds):
            logit_rows += [len(tokens) + position - 1 - feed.start for position in feed.choices]
            tokens += feed.tokens
            positions += range(feed.start, feed.start + len(feed.tokens))
            starts.append(len(tokens))
            tables[:, index, : len(feed.pages[0])] = feed.pages
        return cls(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.array(starts, np.int32),
            tables,
            np.array(logit_rows, np.int32),
            tuple(feed.key for feed in feeds),
        )

    @classmethod
    def blank(cls, size: Size, num_tables: int) -> Self:
        """Zeros, which also pad a batch: a sequence that ends at row 0 has no rows, so it touches no cache."""
        rows, starts = np.zeros(size.num_rows, np.int32), np.zeros(size.num_sequences + 1, np.int32)
        tables = np.zeros((num_tables, size.num_sequences, size.table_length), np.int32)
        return cls(rows, rows, starts, tables, rows)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.tokens, self.logit_rows, self.positions, self.query_starts, self.block_tables]

    @property
    def size(self) -> Size:
        _, num_sequences, table_length = self.block_tables.shape
        starts = self.query_starts.tolist()
        return Size(len(self.tokens), num_sequences, max(map(operator.sub, starts[1:], starts)), table_length)
