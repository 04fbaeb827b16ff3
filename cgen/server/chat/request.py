"""Sort the fields of an OpenAI request into the server's, the engine's, the harmless and the refused."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from cgen.core.request import Request, first_problem
from cgen_grammars import RequestError

MAX_CHOICES = 16
# Bookkeeping and hints: the reply is the same with or without them.
IGNORED = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# Fields that cannot be honoured: the one value that asks for nothing, and what to do.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "audio": (None, "replies are text only"),
    "cache_scope": (None, "the server sets it from the API key; use cache_salt"),
    "function_call": (None, "use tool_choice"),
    "functions": (None, "use tools"),
    "modalities": (["text"], "replies are text only"),
    "moderation": (None, "leave it out"),
    "verbosity": ("medium", "ask for a length in the prompt"),
    "web_search_options": (None, "offer a search tool in tools"),
}


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Chat(BaseModel):
    """The engine checks `messages`, `tools` and the values in `options`."""

    model_config = ConfigDict(strict=True)

    model: str = "default"
    messages: Any = None
    tools: Any = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    options: dict[str, Any]

    @classmethod
    def parse(cls, body: dict[str, Any], cache_scope: str | None) -> Self:
        own, options = {}, {"cache_scope": cache_scope}
        for name, value in body.items():
            if value is None or name in IGNORED:
                continue
            if name in Request.model_fields and name not in UNSUPPORTED:
                options[name] = value
            elif name in cls.model_fields and name != "options":
                own[name] = value
            elif name not in UNSUPPORTED:
                raise RequestError(f"{name}: unknown field")
            elif value != UNSUPPORTED[name][0]:
                raise RequestError(f"{name}: is not supported; {UNSUPPORTED[name][1]}")
        try:
            return cls(**own, options=options)
        except pydantic.ValidationError as error:
            raise RequestError(first_problem(error)) from None

    def options_of(self, index: int, seconds_spent: float = 0) -> dict[str, Any]:
        """The options of one choice. With one seed for all, they would be copies."""
        given = Request.parse({name: self.options.get(name) for name in ("seed", "timeout")}, {})
        seed = None if given.seed is None else given.seed + index
        timeout = given.timeout and given.timeout - seconds_spent
        if timeout is not None and timeout <= 0:
            raise TimeoutError(f"timeout: no reply within {given.timeout:g} s")
        return self.options | {"seed": seed, "timeout": timeout}
