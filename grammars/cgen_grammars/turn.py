from dataclasses import dataclass
from typing import Any, Literal

from cgen_grammars.errors import RequestError
from cgen_grammars.tools.tool import Tool

ReasoningState = Literal["optional", "open", "off"]  # "open": the prompt has opened the block


@dataclass(frozen=True)
class Turn:
    """What one reply may hold."""

    tools: tuple[Tool, ...] = ()
    choice: Literal["auto", "required", "none"] = "auto"
    named: str | None = None  # exactly one call, of this tool
    parallel: bool = True
    answer_schema: dict[str, Any] | None = None  # governs the text answer only
    reasoning: ReasoningState = "optional"
    builtin_tools: frozenset[str] | None = None  # the tools that may use a form for built-in tools; None is all

    def __post_init__(self) -> None:
        if self.named is not None:
            if not any(tool.name == self.named for tool in self.tools):
                names = [tool.name for tool in self.tools]
                raise RequestError(f"tool_choice: no tool {self.named!r}; use one of {names}")
            object.__setattr__(self, "choice", "required")
        if self.choice == "required" and not self.tools:
            raise RequestError("tool_choice: 'required' needs at least one tool")

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.choice == "none":
            return ()
        return self.tools if self.named is None else tuple(tool for tool in self.tools if tool.name == self.named)
