"""OpenAI and MCP tools, Python functions and pydantic models, brought to one shape."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llguidance import regex_to_lark

from cgen_grammars.cache import cached
from cgen_grammars.errors import RequestError
from cgen_grammars.json_input import given_fields, given_text, json_text

MAX_TOOLS = 1024
MAX_NAME_LENGTH = 256
CUSTOM_INPUT = "input"  # the one argument of a custom tool
LARK_KEYWORD = "x-lark"  # in the schema of a string
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool that the model may call. Hashed by identity. Caches key on `plain`, and only weakly."""

    name: str
    description: str
    parameters: dict[str, Any]  # the JSON Schema as the user gave it; never mutated
    # OpenAI's `function` object as given: templates print it, so its keys and their order reach the model.
    declaration: dict[str, Any] | None = field(default=None, repr=False)
    source: Any = field(default=None, repr=False)  # the function or model, whose own types a call must pass too
    _plain: "Tool | None" = field(default=None, repr=False)

    @property
    def plain(self) -> "Tool":
        """The tool without its `source`: the same object in every request that declares it."""
        return self._plain or self

    @functools.cached_property
    def schema_text(self) -> str:
        if self._plain:
            return self._plain.schema_text
        return json_text(self.parameters or {"properties": {}}, f"tool {self.name!r}")


def prepare_tools(tools: Iterable[Any] | None) -> tuple[Tool, ...]:
    """Check tools given in any accepted form. A declaration seen before gives the same `plain` tool."""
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

        plain = _prepare(declare(source), where)
        return replace(plain, source=source, _plain=plain)
    is_mcp_object = hasattr(source, "inputSchema") and hasattr(source, "__dict__")
    fields = given_fields(vars(source) if is_mcp_object else source, where)
    declaration, grammar = _custom(fields, where) if _is_custom(fields) else (_declaration(fields, where), None)
    name = _check(declaration, where)
    return _interned(json_text(declaration, f"tool {name!r}"), grammar)


def _is_custom(fields: Mapping[str, Any]) -> bool:
    """Whether this is OpenAI's tool of one free text. Anthropic gives the same type to a tool with a schema."""
    return fields.get("type") == "custom" and "input_schema" not in fields


def _custom(fields: dict[str, Any], where: str) -> tuple[dict[str, Any], str | None]:
    """A function of one string, and that string's Lark grammar. Not every template prints an unknown keyword."""
    fields = given_fields(fields.get("custom", fields), f"{where}.custom")
    text, grammar = {"type": "string"}, None
    form = given_fields(fields.get("format", {"type": "text"}), f"{where}.format")
    match form.get("grammar", form):
        case {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}:
            text["description"] = f"Must match this {syntax} grammar:\n{definition}"
            definition = given_text(definition, f"{where}.format")
            grammar = definition if syntax == "lark" else f"start: /{regex_to_lark(definition, '')}/"
        case _ if form.get("type") != "text":
            raise RequestError(f'{where}.format: use text, or a grammar with a definition in "lark" or "regex" syntax')
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    return _declaration(fields | {"type": "function", "parameters": parameters}, where), grammar


def _declaration(fields: dict[str, Any], where: str) -> dict[str, Any]:
    if fields.get("type", "function") not in ("function", "custom"):
        raise RequestError(f"{where}.type: only function and custom tools are supported, not {fields['type']!r}")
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
    if not 0 < len(text) <= MAX_NAME_LENGTH or not name.isprintable() or text != text.strip():
        raise RequestError(
            f"{where}.name: {text[:MAX_NAME_LENGTH]!r} must be 1 to {MAX_NAME_LENGTH} printable characters, "
            "with no space at either end"
        )
    return text


@cached
def _interned(text: str, grammar: str | None) -> Tool:
    """The one Tool for a declaration's JSON text, and for the grammar of a custom tool."""
    declaration = json.loads(text)
    parameters = declaration.get("parameters", {})
    if grammar is not None:
        parameters = parameters | {"properties": {CUSTOM_INPUT: {"type": "string", LARK_KEYWORD: grammar}}}
    tool = Tool(declaration["name"], declaration.get("description", ""), parameters, declaration)
    _ = tool.schema_text  # so that the cache weighs it
    return tool
