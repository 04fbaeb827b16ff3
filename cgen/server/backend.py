from collections.abc import AsyncIterator
from typing import Any, Protocol

from cgen.core.reply import Reply
from cgen.runtime import Load
from cgen_grammars import Event


class Tokenized(Protocol):
    @property
    def token_ids(self) -> list[int]: ...


class Backend(Protocol):
    """What the server needs of an `Engine`, so that a group of remote ones can stand in for it."""

    @property
    def model(self) -> str: ...

    @property
    def max_context(self) -> int: ...

    @property
    def load(self) -> Load | None: ...

    @property
    def is_closed(self) -> bool: ...

    def render(self, messages: Any, tools: Any = None, **options: Any) -> Tokenized: ...

    async def agenerate(self, messages: Any, tools: Any = None, **options: Any) -> Reply: ...

    def astream(self, messages: Any, tools: Any = None, **options: Any) -> AsyncIterator[Event | Reply]: ...
