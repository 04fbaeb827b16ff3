from dataclasses import dataclass
from typing import Literal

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
