"""What a sequence has said: its tokens as events, with stop strings applied to the visible text."""

from dataclasses import dataclass, field

from cgen_grammars import Event, Parser, ToolCall


@dataclass(frozen=True)
class CallEvent(Event):
    """A `call_end` event, with the call as it will stand in the reply."""

    tool_call: ToolCall = field(kw_only=True)


class Transcript:
    def __init__(self, parser: Parser, stops: list[str]) -> None:
        self.parser = parser
        self.events: list[Event] = []
        self.error: Event | None = None  # the first `call_error`
        self.is_stopped = False
        self._stops = stops
        self._held = ""  # text that may turn out to begin a stop string
        self._name = ""

    def feed(self, token: int) -> None:
        self._take(self.parser.feed_token(token))

    def finish(self, truncated: bool) -> None:
        self._take(self.parser.finish(truncated))
        self._release()

    def _take(self, events: list[Event]) -> None:
        for event in events:
            if self.is_stopped:
                return
            if event.kind == "text" and self._stops:
                self._add_text(self._held + event.text)
                continue
            self._release()
            if event.kind == "call_error":
                self.error = self.error or event
                continue
            if event.kind == "call_start":
                self._name = event.text
            elif event.kind == "call_end":
                event = CallEvent(
                    event.kind, event.text, event.call_index, tool_call=ToolCall.new(self._name, event.text)
                )
            self.events.append(event)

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
