"""A tool-call format as data, which is all that its grammar, parser and renderer read."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.syntax.call_form import BareCode, Form, Markers


@dataclass(frozen=True)
class Declaration:
    """How a model writes a turn: optional reasoning, optional text, then a block of calls."""

    name: str
    form: Form
    _: KW_ONLY
    variants: tuple[Form, ...] = ()  # other spellings; `render` writes `form`
    respellings: tuple[Form, ...] = ()  # variants of other models; one whose template shows its own is held to that
    reasoning: Markers | None = None
    answer: Markers | None = None  # around a text answer
    other_answers: tuple[Markers, ...] = ()  # other spellings of `answer`
    preamble: Markers | None = None  # around text before calls, where answers have markers
    ending: str = ""  # may follow the answer or the calls
    bare_code: BareCode | None = None
    stop_tokens: tuple[str, ...] = ()
    max_calls: int | None = None
    aliases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("variants", "respellings", "other_answers", "stop_tokens", "aliases"):
            if isinstance(getattr(self, name), str | Form | Markers):
                raise RequestError(f"dialect {self.name!r}: {name} must be a tuple")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not all(isinstance(form, Form) for form in self.forms) or self.form.read_only:
            raise RequestError(f"dialect {self.name!r}: form and variants must be Forms, and form not read_only")
        if self.max_calls not in (None, 1):
            raise RequestError(f"dialect {self.name!r}: max_calls must be None or 1")
        if any(markers and not (markers.open and markers.close) for markers in (self.reasoning, self.preamble)):
            raise RequestError(f"dialect {self.name!r}: reasoning and preamble need an open and a close marker")

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    def as_python(self) -> str:
        """The declaration, with the names that `cgen_grammars` exports."""
        return "Dialect(\n" + "".join(f"    {argument},\n" for argument in _arguments(self)) + ")"

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def forms(self) -> tuple[Form, ...]:
        return (self.form, *self.variants, *self.respellings)

    @property
    def answers(self) -> tuple[Markers, ...]:
        return (self.answer, *self.other_answers) if self.answer else ()

    @functools.cached_property
    def texts(self) -> tuple[str, ...]:
        """Every string of the format. A special token that occurs in one is a marker."""
        return tuple(_strings(dataclasses.astuple(dataclasses.replace(self, stop_tokens=(), aliases=()))[1:]))

    @functools.cached_property
    def triggers(self) -> tuple[str, ...]:
        """The markers that start calls anywhere in the text."""
        return tuple(dict.fromkeys(form.trigger for form in self.forms if not form.unmarked))

    @functools.cached_property
    def closers(self) -> tuple[str, ...]:
        """The markers that end text and are no part of it."""
        closers = [markers.close for markers in (*self.answers, self.preamble) if markers]
        return tuple(filter(None, [*closers, self.ending.strip()]))


def _arguments(value: Any) -> Iterator[str]:
    for field in dataclasses.fields(value):
        if (item := getattr(value, field.name)) != field.default:
            yield ("" if field.default is dataclasses.MISSING else f"{field.name}=") + _python(item)


def _python(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({', '.join(_arguments(value))})"
    return f"({', '.join(map(_python, value))}{',' * (len(value) == 1)})" if isinstance(value, tuple) else repr(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
