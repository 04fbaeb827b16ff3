"""OpenAI and MCP tools, Python functions and pydantic models, brought to one shape."""

import itertools
import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import cachetools

from cgen_grammars.errors import RequestError
from cgen_grammars.json_input import given_fields, given_text, json_text

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
_CACHED_CHARACTERS = 16_000_000
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool that the model may call. Hashed by identity, which the grammar and prompt caches key on."""

    name: str
    description: str
    parameters: dict[str, Any]  # the JSON Schema as the user gave it; never mutated
    # OpenAI's `function` object as given: templates print it, so its keys and their order reach the model.
    declaration: dict[str, Any] | None = field(default=None, repr=False)


def prepare_tools(tools: Iterable[Any] | None) -> tuple[Tool, ...]:
    """Check tools given in any accepted form. A tool seen before comes back as the same object."""
    if tools is None:
        return ()
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise RequestError(f"tools: must be a list of tools, not {type(tools).__name__}")
    given = list(itertools.islice(tools, MAX_TOOLS + 1))
    if len(given) > MAX_TOOLS:
        raise RequestError(f"tools: a request can have at most {MAX_TOOLS} tools")
    prepared: dict[str, Tool] = {}
    for index, source in enumerate(given):
        tool = _prepare(source, f"tools[{index}]")
        if tool.name in prepared:
            raise RequestError(f"tools[{index}]: two tools are named {tool.name!r}; give each its own name")
        prepared[tool.name] = tool
    return tuple(prepared.values())


def _prepare(source: Any, where: str) -> Tool:
    if isinstance(source, Tool):
        _check(vars(source), where)
        return source
    if callable(source):
        from cgen_grammars.tools.signature import declare  # loads pydantic

        source = declare(source)
    declaration = _declaration(source, where)
    name = _check(declaration, where)
    return _interned(json_text(declaration, f"tool {name!r}"))[0]


def _declaration(source: Any, where: str) -> dict[str, Any]:
    is_mcp_object = hasattr(source, "inputSchema") and hasattr(source, "__dict__")
    fields = given_fields(vars(source) if is_mcp_object else source, where)
    if fields.get("type", "function") != "function":
        raise RequestError(f"{where}.type: only function tools are supported, not {fields['type']!r}")
    if "function" in fields:
        return given_fields(fields["function"], f"{where}.function")
    declaration: dict[str, Any] = {key: fields[key] for key in ("name", "description") if key in fields}
    schema_key = next((key for key in _SCHEMA_KEYS if key in fields), None)
    return declaration | {"parameters": fields[schema_key]} if schema_key else declaration


def _check(declaration: Mapping[str, Any], where: str) -> str:
    """The name of a declaration whose fields are sound."""
    name = _check_name(declaration.get("name"), where)
    if not isinstance(declaration.get("description", ""), str):
        raise RequestError(f"tool {name!r}: description must be a string")
    if not isinstance(declaration.get("parameters", {}), Mapping):
        raise RequestError(f"tool {name!r}: parameters must be a JSON Schema object")
    return name


def _check_name(name: Any, where: str) -> str:
    if name is None:
        raise RequestError(f"{where}.name: a tool needs a name")
    text = given_text(name, f"{where}.name")
    if not 0 < len(text) <= MAX_NAME_LENGTH or not text.isprintable() or text != text.strip():
        raise RequestError(
            f"{where}.name: {text[:MAX_NAME_LENGTH]!r} must be 1 to {MAX_NAME_LENGTH} printable characters, "
            "with no space at either end"
        )
    return text


@cachetools.cached(cachetools.LRUCache(_CACHED_CHARACTERS, getsizeof=lambda entry: entry[1]), lock=threading.Lock())
def _interned(text: str) -> tuple[Tool, int]:
    """The one Tool for a declaration's JSON text, and its size in the cache."""
    declaration = json.loads(text)
    tool = Tool(declaration["name"], declaration.get("description", ""), declaration.get("parameters", {}), declaration)
    return tool, max(len(text), 1000)  # a small tool's objects outweigh its text
