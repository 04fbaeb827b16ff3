import uuid
from dataclasses import dataclass
from typing import Literal, Self

EventKind = Literal["text", "reasoning", "call_start", "arguments", "call_end", "call_error"]


@dataclass(frozen=True, slots=True)
class Event:
    """One piece of a reply.

    `text` holds, by kind: visible text; reasoning; the tool's name (`call_start`); a fragment of the arguments' JSON
    (`arguments`); the whole, validated JSON (`call_end`); the reason that a call is invalid (`call_error`).
    """

    kind: EventKind
    text: str = ""
    call_index: int | None = None


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call in OpenAI's shape."""

    id: str
    function: Function
    type: Literal["function"] = "function"

    @classmethod
    def new(cls, name: str, arguments: str) -> Self:
        """A call with an id of its own."""
        return cls(f"call_{uuid.uuid4().hex[:24]}", Function(name, arguments))
