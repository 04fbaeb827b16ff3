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

    def __post_init__(self) -> None:
        if self.named is not None:
            names = [tool.name for tool in self.tools]
            if self.named not in names:
                choices = ", ".join(["auto", "none", "required", *names[:20]])
                raise RequestError(f"tool_choice: no tool {self.named!r}; use one of {choices}")
            object.__setattr__(self, "choice", "required")
        if self.choice == "required" and not self.tools:
            raise RequestError('tool_choice: "required" needs at least one tool')

    @classmethod
    def of(cls, tools: tuple[Tool, ...], tool_choice: Any = "auto", **fields: Any) -> Self:
        """The turn for OpenAI's `tool_choice`."""
        return cls(tools, *cls.read_choice(tool_choice), **fields)

    @staticmethod
    def read_choice(tool_choice: Any) -> tuple[Choice, str | None]:
        """`tool_choice` as one word, and the tool that it names. Naming a tool requires a call."""
        match tool_choice:
            case "auto" | "none" | "required":
                return tool_choice, None
            case str(name) | {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                return "required", name
        raise RequestError(
            'tool_choice: use "auto", "none", "required", a tool\'s name '
            'or {"type": "function", "function": {"name": ...}}'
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
        return self.tools if self.named is None else tuple(tool for tool in self.tools if tool.name == self.named)
