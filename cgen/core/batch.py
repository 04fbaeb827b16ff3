import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cgen.core.sequence import Choice, Sequence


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
    """The input of one pass, as int32 arrays. A row is one token of one sequence."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    query_starts: np.ndarray  # [sequences + 1]
    block_tables: np.ndarray  # [sequences, blocks]
    logit_rows: np.ndarray  # [choices]: the rows whose next token is picked
    sequences: tuple[Sequence, ...] = ()  # for a runner that keeps their state outside the blocks

    @classmethod
    def of(cls, plan: list[tuple[Sequence, int]]) -> Self:
        """`plan` holds each sequence with the number of its pending tokens to feed."""
        tokens: list[int] = []
        positions: list[int] = []
        starts, logit_rows = [0], []
        tables = np.zeros((len(plan), max(len(sequence.blocks) for sequence, _ in plan)), np.int32)
        for table, (sequence, count) in zip(tables, plan, strict=True):
            for choice in choices_within(sequence, count):
                logit_rows.append(len(tokens) + choice.position - 1 - sequence.num_cached)
            tokens += sequence.pending[:count]
            positions += range(sequence.num_cached, sequence.num_cached + count)
            starts.append(len(tokens))
            table[: len(sequence.blocks)] = [block.index for block in sequence.blocks]
        return cls(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.array(starts, np.int32),
            tables,
            np.array(logit_rows, np.int32),
            tuple(sequence for sequence, _ in plan),
        )

    @classmethod
    def blank(cls, size: Size) -> Self:
        """Zeros, which also pad a batch: a sequence that ends at row 0 has no rows, so it touches no cache."""
        rows, starts = np.zeros(size.num_rows, np.int32), np.zeros(size.num_sequences + 1, np.int32)
        return cls(rows, rows, starts, np.zeros((size.num_sequences, size.table_length), np.int32), rows)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.tokens, self.logit_rows, self.positions, self.query_starts, self.block_tables]

    @property
    def size(self) -> Size:
        num_sequences, table_length = self.block_tables.shape
        starts = self.query_starts.tolist()
        return Size(len(self.tokens), num_sequences, max(map(operator.sub, starts[1:], starts)), table_length)


def choices_within(sequence: Sequence, count: int) -> list[Choice]:
    """The choices that feeding `count` pending tokens gives logits for."""
    return [choice for choice in sequence.choices if choice.position <= sequence.num_cached + count]
