"""Walk the grammar ahead of the model, guessing each choice for as long as the extra rows are likely to pay."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import cachetools
import numpy as np

from cgen.core.cached_text import Owner
from cgen.core.sequence import Sequence
from cgen.draft.call_layout import CallLayout
from cgen.draft.candidates import REACH, Candidates
from cgen.draft.scorer import Guesses, Scorer
from cgen_grammars import RequestError, Vocabulary

MAX_DRAFT = 48  # tokens
MEMORY = 1 << 14  # bytes of earlier replies
MAX_SALTS = 256  # whose replies are remembered
CHOICE_WORTH = 0.4  # the passes that one more choice saves, since a pass over a call makes two or three


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    masks: dict[int, np.ndarray | None] = field(default_factory=dict)  # by each position where the model picks


@dataclass
class _Experience:
    """What replies have taught. It would give them away, so only requests with the same `cache_salt` share it."""

    scorer: Scorer
    replies: bytes = b""


@dataclass
class _Progress:
    experience: _Experience
    candidates: Candidates
    num_rewinds: int
    output: bytes = b""
    num_tokens: int = 0  # in `output`
    # Each choice of the last draft: the tokens drafted before it, and its guesses.
    guessed: list[tuple[list[int], Guesses]] = field(default_factory=list)


class Drafter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        row_cost: float,
        speculate: bool,
        remember: bool,
        new_scorer: Callable[[], Scorer] = Scorer,
    ) -> None:
        """`row_cost` is the time of one row among many, as a share of a pass with one row."""
        self._vocabulary, self._row_cost, self._speculate, self._remember = vocabulary, row_cost, speculate, remember
        self._new_scorer = new_scorer
        self._experience = cachetools.LRUCache[Owner, _Experience](MAX_SALTS)
        self._progress: dict[Sequence, _Progress] = {}
        self._layout = functools.lru_cache(maxsize=8)(CallLayout)
        self._first_token = functools.lru_cache(maxsize=4096)(functools.partial(_first_token, vocabulary))

    def propose(self, sequence: Sequence, num_rows: int, num_running: int) -> Draft:
        """For a pass that has `num_rows` so far. `finish` must follow, and can wait until the pass is under way."""
        draft = Draft(masks={len(sequence.tokens): None})
        if not self._speculate or sequence.peek:
            return draft
        progress = self._catch_up(sequence)
        room = min(MAX_DRAFT, sequence.max_tokens - len(sequence.picks) - 1)
        constraint, output, chance = sequence.constraint, progress.output, 1.0
        while True:
            guesses = self._guess(sequence, progress.candidates, output)
            progress.guessed.append((draft.tokens.copy(), guesses))
            chances = progress.experience.scorer.chances(guesses)
            token = max(chances, key=chances.__getitem__, default=None)
            if token is None or len(draft.tokens) >= room:
                return draft
            chance *= chances[token]
            # A pass is shared, so sparing one sequence a pass is worth less in a batch.
            worth = chance * CHOICE_WORTH / num_running
            if worth < self._cost(num_rows + 1) - self._cost(num_rows):
                return draft
            tokens = [token]
            if constraint:
                self._fill_mask(sequence, draft)
                constraint.advance(tokens)
                while len(tokens) <= room and (forced := constraint.forced_tokens()):
                    constraint.advance(forced)
                    tokens += forced
                is_dear = worth < (1 - chance) * (self._cost(num_rows + len(tokens)) - self._cost(num_rows))
                if is_dear or constraint.is_complete or len(draft.tokens) + len(tokens) > room:
                    constraint.rollback(len(tokens))
                    return draft
            draft.tokens += tokens
            draft.masks[len(sequence.tokens) + len(draft.tokens)] = None
            num_rows += len(tokens)
            output += self._vocabulary.spell(tokens)

    def finish(self, sequence: Sequence, draft: Draft) -> None:
        """Fill the last choice's mask, and bring the constraint back to the committed tokens."""
        if sequence.constraint and not sequence.peek:
            self._fill_mask(sequence, draft)
            sequence.constraint.rollback(len(draft.tokens))

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._progress:
            progress = self._catch_up(sequence)
            progress.experience.replies = (progress.experience.replies + progress.output)[-MEMORY:]
            del self._progress[sequence]

    def _catch_up(self, sequence: Sequence) -> _Progress:
        """Read the tokens committed since the last draft, and learn from how its guesses fared."""
        progress = self._progress.get(sequence)
        if progress is None or progress.num_rewinds != len(sequence.rewinds):
            owner = sequence.request.owner
            experience = self._experience.get(owner) or _Experience(self._new_scorer())
            if self._remember and owner.salt is not None:
                self._experience[owner] = experience
            candidates = Candidates(sequence, self._layout(sequence.prompt.dialect), experience.replies)
            progress = self._progress[sequence] = _Progress(experience, candidates, len(sequence.rewinds))
        new = sequence.tokens[sequence.num_prompt + progress.num_tokens :]
        for before, guesses in progress.guessed:
            if len(new) > len(before) and new[: len(before)] == before:
                progress.experience.scorer.learn(guesses, new[len(before)])
        progress.guessed = []
        progress.output += self._vocabulary.spell(new)
        progress.num_tokens += len(new)
        return progress

    def _guess(self, sequence: Sequence, candidates: Candidates, output: bytes) -> Guesses:
        guesses: Guesses = {}
        for candidate in candidates.after(output):
            if (token := self._first_token(candidate.text[:REACH])) is not None:
                guesses.setdefault(token, []).extend(candidate.traits)
        constraint = sequence.constraint
        return {token: traits for token, traits in guesses.items() if not constraint or constraint.num_allowed([token])}

    def _fill_mask(self, sequence: Sequence, draft: Draft) -> None:
        assert sequence.constraint
        if draft.masks[position := len(sequence.tokens) + len(draft.tokens)] is None:
            mask = draft.masks[position] = np.empty(self._vocabulary.num_mask_words, np.int32)
            sequence.constraint.fill_mask(mask)

    def _cost(self, num_rows: int) -> float:
        """The time of a pass. Arithmetic hides behind the reading of the weights until it takes about as long."""
        return float((1 + (num_rows * self._row_cost) ** 4) ** 0.25)


def _first_token(vocabulary: Vocabulary, text: bytes) -> int | None:
    try:
        return next(iter(vocabulary.encode(text)), None)
    except RequestError:  # the vocabulary has no token for one of its bytes
        return None
