"""What a sequence has said: its tokens as events, with stop strings applied to the visible text."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from cgen_grammars import Event, Function, Parser, Submit


class Transcript:
    def __init__(self, new_parser: Callable[..., Parser], stops: list[str], submit: Submit | None) -> None:
        self._new_parser, self._submit = new_parser, submit
        self._checks: list[Future[Any]] = []
        self._known_checks: deque[Future[Any]] = deque()
        self.parser = new_parser(
            submit=submit and functools.partial(_recorded, submit, self._known_checks, self._checks)
        )
        self.events: list[Event] = []
        self.error: Event | None = None  # the first `call_error`
        self.is_stopped = False
        self._stops = stops
        self._held = ""  # text that may turn out to begin a stop string
        self._has_ended = False

    def feed(self, token: int) -> list[Event]:
        return self._take(self.parser.feed_token(token))

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if event.kind == "text")

    @property
    def latest_call(self) -> Function:
        """As far as it has been written, whether it is valid or not."""
        fragments: list[str] = []
        for event in reversed(self.events):
            if event.kind == "call_start":
                return Function(event.text, "".join(reversed(fragments)))
            fragments += [event.text] * (event.kind == "arguments")
        return Function("", "")

    def has(self, *kinds: str) -> bool:
        return any(event.kind in kinds for event in self.events)

    def resume(self) -> list[Event]:
        return self._take(self.parser.resume())

    def finish(self, truncated: bool) -> list[Event]:
        self._has_ended = True
        return self._take(self.parser.finish(truncated))

    def replay(self, tokens: Iterable[int]) -> "Transcript":
        """This transcript as it was after `tokens`. Their calls keep their ids, and are not checked again."""
        earlier = Transcript(self._new_parser, self._stops, self._submit)
        earlier._known_checks.extend(self._checks)
        for token in tokens:
            earlier.feed(token)
        earlier._known_checks.clear()
        earlier.events[:] = self.events[: len(earlier.events)]
        return earlier

    def _take(self, events: list[Event]) -> list[Event]:
        """Gives the events that these add."""
        num_events = len(self.events)
        for event in events:
            if self.is_stopped:
                break
            if event.kind == "text" and self._stops:
                self._add_text(self._held + event.text)
                continue
            self._release()
            if event.kind == "call_error":
                self.error = self.error or event
            else:
                self.events.append(event)
        if self._has_ended:
            self._release()
        return self.events[num_events:]

    def _add_text(self, text: str) -> None:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_stopped, end, rest = True, min(found), ""
        else:
            starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            end = next(starts, len(text))
            rest = text[end:]
        self._held = text[:end]
        self._release()
        self._held = rest

    def _release(self) -> None:
        if self._held:
            self.events.append(Event("text", self._held))
            self._held = ""


def _recorded(
    submit: Submit, known: deque[Future[Any]], checks: list[Future[Any]], check: Callable[[], Any]
) -> Future[Any]:
    checks.append(known.popleft() if known else submit(check))
    return checks[-1]
