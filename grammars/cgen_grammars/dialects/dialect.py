"""What people do with a tool-call format: parse, check, render and export."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, get_args

from cgen_grammars.errors import RequestError
from cgen_grammars.mask import Constraint, Vocabulary, export_grammar
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.text import Parsed, Parser
from cgen_grammars.text.render import render
from cgen_grammars.tools import prepare_tools
from cgen_grammars.turn import ReasoningState, Turn

if TYPE_CHECKING:
    from outlines.types import CFG


class Dialect(Declaration):
    """A declared format, with the parser, renderer and grammar that follow from it."""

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
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning: ReasoningState = "optional",
    ) -> str:
        """The grammar of one turn in llguidance's Lark, for another engine that runs a model with this tokenizer.

        It leaves out the keywords that no mask can express, so check what comes back with `parse`.
        """
        if reasoning not in get_args(ReasoningState):
            raise RequestError(f"reasoning: use one of {', '.join(get_args(ReasoningState))}, not {reasoning!r}")
        turn = Turn.of(prepare_tools(tools), tool_choice, parallel=parallel_tool_calls, reasoning=reasoning)
        return export_grammar(self, turn, tokenizer)

    def cfg(self, tools: Iterable[Any] | None, tokenizer: Any, **options: Any) -> "CFG":
        """`grammar` as an output type for outlines."""
        from outlines.types import CFG

        return CFG(self.grammar(tools, tokenizer, **options))


def _turn(text: str, tools: Iterable[Any] | None, reasoning_open: bool) -> Turn:
    if not isinstance(text, str):
        raise RequestError(f"text: expected a string, not {type(text).__name__}")
    return Turn(prepare_tools(tools), reasoning="open" if reasoning_open else "optional")
