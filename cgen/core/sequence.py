"""What a request does next: take the model's pick, force tokens, wait for a check, or go back and try again."""

import functools
import itertools
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from cgen.core.cycles import CycleWatch
from cgen.core.output import Ending, Output, Setting
from cgen.core.request import Request
from cgen.core.sample import RESAMPLE_TEMPERATURES, Draw, Pick
from cgen.errors import ClosedError, InvalidCallError
from cgen.review import quotes
from cgen.review.leeway import Leeway, loosened
from cgen.review.retelling import Retelling
from cgen.review.reviewer import Retry, Reviewer
from cgen_grammars import Constraint, Event, Prompt, Submit, Turn, Vocabulary
from cgen_grammars.prompt import wording

_CYCLE_STRIDE = 16  # tokens between looks for a loop
_CYCLE_RESAMPLES = 2  # a still freer draw would end a loop with nonsense
_REFUSAL_TOKENS = 32  # within which a stock refusal shows


class Sequence(Output):
    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        vocabulary: Vocabulary,
        stop_ids: frozenset[int],
        max_tokens: int,
        start: float,
        submit: Submit | None = None,
        retelling: Retelling | None = None,
        can_peek: bool = True,
    ) -> None:
        """`submit` runs slow work elsewhere, such as the check of a call. Until that is done, there is a `check`."""
        turn = request.turn(prompt)
        self._reviewer = Reviewer(prompt, turn, retelling if request.constrain else None)
        setting = _setting(prompt, turn, vocabulary, self._reviewer.leeway if request.constrain else None)
        super().__init__(request, setting, vocabulary, max_tokens, start, submit)
        self.finish_reason: Ending | None = None
        self.error: BaseException | None = None
        self.peek: Callable[[Sequence, Pick], None] | None = None  # takes the next pick, which is made with no mask
        self._stop_ids, self._can_peek = stop_ids, can_peek and request.constrain
        self._max_context = retelling.max_context if retelling else self.num_prompt + max_tokens
        # A greedy request draws only to resample, and should then still repeat.
        self._seed = request.seed if request.seed is not None else secrets.randbits(64) if request.temperature else 0
        self._attempt = 0  # at the call being written
        self._call_start = 0  # the output index of the token that named the latest call
        self._cycles = CycleWatch(prompt, self.turn, vocabulary)
        self._pending: tuple[Future[Any], Callable[[Sequence, Any], None]] | None = None
        self._proceed()

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def check(self) -> Future[Any] | None:
        """What the sequence waits for before it can `resume`."""
        return self._pending[0] if self._pending else self.transcript.parser.pending

    def draw(self, num_ahead: int = 0) -> Draw:
        """For the pick that comes `num_ahead` tokens after the next."""
        key = self._seed % 2**64, len(self.picks) + num_ahead, len(self.rewinds)
        draw = Draw.of(self.request, self._attempt, key)
        return draw._replace(temperature=0.0, is_peek=True) if self.peek else draw

    def take_events(self) -> list[Event]:
        """The events that stand."""
        events, text = self.transcript.events[self._num_taken :], self._opening_text()
        is_held = self._reviewer.suspect or (text and any(each.startswith(text) for each in wording.STOCK_REFUSALS))
        if is_held and not self.is_finished:
            events = list(itertools.takewhile(lambda event: event.kind not in ("text", "call_end"), events))
        self._num_taken += len(events)
        return events

    def commit(self, pick: Pick) -> None:
        """Accept the model's pick and all that the grammar forces after it."""
        self.meter.first_token = self.meter.first_token or time.perf_counter()
        if peek := self.peek:
            self.peek = None
            peek(self, pick)
        elif pick.token in self._stop_ids:
            self.picks.append(pick)
            self._end("stop")
        else:
            self._take(pick)
        self._proceed()

    def resume(self) -> None:
        if pending := self._pending:
            self._pending = None
            pending[1](self, pending[0].result())
        else:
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
        while not self.is_finished and not self.check and not self.peek:
            if self.constraint and self.transcript.error:
                self._mend(self.transcript.error)
            elif self._reviewer.suspect:
                self._start(self._reviewer.question, Sequence._ask)
            elif self._opening_text().startswith(wording.STOCK_REFUSALS):
                self._retry(self._reviewer.in_words(without_tools=True), 0)
            elif self._ending == "stop" and self._is_empty():
                self._retry(self._reviewer.in_words(without_tools=self._reviewer.may_refuse), self._reasoning_end)
            elif self._ending:
                self.finish_reason = "stop" if self.transcript.is_stopped else self._ending
            elif self.transcript.is_stopped or (self.constraint and self.constraint.is_complete):
                self._end("stop")
            elif len(self.picks) >= self.max_tokens:
                if not self.constraint or not self._break_cycle(is_cut=True):
                    self._end("length")
            elif self._queued:
                self._take(self._queued.popleft())
            elif forced := self._overdue_closer() or (self.constraint and self.constraint.forced_tokens()):
                self._force(forced)
            elif self.constraint and len(self.picks) >= self._num_looked + _CYCLE_STRIDE:
                self._break_cycle()
            else:
                return

    def _take(self, pick: Pick) -> None:
        events = self._append(pick)
        self._note(events)
        if self._can_peek and pick.origin != "forced" and self._may_be_inner_quote(pick, events):
            self.peek = Sequence._follow_quote

    def _end(self, reason: Ending) -> None:
        self._ending = reason
        self._note(self.transcript.finish(truncated=reason == "length"))

    def _note(self, events: list[Event]) -> None:
        """`events` are the transcript's latest."""
        for index, event in enumerate(events, -len(events)):
            if event.kind == "call_start" and not self._ending:
                self._call_start = len(self.picks) - 1
            elif event.kind in ("text", "reasoning") and not self.transcript.error:
                self._said_end = len(self.tokens) - self.num_prompt
            elif call := event.tool_call:
                picks = self.picks[self._said_end :]
                confidence = min((pick.probability for pick in picks), default=1.0) * (not self._reviewer.is_steered)
                self.transcript.events[index] = replace(event, tool_call=replace(call, confidence=confidence))
                if self._can_peek and not self._said_end:
                    pieces = [(self.vocabulary.token_bytes(pick.token), pick.probability) for pick in picks]
                    self._reviewer.look_at(call.function, pieces)
                self._attempt, self._said_end = 0, len(self.tokens) - self.num_prompt

    def _is_empty(self) -> bool:
        if not self.constraint or self.turn.must_speak or self.turn.continues or self.transcript.is_stopped:
            return False
        return not self.transcript.has("text", "call_end")

    def _opening_text(self) -> str:
        """The text so far, while it may be a stock refusal."""
        return self.transcript.text if len(self.picks) < _REFUSAL_TOKENS and self._reviewer.may_refuse else ""

    # Peeks

    def _may_be_inner_quote(self, pick: Pick, events: list[Event]) -> bool:
        token = self.vocabulary.token_bytes(pick.token)
        if not token.endswith((b'"', b"'")) or not events or events[-1].kind != "arguments":
            return False
        has_ended = events[-1].text.endswith('"')
        return has_ended and quotes.may_be_inner(token, self.transcript.latest_call.arguments, self.prompt.question)

    def _follow_quote(self, pick: Pick) -> None:
        """If the model goes on with the string, the quote that closed it is written again with a backslash."""
        assert self.constraint
        if pick.token in self._stop_ids or not quotes.goes_on(self.vocabulary.token_bytes(pick.token)):
            return
        quoting = self.vocabulary.token_bytes(last := self.tokens[-1])
        escaped = self._tokenize(quoting[:-1] + b"\\" + quoting[-1:])
        self.constraint.rollback(1)
        can_escape = self.constraint.num_allowed(escaped) == len(escaped)
        self.constraint.advance([last])
        if can_escape and self._go_back(len(self.picks) - 1, is_resample=False):
            self._force(escaped)

    def _ask(self, question: Prompt | None) -> None:
        """Put the reply aside for the one token that answers the reviewer's question."""
        if not question:
            self._reviewer.suspect = None
            return
        self.peek = functools.partial(Sequence._hear, prompt=self.prompt)
        self._move(question, self._tokenize(self._answer_opener.encode()))

    def _hear(self, answer: Pick, prompt: Prompt) -> None:
        self._move(prompt, [pick.token for pick in self.picks if pick.token not in self._stop_ids])
        if retry := self._reviewer.after_answer(self.vocabulary.token_bytes(answer.token), answer.probability):
            self._retry(retry, 0)

    # Going back

    def _mend(self, error: Event) -> None:
        """A call or a JSON answer has failed its check."""
        is_call, transcript = error.call_index is not None, self.transcript
        step = is_call and self._reviewer.after_fault(transcript.latest_call, error.text, transcript.has("call_end"))
        if isinstance(step, Retry):
            self._retry(step, self._said_end)
        elif step == "cut" and self._go_back(self._said_end):
            self._end("length")
        elif not self._resample(self._said_end if is_call else 0):
            raise InvalidCallError(f"{error.text} (attempts: {self.meter.num_resamples + 1})")

    def _retry(self, retry: Retry, num_kept: int) -> None:
        has_gone_back = self._go_back(num_kept)
        assert has_gone_back, "nothing after the latest text or call has been handed out"

        def build() -> Setting:
            prompt = retry.prompt()
            prompt = prompt if prompt and len(prompt.token_ids) + num_kept < self._max_context else self.prompt
            must_speak = retry.turn.must_speak and not self.transcript.has("text")
            turn = replace(retry.turn, reasoning=prompt.reasoning, must_speak=must_speak)
            return _setting(prompt, turn, self.vocabulary, self._reviewer.leeway)

        self._start(build, functools.partial(Sequence._adopt, opening=retry.opening))

    def _start(self, work: Callable[[], Any], then: Callable[["Sequence", Any], None]) -> None:
        """Render or compile away from the loop, where other sequences go on."""
        if self._submit:
            self._pending = self._submit(work), then
        else:
            then(self, work())

    def _adopt(self, setting: Setting, opening: str) -> None:
        assert setting.constraint
        output = self.tokens[self.num_prompt :]
        if setting.constraint.advance_while_allowed(output) < len(output):  # the last token of text began a call
            self._end("length")
            return
        prompt, self.turn, self.masked_turn, self.constraint = setting
        self._move(prompt, output)
        self.transcript = self.transcript if output else self._new_transcript()
        self.max_tokens = min(self.max_tokens, self._max_context - self.num_prompt)
        if opening:
            tokens = self._tokenize((self._answer_opener + opening).encode())
            self._force(tokens[: setting.constraint.num_allowed(tokens)])

    def _break_cycle(self, is_cut: bool = False) -> bool:
        """Sample again a call or JSON answer that is stuck in a loop. Where that cannot help, cut the reply."""
        self._num_looked, parser = len(self.picks), self.transcript.parser
        if not parser.is_calling and (self.turn.answer_schema is None or parser.is_reasoning):
            return False
        start = self._call_start if parser.is_calling else 0
        first = self.num_prompt + (start if self._attempt else 0)  # a first attempt may go on a loop of whole calls
        if length := self._cycles.loop_length(self.tokens[first:], self._attempt, is_cut):
            spans_calls = length > len(self.picks) - start
            if spans_calls or self._attempt >= _CYCLE_RESAMPLES or not self._resample(start):
                self._end("length")
        return bool(length)

    def _resample(self, num_kept: int) -> bool:
        """Go back to where a call or the answer began, to draw more freely, unless no attempt is left."""
        may_go_on = self._attempt + 1 < len(RESAMPLE_TEMPERATURES) and self._go_back(num_kept)
        self._attempt += may_go_on
        return may_go_on


def _setting(prompt: Prompt, turn: Turn, vocabulary: Vocabulary, leeway: Leeway | None) -> Setting:
    """With no `leeway` at all, nothing is masked."""
    if leeway is None:
        return Setting(prompt, turn, turn, None)
    masked = loosened(turn, leeway)
    return Setting(prompt, turn, masked, Constraint(vocabulary, prompt.dialect, masked))
