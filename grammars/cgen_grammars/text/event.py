import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from cgen_grammars.errors import RequestError

if TYPE_CHECKING:
    from typing import Final as InitVar  # a checker would take these attributes for mere arguments
else:
    from dataclasses import InitVar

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
    tool_call: "ToolCall | None" = field(default=None, compare=False)  # of a `call_end`


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True)
class ToolCall:
    """A call. Its fields, and so its equality and `asdict`, are OpenAI's."""

    id: str
    function: Function
    type: Literal["function"] = "function"
    confidence: InitVar[float] = 1.0  # from 0 to 1: how likely the model found its own choices in this call
    source: InitVar[Callable[..., Any] | None] = None  # the tool, if it is a Python function or model

    def __post_init__(self, confidence: float, source: Any) -> None:  # type: ignore[override]
        vars(self).update(confidence=confidence, source=source)

    def __getstate__(self) -> dict[str, Any]:
        """A function may be local, or hold a lock, so it stays behind when its call is pickled or copied."""
        return vars(self) | {"source": None}

    @classmethod
    def new(cls, name: str, arguments: str, source: Callable[..., Any] | None = None) -> Self:
        """A call with an id of its own."""
        return cls(f"call_{uuid.uuid4().hex[:24]}", Function(name, arguments), source=source)

    def run(self) -> Any:
        """Call the Python tool, with the arguments as their annotated types. Await the result if the tool is async."""
        from cgen_grammars.tools.signature import call_with  # loads pydantic

        if self.source is None:
            raise RequestError(f"tool {self.function.name!r}: this call has no Python function to run")
        return call_with(self.source, self.function.arguments)


@dataclass(frozen=True)
class Parsed:
    content: str | None
    reasoning: str | None
    tool_calls: list[ToolCall]
    errors: list[str]  # why each malformed or invalid call stayed in `content`

    @staticmethod
    def of(events: Sequence[Event]) -> "Parsed":
        def texts(kind: EventKind) -> list[str]:
            return [event.text for event in events if event.kind == kind]

        calls = [event.tool_call for event in events if event.tool_call]
        return Parsed("".join(texts("text")) or None, "".join(texts("reasoning")) or None, calls, texts("call_error"))

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message, ready to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": [asdict(call) for call in self.tool_calls]}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}
