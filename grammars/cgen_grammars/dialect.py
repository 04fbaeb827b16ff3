"""Dialect: a tool-call format as data, from which its grammar, parser and renderer follow."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, get_args

from cgen_grammars.constraint import Constraint
from cgen_grammars.errors import RequestError
from cgen_grammars.event import Parsed
from cgen_grammars.export import export_grammar
from cgen_grammars.form import BareCode, Form, Markers
from cgen_grammars.parser import Parser
from cgen_grammars.render import render
from cgen_grammars.tools import prepare_tools
from cgen_grammars.turn import ReasoningState, Turn
from cgen_grammars.vocabulary import Vocabulary

if TYPE_CHECKING:
    from outlines.types import CFG


@dataclass(frozen=True)
class Dialect:
    """How a model writes a turn: optional reasoning, optional text, then a block of calls."""

    name: str
    form: Form
    _: KW_ONLY
    variants: tuple[Form, ...] = ()  # other spellings; `render` writes `form`
    reasoning: Markers | None = None
    answer: Markers | None = None  # around a text answer
    preamble: Markers | None = None  # around text before calls, where answers have markers
    ending: str = ""  # may follow the answer or the calls
    bare_code: BareCode | None = None
    stop_tokens: tuple[str, ...] = ()
    max_calls: int | None = None
    aliases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("variants", "stop_tokens", "aliases"):
            if isinstance(getattr(self, name), str | Form):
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

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def forms(self) -> tuple[Form, ...]:
        return (self.form, *self.variants)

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
        closers = [markers.close for markers in (self.answer, self.preamble) if markers]
        return tuple(filter(None, [*closers, self.ending.strip()]))

    def parse(self, text: str, tools: Iterable[Any] | None = None, *, reasoning_open: bool = False) -> Parsed:
        """Read a whole turn, without its stop token. A bad call stays in `content`, with its reason in `errors`."""
        parser = Parser(self, _turn(text, tools, reasoning_open))
        return Parsed.of(parser.feed(text) + parser.finish())

    def accepts(self, text: str, tools: Iterable[Any] | None = None, *, reasoning_open: bool = False) -> bool:
        """Whether cgen could write this whole turn: the grammar allows it, and its calls validate."""
        turn = _turn(text, tools, reasoning_open)
        constraint = Constraint(Vocabulary.of_bytes(), self, turn)
        if not constraint.accepts(text.encode(errors="surrogatepass")):
            return False
        return not self.parse(text, turn.tools, reasoning_open=reasoning_open).errors

    def render(self, calls: Iterable[Mapping[str, Any]], tools: Iterable[Any] | None = None) -> str:
        """The text for `[{"name", "arguments"}]`, not validated. RequestError if the format cannot spell it."""
        return render(self, calls, prepare_tools(tools))

    def grammar(
        self,
        tools: Iterable[Any] | None,
        tokenizer: Any,
        *,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        reasoning: ReasoningState = "optional",
    ) -> str:
        """The grammar of one turn in llguidance's Lark, for another engine that runs a model with this tokenizer.

        It leaves out the keywords that no mask can express, so check what comes back with `parse`.
        """
        if not isinstance(tool_choice, str):
            raise RequestError("tool_choice: use auto, none, required or a tool's name")
        if reasoning not in get_args(ReasoningState):
            raise RequestError(f"reasoning: use one of {', '.join(get_args(ReasoningState))}, not {reasoning!r}")
        choice: Any = {"choice" if tool_choice in ("auto", "none", "required") else "named": tool_choice}
        turn = Turn(prepare_tools(tools), parallel=parallel_tool_calls, reasoning=reasoning, **choice)
        return export_grammar(self, turn, tokenizer)

    def cfg(self, tools: Iterable[Any] | None, tokenizer: Any, **options: Any) -> "CFG":
        """`grammar` as an output type for outlines."""
        from outlines.types import CFG

        return CFG(self.grammar(tools, tokenizer, **options))


def _turn(text: str, tools: Iterable[Any] | None, reasoning_open: bool) -> Turn:
    if not isinstance(text, str):
        raise RequestError(f"text: expected a string, not {type(text).__name__}")
    return Turn(prepare_tools(tools), reasoning="open" if reasoning_open else "optional")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
