"""What a protocol translates a request into: a query for the engine, and a writer for what comes back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from cgen.core.reply import Reply
from cgen.core.request import Request
from cgen.server.failure import Failure
from cgen_grammars import Event


class Writer(Protocol):
    def whole(self, replies: list[Reply]) -> dict[str, Any]: ...

    def chunk(self, index: int, item: Event | Reply | None) -> bytes:
        """The stream's events for one item of a choice. None asks for a sign of life."""

    def failure(self, failure: Failure) -> bytes:
        """The last events of a stream that has begun."""


@dataclass(frozen=True)
class Query:
    """The engine checks `messages`, `tools` and the values in `options`."""

    messages: Any
    tools: Any
    options: dict[str, Any]
    writer: Writer
    stream: bool
    n: int = 1
    field_names: Mapping[str, str] = field(default_factory=dict)  # the protocol's for the engine's, in errors

    def options_of(self, index: int, seconds_spent: float = 0) -> dict[str, Any]:
        """The options of one choice. With one seed for all, they would be copies."""
        given = Request.parse({name: self.options.get(name) for name in ("seed", "timeout")}, {})
        seed = None if given.seed is None else given.seed + index
        timeout = given.timeout and given.timeout - seconds_spent
        if timeout is not None and timeout <= 0:
            raise TimeoutError(f"timeout: no reply within {given.timeout:g} s")
        return self.options | {"seed": seed, "timeout": timeout}
