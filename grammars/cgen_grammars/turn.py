import functools
from dataclasses import dataclass
from typing import Any, Literal, Self

from cgen_grammars.errors import RequestError
from cgen_grammars.schema import Schema
from cgen_grammars.schema.budget import budget
from cgen_grammars.tools import Tool

Choice = Literal["auto", "required", "none"]
ReasoningState = Literal["optional", "open", "off"]  # "open": the prompt has opened the block


@dataclass(frozen=True)
class Turn:
    """What one reply may hold."""

    tools: tuple[Tool, ...] = ()
    choice: Choice = "auto"
    named: str | None = None  # exactly one call, of this tool
    parallel: bool = True
    answer_schema: dict[str, Any] | type | Schema | None = None  # for the text answer only; a type is a pydantic model
    reasoning: ReasoningState = "optional"
    builtin_tools: frozenset[str] | None = None  # the tools that may use a form for built-in tools; None is all
    must_speak: bool = False  # free text cannot be empty, nor begin as a call or a marker might
    allowed: frozenset[str] | None = None  # the only tools that may be called; None is all
    continues: bool = False  # the prompt ends inside the answer's text, which the reply goes on with

    def __post_init__(self) -> None:
        names = [tool.name for tool in self.tools]
        if unknown := sorted({self.named, *(self.allowed or ())} - {None, *names}, key=str):
            choices = ", ".join(["auto", "none", "required", *names[:20]])
            raise RequestError(f"tool_choice: no tool {unknown[0]!r}; use one of {choices}")
        if self.named is not None:
            object.__setattr__(self, "choice", "required")
        if self.choice == "required" and not self.callable_tools:
            raise RequestError('tool_choice: "required" needs at least one tool')

    @classmethod
    def of(cls, tools: tuple[Tool, ...], tool_choice: Any = "auto", **fields: Any) -> Self:
        """The turn for OpenAI's `tool_choice`."""
        return cls(tools, *cls.read_choice(tool_choice), allowed=_allowed_names(tool_choice), **fields)

    @staticmethod
    def read_choice(tool_choice: Any) -> tuple[Choice, str | None]:
        """`tool_choice` as one word, and the tool that it names. Naming a tool requires a call."""
        match tool_choice:
            case "auto" | "none" | "required":
                return tool_choice, None
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list()}}:
                return mode, None
            case _ if (name := _tool_name(tool_choice)) is not None:
                return "required", name
        raise RequestError(
            'tool_choice: use "auto", "none", "required", a tool\'s name '
            'or {"type": "function", "function": {"name": ...}}, or "allowed_tools" with a mode and tools'
        )

    @functools.cached_property
    @budget()
    def schemas(self) -> dict[str, Schema]:
        """Each tool's schema, by name."""
        return {tool.name: Schema.of_tool(tool) for tool in self.tools}

    @functools.cached_property
    def answer(self) -> Schema | None:
        given = self.answer_schema
        return given if given is None or isinstance(given, Schema) else Schema.of_answer(given)

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.choice == "none":
            return ()
        names = self.allowed if self.named is None else {self.named}
        return self.tools if names is None else tuple(tool for tool in self.tools if tool.name in names)


def _tool_name(reference: Any) -> str | None:
    match reference:
        case str(name) | {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"type": "function" | "custom", "name": str(name)}:
            return name
    return None


def _allowed_names(tool_choice: Any) -> frozenset[str] | None:
    match tool_choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(references)}}:
            return frozenset(_tool_name(reference) or repr(reference)[:100] for reference in references)
    return None
