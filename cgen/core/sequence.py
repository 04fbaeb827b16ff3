"""What one request has written so far. Only its own methods change that."""

import functools
import secrets
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cgen.core.cached_text import CachedText
from cgen.core.cycles import CycleWatch
from cgen.core.request import Request
from cgen.core.sample import RESAMPLE_TEMPERATURES, Draw, Pick
from cgen.core.transcript import Transcript
from cgen.errors import ClosedError, InvalidCallError
from cgen_grammars import Constraint, Event, Parser, Prompt, Submit, Turn, Vocabulary

Ending = Literal["stop", "length"]
_CYCLE_STRIDE = 16  # tokens between looks for a loop
_CYCLE_RESAMPLES = 2  # a still freer draw would end a loop with nonsense


@dataclass
class Meter:
    """What a request has cost. Times are `time.perf_counter` readings."""

    start: float
    first_token: float | None = None
    end: float | None = None
    in_model: float = 0.0  # seconds spent on the model's passes and KV cache
    num_passes: int = 0  # that picked a token
    num_reused: int = 0  # prompt tokens that came from the prefix cache


class Sequence:
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        vocabulary: Vocabulary,
        stop_ids: frozenset[int],
        max_tokens: int,
        start: float,
        submit: Submit | None = None,
    ) -> None:
        """`submit` runs the check of a finished call elsewhere. Until it is done, the sequence has a `check`."""
        self.request, self.prompt, self.turn = request, prompt, request.turn(prompt)
        self.vocabulary, self.max_tokens, self.meter = vocabulary, max_tokens, Meter(start)
        self.constraint = Constraint(vocabulary, prompt.dialect, self.turn) if request.constrain else None
        self.tokens, self.num_prompt = list(prompt.token_ids), len(prompt.token_ids)
        self.picks: list[Pick] = []  # one for each token after the prompt, and one for the stop token
        self.rewinds: list[int] = []  # the number of tokens that each resample went back to
        self.finish_reason: Ending | None = None
        self.error: BaseException | None = None
        self._stop_ids = stop_ids
        # A greedy request draws only to resample, and should then still repeat.
        self._seed = request.seed if request.seed is not None else secrets.randbits(64) if request.temperature else 0
        self._attempt = 0  # at the call being written
        self._call_start = 0  # the output index of the token that began the latest call
        self._num_taken = 0  # events
        self._reasoning_end = 0  # the output index after its closer
        self._cycles, self._next_look = CycleWatch(prompt, self.turn, vocabulary), _CYCLE_STRIDE
        self._reasoning_left = self._reasoning_budget = request.reasoning_budget(prompt, self.turn, max_tokens)
        self._queued: deque[Pick] = deque()
        self._ending: Ending | None = None  # told to the parser, whose last check may yet fail
        self.transcript = Transcript(
            functools.partial(Parser, prompt.dialect, self.turn, vocabulary), request.stop, submit
        )
        self._proceed()

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def check(self) -> Future[Any] | None:
        """What the sequence waits for before it can `resume`."""
        return self.transcript.parser.pending

    def cached_text(self) -> CachedText:
        cuts, num_public, num_opening = self.prompt.pieces
        cuts = (*cuts, self.num_prompt, len(self.tokens))
        return CachedText(np.array(self.tokens, np.int32), cuts, num_public, num_opening, self.request.owner)

    def draw(self, num_ahead: int = 0) -> Draw:
        """For the pick that comes `num_ahead` tokens after the next."""
        return Draw.of(
            self.request, self._attempt, (self._seed % 2**64, len(self.picks) + num_ahead, len(self.rewinds))
        )

    def take_events(self) -> list[Event]:
        events = self.transcript.events[self._num_taken :]
        self._num_taken += len(events)
        return events

    def commit(self, pick: Pick) -> None:
        """Accept the model's pick and all that the grammar forces after it."""
        self.meter.first_token = self.meter.first_token or time.perf_counter()
        if pick.token in self._stop_ids:
            self.picks.append(pick)
            self._end("stop")
        else:
            self._take(pick)
        self._proceed()

    def resume(self) -> None:
        self._note(self.transcript.resume())
        self._proceed()

    def fail(self, error: BaseException) -> None:
        self.error = error

    def raise_error(self) -> None:
        """Once only: the error's frames hold this sequence, and a cycle would keep its grammar for long."""
        if self.error:
            try:
                raise self.error
            finally:
                self.error = ClosedError("the error was raised already")

    def _proceed(self) -> None:
        """Go on until the model must pick."""
        while not self.is_finished and not self.check:
            if self.constraint and self.transcript.error:
                error = self.transcript.error
                if not self._resample(0 if error.call_index is None else self._call_start):
                    raise InvalidCallError(f"{error.text} (attempts: {self._attempt + 1})")
            elif self._ending == "stop" and self._is_empty():
                self._ask_for_words()
            elif self._ending:
                self.finish_reason = "stop" if self.transcript.is_stopped else self._ending
            elif self.transcript.is_stopped or (self.constraint and self.constraint.is_complete):
                self._end("stop")
            elif len(self.picks) >= self.max_tokens:
                self._end("length")
            elif self._queued:
                self._take(self._queued.popleft())
            elif closer := self._overdue_closer():
                self._queued.extend(Pick(token, "forced") for token in closer)
            elif self.constraint and (forced := self.constraint.forced_tokens()):
                self._queued.extend(Pick(token, "forced") for token in forced)
            elif self.constraint and len(self.picks) >= self._next_look:
                self._break_cycle()
            else:
                return

    def _overdue_closer(self) -> list[int]:
        """The tokens that end the reasoning, once its budget is spent and a character is whole."""
        dialect = self.prompt.dialect
        if self._reasoning_left > 0 or not dialect.reasoning or not self.transcript.parser.is_reasoning:
            return []
        closer = self.vocabulary.mask_tokenizer(dialect.texts).tokenize_str(dialect.reasoning.close)
        return closer if not self.constraint or self.constraint.num_allowed(closer) == len(closer) else []

    def _take(self, pick: Pick) -> None:
        if self.constraint:
            self.constraint.advance([pick.token])
        if self.transcript.parser.is_reasoning:
            self._reasoning_left, self._reasoning_end = self._reasoning_left - 1, len(self.picks) + 1
        self.tokens.append(pick.token)
        self.picks.append(pick)
        self._note(self.transcript.feed(pick.token))

    def _note(self, events: list[Event]) -> None:
        for event in events:
            if event.kind == "call_start" and not self._ending:
                self._call_start = len(self.picks) - 1
            elif event.kind == "call_end":
                self._attempt = 0

    def _end(self, reason: Ending) -> None:
        self._ending = reason
        self.transcript.finish(truncated=reason == "length")

    def _is_empty(self) -> bool:
        if not self.constraint or self.turn.must_speak or self.turn.continues or self.transcript.is_stopped:
            return False
        return not any(event.kind in ("text", "call_end") for event in self.transcript.events)

    def _ask_for_words(self) -> None:
        """A model that ends at once, or writes an empty list of calls, goes back to answer in text."""
        self.turn = Turn(reasoning=self.turn.reasoning, must_speak=True)
        constraint = Constraint(self.vocabulary, self.prompt.dialect, self.turn)
        reasoning = self.tokens[self.num_prompt : self.num_prompt + self._reasoning_end]
        if self._go_back(constraint.advance_while_allowed(reasoning)):
            self.constraint = constraint

    def _break_cycle(self) -> None:
        """Sample again a call or JSON answer that is stuck in a loop. Where that cannot help, cut the reply."""
        self._next_look, parser = len(self.picks) + _CYCLE_STRIDE, self.transcript.parser
        if not parser.is_calling and (self.turn.answer_schema is None or parser.is_reasoning):
            return
        start = self._call_start if parser.is_calling else 0
        first = self.num_prompt + (start if self._attempt else 0)  # a first attempt may go on a loop of whole calls
        if length := self._cycles.loop_length(self.tokens[first:], self._attempt):
            spans_calls = length > len(self.picks) - start
            if spans_calls or self._attempt >= _CYCLE_RESAMPLES or not self._resample(start):
                self._end("length")

    def _resample(self, num_kept: int) -> bool:
        """Go back to where a call or the answer began, to draw more freely, unless no attempt is left."""
        may_go_on = self._attempt + 1 < len(RESAMPLE_TEMPERATURES) and self._go_back(num_kept)
        self._attempt += may_go_on
        return may_go_on

    def _go_back(self, num_kept: int) -> bool:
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
        self._queued.clear()
        if not num_kept:
            self._reasoning_left, self._reasoning_end = self._reasoning_budget, 0
        self._ending, self._next_look = None, num_kept + _CYCLE_STRIDE
        return True
