"""Guesses at a sequence's next tokens."""

import numpy as np

from cgen.sequence import Choice, Sequence


class Drafter:
    def __init__(self, vocabulary, row_cost, speculate: bool, remember: bool) -> None:
        self.num_words = -(-vocabulary.size // 32)

    def propose(self, sequences: list[Sequence], sequence: Sequence) -> None:
        mask = None
        if sequence.constraint:
            mask = np.empty(self.num_words, np.int32)
            sequence.constraint.fill_mask(mask)
        sequence.choices = [Choice(len(sequence.tokens), mask)]

    def forget(self, sequence: Sequence) -> None:
        pass
