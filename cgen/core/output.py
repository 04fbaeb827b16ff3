"""What one request has written so far, kept in step: its tokens, their events and the grammar's position."""

import functools
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cgen.core.cached_text import CachedText, num_common
from cgen.core.request import Request
from cgen.core.sample import Pick
from cgen.core.transcript import Transcript
from cgen_grammars import Constraint, Event, Parser, Prompt, Submit, Turn, Vocabulary

Ending = Literal["stop", "length"]


@dataclass
class Meter:
    """What a request has cost. Times are `time.perf_counter` readings."""

    start: float
    num_prompt: int  # of the request as it was made
    first_token: float | None = None
    end: float | None = None
    in_model: float = 0.0  # seconds spent on the model's passes and KV cache
    num_passes: int = 0  # that picked a token
    num_reused: int = 0  # prompt tokens that came from the prefix cache
    num_resamples: int = 0


class Setting(NamedTuple):
    """What one attempt at the reply is made under."""

    prompt: Prompt
    turn: Turn
    masked_turn: Turn
    constraint: Constraint | None


class Output:
    """It can go forward and back, or move under another prompt. `Sequence` decides when."""

    def __init__(
        self,
        request: Request,
        setting: Setting,
        vocabulary: Vocabulary,
        max_tokens: int,
        start: float,
        submit: Submit | None,
    ) -> None:
        self.request, self.vocabulary, self.max_tokens, self._submit = request, vocabulary, max_tokens, submit
        self.prompt, self.turn, self.masked_turn, self.constraint = setting
        self.tokens, self.num_prompt = list(self.prompt.token_ids), len(self.prompt.token_ids)
        self.meter = Meter(start, self.num_prompt)
        self.picks: list[Pick] = []  # one for each token after the prompt, and one for the stop token
        self.rewinds: list[int] = []  # the number of tokens that stayed, each time that some were taken back
        # Output indices: after the latest reasoning; the latest text or call; the latest look for a loop.
        self._reasoning_end = self._said_end = self._num_looked = 0
        self._num_taken = 0  # events
        self._reasoning_left = self._reasoning_budget = request.reasoning_budget(self.prompt, self.turn, max_tokens)
        self._queued: deque[Pick] = deque()
        self._ending: Ending | None = None  # told to the parser, whose last check may yet fail
        self.transcript = self._new_transcript()

    def cached_text(self) -> CachedText:
        cuts, num_public, num_opening, num_leading = self.prompt.pieces
        cuts = (*cuts, self.num_prompt, len(self.tokens))
        return CachedText(
            np.array(self.tokens, np.int32), cuts, num_public, num_opening, self.request.owner, num_leading
        )

    def _append(self, pick: Pick) -> list[Event]:
        if self.constraint:
            self.constraint.advance([pick.token])
        if self.transcript.parser.is_reasoning:
            self._reasoning_left -= 1
            self._reasoning_end = self._said_end = len(self.picks) + 1
        self.tokens.append(pick.token)
        self.picks.append(pick)
        return self.transcript.feed(pick.token)

    def _force(self, tokens: list[int]) -> None:
        self._queued.extend(Pick(token, "forced") for token in tokens)

    def _tokenize(self, text: bytes) -> list[int]:
        return self.vocabulary.mask_tokenizer(self.prompt.dialect.texts).tokenize_bytes(text)

    @property
    def _answer_opener(self) -> str:
        return marked.open if (marked := self.prompt.dialect.answer) and not marked.optional else ""

    def _overdue_closer(self) -> list[int]:
        """The tokens that end the reasoning, once its budget is spent and a character is whole."""
        dialect = self.prompt.dialect
        if self._reasoning_left > 0 or not dialect.reasoning or not self.transcript.parser.is_reasoning:
            return []
        closer = self._tokenize(dialect.reasoning.close.encode())
        return closer if not self.constraint or self.constraint.num_allowed(closer) == len(closer) else []

    def _new_transcript(self) -> Transcript:
        parser = functools.partial(Parser, self.prompt.dialect, self.turn, self.vocabulary)
        return Transcript(parser, self.request.stop, self._submit)

    def _move(self, prompt: Prompt, output: list[int]) -> None:
        tokens = prompt.token_ids + output
        self.rewinds.append(max(num_common(self.tokens, tokens), 1))
        self.prompt, self.tokens, self.num_prompt = prompt, tokens, len(prompt.token_ids)

    def _go_back(self, num_kept: int, is_resample: bool = True) -> bool:
        assert self.constraint
        transcript = self.transcript.replay(pick.token for pick in self.picks[:num_kept])
        num_events = len(transcript.events)
        # Fragments of a call are for display and may start again; text that was handed out cannot be taken back.
        is_said = any(
            event.kind not in ("call_start", "arguments")
            for event in self.transcript.events[num_events : self._num_taken]
        )
        if is_said:
            return False
        self.transcript, self._num_taken = transcript, min(self._num_taken, num_events)
        self.constraint.rollback(len(self.tokens) - self.num_prompt - num_kept)
        del self.tokens[self.num_prompt + num_kept :], self.picks[num_kept:]
        self.rewinds.append(len(self.tokens))
        self.meter.num_resamples += is_resample
        self._queued.clear()
        if not num_kept:
            self._reasoning_left, self._reasoning_end = self._reasoning_budget, 0
        self._ending, self._said_end = None, min(self._said_end, num_kept)
        self._num_looked = num_kept
        return True
