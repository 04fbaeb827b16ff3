"""Walk the grammar ahead of the model, guessing each choice for as long as the extra rows are likely to pay."""

import functools
from dataclasses import dataclass, field

import numpy as np

from cgen.core.sequence import Choice, Sequence
from cgen.draft.call_layout import Outline
from cgen.draft.candidates import REACH, Clues
from cgen.draft.scorer import Guesses, Odds
from cgen_grammars import RequestError, Vocabulary

MAX_DRAFT = 48  # tokens
MEMORY = 1 << 14  # bytes of earlier replies
CHOICE_WORTH = 0.4  # the passes that one more choice saves, since a pass over a call makes two or three


@dataclass
class _Progress:
    clues: Clues
    output: bytes = b""
    num_tokens: int = 0  # in `output`
    num_resamples: int = 0
    # Each choice of the last draft: the tokens drafted before it, and its guesses.
    guessed: list[tuple[list[int], Guesses]] = field(default_factory=list)


class Drafter:
    def __init__(self, vocabulary: Vocabulary, row_cost: float, speculate: bool, remember: bool) -> None:
        """`row_cost` is the time of one row among many, as a share of a pass with one row."""
        self.odds = Odds()
        self._vocabulary, self._row_cost, self._speculate, self._remember = vocabulary, row_cost, speculate, remember
        self._memory = b""
        self._progress: dict[Sequence, _Progress] = {}
        self._outline = functools.lru_cache(maxsize=8)(Outline)
        self._first_token = functools.lru_cache(maxsize=4096)(functools.partial(_first_token, vocabulary))

    def propose(self, running: list[Sequence], sequence: Sequence) -> None:
        """Set the sequence's draft and choices. `finish` must follow, and can wait until the pass is under way."""
        sequence.draft, sequence.choices = [], [Choice(len(sequence.tokens), None)]
        if not self._speculate:
            return
        progress = self._catch_up(sequence)
        num_rows = sum(len(each.tokens) - each.num_cached + len(each.draft) for each in running)
        room = min(MAX_DRAFT, sequence.max_tokens - len(sequence.picks) - 1)
        constraint, output, chance = sequence.constraint, progress.output, 1.0
        while True:
            guesses = self._guess(sequence, progress.clues, output)
            progress.guessed.append((sequence.draft.copy(), guesses))
            chances = self.odds.chances(guesses)
            token = max(chances, key=chances.__getitem__, default=None)
            if token is None or len(sequence.draft) >= room:
                return
            chance *= chances[token]
            # A pass is shared, so sparing one sequence a pass is worth less in a batch.
            worth = chance * CHOICE_WORTH / len(running)
            if worth < self._cost(num_rows + 1) - self._cost(num_rows):
                return
            tokens = [token]
            if constraint:
                self._fill_mask(sequence)
                constraint.advance(tokens)
                while len(tokens) <= room and (forced := constraint.forced_tokens()):
                    constraint.advance(forced)
                    tokens += forced
                is_dear = worth < (1 - chance) * (self._cost(num_rows + len(tokens)) - self._cost(num_rows))
                if is_dear or constraint.is_complete or len(sequence.draft) + len(tokens) > room:
                    constraint.rollback(len(tokens))
                    return
            sequence.draft += tokens
            sequence.choices.append(Choice(len(sequence.tokens) + len(sequence.draft), None))
            num_rows += len(tokens)
            output += self._spell(tokens)

    def finish(self, sequence: Sequence) -> None:
        """Fill the last choice's mask, and bring the constraint back to the committed tokens."""
        if sequence.constraint and sequence.choices:
            self._fill_mask(sequence)
            sequence.constraint.rollback(sequence.choices[-1].position - len(sequence.tokens))

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._progress:
            output = self._catch_up(sequence).output
            del self._progress[sequence]
            if self._remember:
                self._memory = (self._memory + output)[-MEMORY:]

    def _catch_up(self, sequence: Sequence) -> _Progress:
        """Read the tokens committed since the last draft, and learn from how its guesses fared."""
        progress = self._progress.get(sequence)
        if progress is None or progress.num_resamples != sequence.num_resamples:
            clues = Clues(sequence, self._outline(sequence.prompt.dialect), self._memory)
            progress = self._progress[sequence] = _Progress(clues, num_resamples=sequence.num_resamples)
        new = sequence.tokens[sequence.num_prompt + progress.num_tokens :]
        for before, guesses in progress.guessed:
            if len(new) > len(before) and new[: len(before)] == before:
                self.odds.learn(guesses, new[len(before)])
        progress.guessed = []
        progress.output += self._spell(new)
        progress.num_tokens += len(new)
        return progress

    def _guess(self, sequence: Sequence, clues: Clues, output: bytes) -> Guesses:
        guesses: Guesses = {}
        for clue in clues.after(output):
            if (token := self._first_token(clue.text[:REACH])) is not None:
                guesses.setdefault(token, []).extend(clue.traits)
        constraint = sequence.constraint
        return {token: traits for token, traits in guesses.items() if not constraint or constraint.num_allowed([token])}

    def _fill_mask(self, sequence: Sequence) -> None:
        assert sequence.constraint
        if sequence.choices[-1].mask is None:
            mask = np.empty(self._vocabulary.num_mask_words, np.int32)
            sequence.constraint.fill_mask(mask)
            sequence.choices[-1] = sequence.choices[-1]._replace(mask=mask)

    def _cost(self, num_rows: int) -> float:
        """The time of a pass. Arithmetic hides behind the reading of the weights until it takes about as long."""
        return float((1 + (num_rows * self._row_cost) ** 4) ** 0.25)

    def _spell(self, tokens: list[int]) -> bytes:
        return b"".join(map(self._vocabulary.token_bytes, tokens))


def _first_token(vocabulary: Vocabulary, text: bytes) -> int | None:
    try:
        return next(iter(vocabulary.encode(text)), None)
    except RequestError:  # the vocabulary has no token for one of its bytes
        return None
