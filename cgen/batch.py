from dataclasses import dataclass
from typing import Self

import numpy as np

from cgen.sequence import Choice, Sequence


@dataclass(frozen=True)
class Batch:
    """The input of one pass, as int32 arrays. A row is one token of one sequence."""

    tokens: np.ndarray  # [rows]
    positions: np.ndarray  # [rows]
    query_starts: np.ndarray  # [sequences + 1]
    block_tables: np.ndarray  # [sequences, blocks]
    logit_rows: np.ndarray  # [choices]: the rows whose next token is picked
    masks: np.ndarray | None  # [choices, ceil(vocabulary / 32)]

    @classmethod
    def of(cls, plan: list[tuple[Sequence, int]]) -> Self:
        """`plan` holds each sequence with the number of its pending tokens to feed."""
        tokens: list[int] = []
        positions: list[int] = []
        starts, logit_rows, masks = [0], [], []
        tables = np.zeros((len(plan), max(len(sequence.blocks) for sequence, _ in plan)), np.int32)
        for table, (sequence, count) in zip(tables, plan, strict=True):
            for choice in choices_within(sequence, count):
                logit_rows.append(len(tokens) + choice.position - 1 - sequence.num_cached)
                masks.append(choice.mask)
            tokens += sequence.pending[:count]
            positions += range(sequence.num_cached, sequence.num_cached + count)
            starts.append(len(tokens))
            table[: len(sequence.blocks)] = [block.index for block in sequence.blocks]
        some_mask = next((mask for mask in masks if mask is not None), None)
        return cls(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.array(starts, np.int32),
            tables,
            np.array(logit_rows, np.int32),
            None
            if some_mask is None
            else np.array([np.full_like(some_mask, -1) if mask is None else mask for mask in masks]),
        )


def choices_within(sequence: Sequence, count: int) -> list[Choice]:
    """The choices that feeding `count` pending tokens gives logits for."""
    return [choice for choice in sequence.choices if choice.position <= sequence.num_cached + count]
