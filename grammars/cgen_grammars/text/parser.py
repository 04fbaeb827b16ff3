"""Generated text, in any chunks, to Events."""

import codecs
import re
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Literal

import regex

from cgen_grammars.cache import cached
from cgen_grammars.mask.vocabulary import Vocabulary
from cgen_grammars.schema.budget import compiling
from cgen_grammars.schema.pattern import compile_pattern
from cgen_grammars.syntax.call_form import NAME_CHARACTER, Form, Markers
from cgen_grammars.syntax.cursor import GAP, Cursor, MalformedError, Reading, Submit, any_of
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.syntax.slots import loose_pattern
from cgen_grammars.syntax.strings import dump_string, fragment
from cgen_grammars.text.event import Event, ToolCall
from cgen_grammars.turn import Turn

_PLAIN_NAME = f"{NAME_CHARACTER}{{1,256}}"
_IS_PLAIN = re.compile(_PLAIN_NAME).fullmatch
_MAX_MENTIONS = 16  # of calls in reasoning, before the one that ends the turn
_STRING_STOPS = regex.compile(r'(?s)\\.|"')


@dataclass(frozen=True)
class _Patterns:
    """A Form as patterns that allow any spacing."""

    form: Form
    first: Any  # up to the arguments of a block's first call
    later: Any
    tail: Any
    close: Any
    empty: Any


@cached
@compiling("tools: the names with unusual characters")
def _compile(form: Form, odd_names: tuple[str, ...]) -> _Patterns:
    name = "|".join([*(re.escape(form.spell(name)) for name in odd_names), _PLAIN_NAME + "?"])
    head = loose_pattern(form.head, name)
    if form.head.rstrip().endswith(("$name", "$id", "$index", "$number")):
        head += rf"(?={GAP}(?!{NAME_CHARACTER})\S)"
    opener, separator, tail, close = (
        loose_pattern(t, name) for t in (form.open, form.separator, form.tail, form.close)
    )
    return _Patterns(form, *map(compile_pattern, (opener + head, separator + head, tail, close, opener + close)))


class _Trimmed:
    """Emits text less the whitespace at its two ends."""

    def __init__(self, kind: Literal["text", "reasoning"], events: list[Event], has_begun: bool = False) -> None:
        self.kind = kind
        self.has_begun = has_begun  # in the prompt, so its first space counts
        self.events = events
        self.pieces: list[str] = []
        self.spaces: list[str] = []

    def emit(self, text: str) -> None:
        if not self.pieces and not self.has_begun:
            text = text.lstrip()
        body = text.rstrip()
        if body:
            piece = "".join(self.spaces) + body if self.spaces else body
            self.spaces.clear()
            self.pieces.append(piece)
            self.events.append(Event(self.kind, piece))
        if len(body) < len(text):
            self.spaces.append(text[len(body) :])


