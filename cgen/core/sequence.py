"""One request on its way through the loop."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from cgen.core.blocks import Block
from cgen.core.request import Request
from cgen.core.transcript import Transcript
from cgen.errors import InvalidCallError
from cgen_grammars import Constraint, Event, Parser, Prompt, Vocabulary

MAX_RESAMPLES = 4
Origin = Literal["forced", "drafted", "sampled"]


class Pick(NamedTuple):
    """One token of the output. Log probabilities are those under the mask, so a forced token has 0."""

    token: int
    origin: Origin
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()


class Choice(NamedTuple):
    """A place where the model picks the next token."""

    position: int  # the number of tokens before it
    mask: np.ndarray | None


@dataclass
class Clock:
    """`time.perf_counter` readings, and the time spent on the model's passes and KV cache."""

    start: float
    first_token: float | None = None
    end: float | None = None
    in_model: float = 0.0


@dataclass
class State:
    """A cache that belongs to one sequence, on the runner that has no blocks. It can only grow or start again."""

    cache: Any = None
    num_tokens: int = 0

    def clear(self) -> None:
        self.cache, self.num_tokens = None, 0


class Sequence:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        vocabulary: Vocabulary,
        stop_ids: frozenset[int],
        max_tokens: int,
        start: float,
    ) -> None:
        self.request, self.prompt, self.turn = request, prompt, request.turn(prompt)
        self.vocabulary, self.stop_ids, self.max_tokens = vocabulary, stop_ids, max_tokens
        self.tokens = list(prompt.token_ids)
        self.num_prompt = len(self.tokens)
        self.picks: list[Pick] = []  # one for each token after the prompt, and one for the stop token
        self.draft: list[int] = []
        self.choices: list[Choice] = []
        self.blocks: list[Block] = []
        self.state = State()
        self.num_cached = 0
        self.num_reused = 0  # prompt tokens that came from the prefix cache
        self.num_passes = 0  # passes that picked a token
        self.num_resamples = 0
        self.attempt = 0  # at the call being written
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: BaseException | None = None
        self.clock = Clock(start)
        # A greedy request draws only to resample, and should then still repeat.
        self.seed = request.seed if request.seed is not None else secrets.randbits(64) if request.temperature else 0
        self.constraint = Constraint(vocabulary, prompt.dialect, self.turn) if request.constrain else None
        self.transcript = self._new_transcript()
        self._num_taken = 0
        self._call_start = 0  # the output index of the token that began the latest call
        self._force()

    @property
    def pending(self) -> list[int]:
        """The tokens that the next pass can feed."""
        return self.tokens[self.num_cached :] + self.draft

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def take_events(self) -> list[Event]:
        events = self.transcript.events[self._num_taken :]
        self._num_taken += len(events)
        return events

    def commit(self, pick: Pick) -> None:
        """Accept the model's pick and all that the grammar forces after it."""
        self.clock.first_token = self.clock.first_token or time.perf_counter()
        if pick.token in self.stop_ids:
            self.picks.append(pick)
            self._finish("stop")
        else:
            self._extend([pick])
        self._force()

    def _force(self) -> None:
        while not self.is_finished:
            if self.constraint and self.constraint.is_complete:
                self._finish("stop")
            elif len(self.picks) >= self.max_tokens:
                self._finish("length")
            elif self.constraint and (forced := self.constraint.forced_tokens()):
                self._extend([Pick(token, "forced") for token in forced[: self.max_tokens - len(self.picks)]])
            else:
                return

    def _extend(self, picks: list[Pick]) -> None:
        for pick in picks:
            if self.constraint:
                self.constraint.advance([pick.token])
            num_events = len(self.transcript.events)
            self.transcript.feed(pick.token)
            for event in self.transcript.events[num_events:]:
                if event.kind == "call_start":
                    self._call_start = len(self.picks)
                elif event.kind == "call_end":
                    self.attempt = 0
            self.tokens.append(pick.token)
            self.picks.append(pick)
            if self.constraint and self.transcript.error:
                return self._resample(self.transcript.error)
            if self.transcript.is_stopped:
                return self._finish("stop")

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self.transcript.finish(truncated=reason == "length")
        if self.constraint and self.transcript.error:
            self._resample(self.transcript.error)
        else:
            self.finish_reason = "stop" if self.transcript.is_stopped else reason

    def _resample(self, error: Event) -> None:
        """Go back to where the invalid call, or the invalid answer, began."""
        assert self.constraint
        num_kept = 0 if error.call_index is None else self._call_start
        transcript = self._new_transcript()
        for pick in self.picks[:num_kept]:
            transcript.feed(pick.token)
        num_events = len(transcript.events)
        # Fragments of a call are for display and may start again; text that was handed out cannot be taken back.
        is_said = any(
            event.kind not in ("call_start", "arguments")
            for event in self.transcript.events[num_events : self._num_taken]
        )
        if self.attempt == MAX_RESAMPLES or is_said:
            raise InvalidCallError(f"{error.text} (attempts: {self.attempt + 1})")
        transcript.events[:] = self.transcript.events[:num_events]  # earlier calls keep their ids
        self.transcript, self._num_taken = transcript, min(self._num_taken, num_events)
        self.constraint.rollback(len(self.tokens) - self.num_prompt - num_kept)
        del self.tokens[self.num_prompt + num_kept :], self.picks[num_kept:]
        self.num_cached = min(self.num_cached, len(self.tokens) - 1)
        self.attempt += 1
        self.num_resamples += 1

    def _new_transcript(self) -> Transcript:
        return Transcript(Parser(self.prompt.dialect, self.turn, self.vocabulary), self.request.stop)


@contextlib.contextmanager
def model_time(sequences: list[Sequence]) -> Iterator[None]:
    """Count the time of a block as the model's work for these sequences."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    for sequence in sequences:
        sequence.clock.in_model += seconds
