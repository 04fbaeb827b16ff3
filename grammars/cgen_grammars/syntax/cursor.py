"""Text that arrives in pieces, read by generators that pause whenever they need more."""

import functools
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]
Submit = Callable[[Callable[[], Any]], Future[Any]]

GAP = r"[ \t\r\n]{0,200}"  # bounded, since an undecided match is tried again with each new piece
_SPACE = regex.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """The text does not follow the format."""


@functools.lru_cache(maxsize=1024)
def any_of(*texts: str) -> Any:
    return regex.compile("|".join(map(regex.escape, texts)) or "(?!)")


class Cursor:
    def __init__(self, text: str = "", ended: bool = False, submit: Submit | None = None) -> None:
        self.text = text
        self.position = 0
        self.ended = ended
        self.pending: Future[Any] | None = None
        self._submit = submit
        self._recorded: list[str] | None = None
        self._record_from = 0

    def feed(self, text: str) -> None:
        # What has been read is dropped, or appending would take quadratic time.
        if self._recorded is not None:
            self._recorded.append(self.text[self._record_from : self.position])
            self._record_from = 0
        self.text = self.text[self.position :] + text
        self.position = 0

    @property
    def unread(self) -> str:
        return self.text[self.position :]

    def record(self) -> None:
        self._recorded, self._record_from = [], self.position

    def recording(self) -> str:
        """All that was read since `record`."""
        pieces, self._recorded = self._recorded or [], None
        return "".join(pieces) + self.text[self._record_from : self.position]

    def wait_for(self, check: Callable[[], T]) -> Reading[T]:
        """The result of a check that may be slow, and so is handed to `submit` if there is one."""
        if not self._submit:
            return check()
        future: Future[T] = self._submit(check)
        self.pending = future
        while not future.done():
            yield
        self.pending = None
        return future.result()

    def look(self, pattern: Any) -> Reading[Any]:
        """The match here, or None, without moving. The pattern must not be able to grow once it has matched."""
        while (match := pattern.match(self.text, self.position, partial=not self.ended)) and match.partial:
            yield
        return match

    def match(self, pattern: Any) -> Reading[Any]:
        if match := (yield from self.look(pattern)):
            self.position = match.end()
        return match

    def take(self, text: str) -> Reading[bool]:
        """Move past the text if it comes next."""
        while not self.text.startswith(text, self.position):
            if self.ended or not text.startswith(self.text[self.position : self.position + len(text)]):
                return False
            yield
        self.position += len(text)
        return True

    def run(self, pattern: Any, emit: Emit | None = None) -> Reading[str]:
        """Move past a run of one class of characters, and return the character after it: "" at the end."""
        while True:
            end = pattern.match(self.text, self.position).end()
            if emit and end > self.position:
                emit(self.text[self.position : end])
            self.position = end
            if end < len(self.text) or self.ended:
                return self.text[end : end + 1]
            yield

    def skip_space(self) -> Reading[str]:
        return self.run(_SPACE)

    def scan(self, pattern: Any, emit: Emit) -> Reading[str | None]:
        """Emit the text before the next match, stop in front of it and return it: None at the end."""
        while True:
            match = pattern.search(self.text, self.position, partial=not self.ended)
            end = match.start() if match else len(self.text)
            if end > self.position:
                emit(self.text[self.position : end])
                self.position = end
            if match and not match.partial:
                return match[0]
            if self.ended:
                return None
            yield

    def read_until(self, terminator: str, emit: Emit) -> Reading[None]:
        if (yield from self.scan(any_of(terminator), emit)) is None:
            raise self.expected(repr(terminator))
        self.position += len(terminator)

    def expected(self, what: str) -> MalformedError:
        found = self.text[self.position : self.position + 1]
        return MalformedError(f"expected {what}, found {repr(found) if found else 'the end of the text'}")