class Parser:
    """Reads one turn. The events are the same however the text is split, but for the sizes of their pieces.

    With `validate=False`, a call that breaks its schema ends as a valid one does. With `submit`, each check of a
    finished call or answer is handed to it and may run on another thread: see `pending`.
    """

    def __init__(
        self,
        dialect: Declaration,
        turn: Turn,
        vocabulary: Vocabulary | None = None,
        *,
        validate: bool = True,
        submit: Submit | None = None,
    ) -> None:
        self._dialect = dialect
        self._turn = turn
        self._vocabulary = vocabulary
        self._validate = validate
        self._schemas = turn.schemas
        self._answer_schema = turn.answer
        self._odd_names = tuple(sorted((n for n in self._schemas if not _IS_PLAIN(n)), key=len, reverse=True))
        self._forms = [] if turn.choice == "none" else [_compile(form, self._odd_names) for form in dialect.forms]
        self._triggers = dialect.triggers if self._forms else ()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._cursor = Cursor(submit=submit)
        self._events: list[Event] = []
        self._content = _Trimmed("text", self._events, turn.continues)
        self._reasoning = _Trimmed("reasoning", self._events)
        self._prose = self._content  # where text outside calls goes
        self._held: list[str] = []  # reasoning from its first call on, which may turn out to end the turn
        self._is_calling = False
        self._has_calls = False
        self._is_cut_short = False
        self._num_calls = 0
        self._name: str | None = None
        self._arguments: list[str] = []
        self._num_emitted = 0  # of the pieces in `_arguments`
        self._reader = self._read_turn()

    @property
    def pending(self) -> Future[Any] | None:
        """The check that reading waits for, after `finish` too. Once it is done, `resume` gives the further events."""
        return self._cursor.pending

    @property
    def is_reasoning(self) -> bool:
        return self._prose is self._reasoning

    @property
    def is_calling(self) -> bool:
        return self._is_calling

    def resume(self) -> list[Event]:
        next(self._reader, None)
        if self._is_cut_short and not self.pending:
            self._drop_the_rest()
        return self._take_events()

    def feed(self, text: str) -> list[Event]:
        self._cursor.feed(text)
        return self.resume()

    def feed_token(self, token: int) -> list[Event]:
        assert self._vocabulary, "feed_token needs a Vocabulary"
        return self.feed(self._decoder.decode(self._vocabulary.token_bytes(token)))

    def finish(self, truncated: bool = False) -> list[Event]:
        """End the turn. If it was cut short, an unfinished call or marker is dropped."""
        if truncated:
            self._is_cut_short = True
            return self.resume()
        self._cursor.ended = True
        return self.feed(self._decoder.decode(b"", final=True))

    def _drop_the_rest(self) -> None:
        self._reader.close()
        self._is_cut_short = False
        self._release_reasoning()
        unread = self._cursor.unread
        if len(unread) == 1 and self._prose.pieces and not self._is_calling and not self._has_calls:
            self._prose.emit(unread)  # one character after text is likelier text than the start of a marker

    def _take_events(self) -> list[Event]:
        if self._is_calling:
            self._emit_arguments()
        events = self._events.copy()
        self._events.clear()
        return events

    # Text

    def _read_turn(self) -> Reading[None]:
        dialect, cursor = self._dialect, self._cursor
        reasoning = dialect.reasoning
        if not self._turn.continues:
            if reasoning and ((yield from self._skip(reasoning.open)) or self._turn.reasoning == "open"):
                yield from self._read_reasoning(reasoning)
            elif reasoning:
                if self._turn.reasoning == "optional":  # some models write the closer alone, to do without
                    yield from self._skip(reasoning.close)
                yield from self._skip(reasoning.after)
            yield from self._start_message()
        openers = [reasoning.open] if reasoning and reasoning.repeats else []
        stops = any_of(*self._triggers, *dialect.closers, *openers, *(['"'] if self._answer_schema else []))
        while stop := (yield from cursor.scan(stops, self._content.emit)):
            if reasoning and stop in openers:
                cursor.position += len(stop)
                yield from self._read_reasoning(reasoning)
                self._content.emit("\n")
            elif stop in self._triggers:
                yield from self._read_marked_block(stop)
            elif stop == '"':
                yield from self._pass_string()
            else:
                cursor.position += len(stop)
                if dialect.preamble and stop == dialect.preamble.close:
                    yield from self._skip(dialect.preamble.after)
                    self._content.emit("\n")
                    yield from self._start_message()
        if (schema := self._answer_schema) and not self._has_calls:
            answer = "".join(self._content.pieces)
            if fault := (yield from cursor.wait_for(lambda: schema.find_fault(answer))):
                self._events.append(Event("call_error", f"response_format: {fault}"))

    def _skip(self, marker: str) -> Reading[bool]:
        yield from self._cursor.skip_space()
        return (yield from self._cursor.take(marker.strip()))

    def _read_reasoning(self, markers: Markers) -> Reading[None]:
        """From after its opener. Valid calls that nothing follows are the turn's calls, and others only reasoning."""
        cursor, held, starts = self._cursor, self._held, []
        self._prose = self._reasoning
        stops = any_of(markers.close, *self._triggers)
        while (stop := (yield from cursor.scan(stops, self._reason))) and stop != markers.close:
            if held or (yield from self._find(self._marked_by(stop), "first")):
                starts.append(len(held))
                held.append("")
            self._reason(stop)
            cursor.position += len(stop)
        cursor.position += len(stop or "")
        self._prose = self._content
        yield from self._skip(markers.after)
        calls: list[Event] = []
        if held and not (yield from cursor.skip_space()):
            start, calls = yield from cursor.wait_for(lambda: self._last_calls(starts[:_MAX_MENTIONS]))
            del held[start:]
        self._release_reasoning()
        self._events += calls
        self._has_calls |= bool(calls)

    def _reason(self, text: str) -> None:
        (self._held.append if self._held else self._reasoning.emit)(text)

    def _release_reasoning(self) -> None:
        self._reasoning.emit("".join(self._held))
        self._held.clear()

    def _last_calls(self, starts: list[int]) -> tuple[int, list[Event]]:
        """The first of `starts` from which the held text is only calls that the turn allows, and their events."""
        turn = Turn(self._turn.callable_tools)
        takes_one = self._turn.named or not self._turn.parallel or self._dialect.max_calls
        for start in starts:
            parser = Parser(replace(self._dialect, reasoning=None), turn, validate=self._validate)
            parser._num_calls = self._num_calls
            events = parser.feed("".join(self._held[start:])) + parser.finish()
            is_clean = not any(event.kind in ("text", "call_error") for event in events)
            if is_clean and not (takes_one and parser._num_calls > 1):
                return start, events
        return len(self._held), []

    def _start_message(self) -> Reading[None]:
        yield from self._cursor.skip_space()
        for markers in (*self._dialect.answers, self._dialect.preamble):
            if markers and (yield from self._cursor.take(markers.open.lstrip())):
                return
        if self._schemas:
            yield from self._read_block([p for p in self._forms if p.form.unmarked])

    def _pass_string(self) -> Reading[None]:
        """In a JSON answer, a marker inside a string is data."""
        self._pass('"')
        while stop := (yield from self._cursor.scan(_STRING_STOPS, self._content.emit)):
            self._pass(stop)
            if stop == '"':
                return

    def _pass(self, text: str) -> None:
        self._content.emit(text)
        self._cursor.position += len(text)

    # Calls

    def _marked_by(self, trigger: str) -> list[_Patterns]:
        return [patterns for patterns in self._forms if not patterns.form.unmarked and patterns.form.trigger == trigger]

    def _read_marked_block(self, trigger: str) -> Reading[None]:
        self._is_calling = True
        if (yield from self._read_block(self._marked_by(trigger))):
            return
        self._begin_call()
        self._cursor.position += len(trigger)
        code = self._dialect.bare_code
        is_code = code and code.marker == trigger and code.tool in self._schemas
        if code and is_code and not (yield from self._cursor.look(compile_pattern(code.not_code))):
            self._name_call(code.tool)
            self._arguments.append(f'{{{dump_string(code.key)}: "')
            yield from self._cursor.scan(any_of(), lambda text: self._arguments.append(fragment(text)))
            self._arguments.append('"}')
            yield from self._end_call(None)
        else:
            yield from self._end_call(
                f"malformed call: {trigger!r} is not followed by a tool's name in {self._dialect.name}'s form"
            )

    def _find(self, candidates: list[_Patterns], part: str) -> Reading[tuple[_Patterns, Any] | None]:
        for patterns in candidates:
            if match := (yield from self._cursor.look(getattr(patterns, part))):
                return patterns, match
        return None

    def _read_block(self, candidates: list[_Patterns]) -> Reading[bool]:
        """Read a block of calls, or return False and stay in place."""
        cursor = self._cursor
        found = yield from self._find(candidates, "first")
        if not found:
            closed = [p for p in candidates if p.form.open.strip() and p.form.close.strip() and not p.form.unmarked]
            if found := (yield from self._find(closed, "empty")):
                cursor.position = found[1].end()
                self._is_calling = False
            return bool(found)
        block = found[0]
        if block.form.unmarked and self._answer_schema and self._tool_name(block.form, found[1]) not in self._schemas:
            return False
        relatives = [p for p in candidates if (p.form.open, p.form.close) == (block.form.open, block.form.close)]
        is_valid: bool | None = True
        while found:
            is_valid = yield from self._read_call(*found, relatives)
            stands_alone = not (block.form.open + block.form.separator + block.form.close).strip()
            if is_valid is None or (stands_alone and not block.form.unmarked):
                return True
            found = yield from self._find(relatives, "later")
        if match := (yield from cursor.match(block.close)):
            self._content.emit("" if is_valid else match[0])
        elif cursor.unread.strip():
            self._begin_call()
            yield from self._end_call(f"malformed call: expected another call or {block.form.close.strip()!r}")
        return True

    def _read_call(self, patterns: _Patterns, head: Any, relatives: list[_Patterns]) -> Reading[bool | None]:
        """Whether the call is valid, or None if it is too malformed to find its end."""
        cursor, form = self._cursor, patterns.form
        self._begin_call()
        cursor.position = head.end()
        self._name_call(self._tool_name(form, head))
        try:
            yield from form.syntax.read(cursor, self._arguments.append, self._schemas.get(self._name or ""))
            found = yield from self._find([p for p in relatives if p.form.head == form.head], "tail")
            if not found:
                yield from cursor.skip_space()
                raise cursor.expected(repr(form.tail.strip()))
        except MalformedError as error:
            yield from self._end_call(f"malformed call{f' of {self._name!r}' if self._name else ''}: {error}")
            return None
        cursor.position = found[1].end()
        self._name_call(self._tool_name(form, found[1]))
        names = {name for match in (head, found[1]) for name in match.capturesdict().get("name", ())}
        return (yield from self._end_call(f"malformed call: two names, {sorted(names)}" if len(names) > 1 else None))

    def _tool_name(self, form: Form, match: Any) -> str | None:
        spelled = match.groupdict().get("name")
        return next((name for name in self._odd_names if form.spell(name) == spelled), spelled)

    def _begin_call(self) -> None:
        self._is_calling = self._has_calls = True
        self._name, self._arguments, self._num_emitted = None, [], 0
        self._cursor.record()

    def _name_call(self, name: str | None) -> None:
        if name is not None and self._name is None:
            self._name = name
            if name in self._schemas:
                self._events.append(Event("call_start", name, self._num_calls))

    def _emit_arguments(self) -> None:
        if self._name in self._schemas and (text := "".join(self._arguments[self._num_emitted :])):
            self._events.append(Event("arguments", text, self._num_calls))
            self._num_emitted = len(self._arguments)

    def _end_call(self, problem: str | None) -> Reading[bool]:
        self._emit_arguments()
        arguments, raw = "".join(self._arguments), self._cursor.recording()
        if problem is None:
            if not (schema := self._schemas.get(self._name or "")):
                problem = f"no tool named {self._name!r}"
            elif self._validate and (fault := (yield from self._cursor.wait_for(lambda: schema.find_fault(arguments)))):
                problem = f"{schema.owner}: {fault}"
        self._is_calling, name, self._name = False, self._name, None
        if name and problem is None:
            call = ToolCall.new(name, arguments, self._schemas[name].source)
            self._events.append(Event("call_end", arguments, self._num_calls, call))
            self._num_calls += 1
        else:
            self._events.append(Event("call_error", str(problem), self._num_calls))
            self._content.emit(raw)
        return problem is None
