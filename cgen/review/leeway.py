"""Schemas with room to break their rules. Under `minimum: 100`, a mask would turn the 5 that a model means into 510."""

import difflib
import enum
import json
from dataclasses import replace
from typing import Any

from cgen_grammars import Tool, Turn
from cgen_grammars.cache import cached
from cgen_grammars.schema.budget import budget
from cgen_grammars.schema.schema import Schema
from cgen_grammars.schema.validate import find_fault

_BOUNDS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_DROPPED = {"multipleOf", "minLength", "minItems"}.union(*_BOUNDS)
# Not every subschema: under `not` or `if`, a looser one would make the whole stricter.
_INNER = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_INNER_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# A value that the schema bounds stays bounded, so that a weak model cannot write on and on.
_SPARE_CHARACTERS, _SPARE_ITEMS, _SPARE_DIGITS = 24, 8, 6


class Leeway(enum.IntEnum):
    """The rules that the mask leaves to the check. Types, keys and formats are always masked."""

    NONE = 0
    SIZES = 1  # ranges, lengths and counts: no other spelling would mend such a value
    VALUES = 2  # enums of strings and patterns too


def loosened(turn: Turn, leeway: Leeway) -> Turn:
    """The turn to mask by. It is the same object if nothing is left to the check."""
    if not leeway:
        return turn
    with budget():
        for tool in turn.callable_tools:
            turn.schemas[tool.name].require_satisfiable()  # the looser schema would not tell
    looser = {tool: _loosened_tool(tool.name, tool.schema_text, leeway.value) for tool in turn.callable_tools}
    return replace(turn, tools=tuple(looser.get(tool) or tool for tool in turn.tools)) if any(looser.values()) else turn


def is_near_miss(schema: Schema, arguments: str) -> bool:
    """Whether the value at fault is like a word of its enum, to which the mask may then steer it."""
    fault = find_fault(schema.document, arguments)
    if not fault or fault.keyword != "enum" or not isinstance(fault.value, str):
        return False
    words = [word.casefold() for word in fault.rule if isinstance(word, str)]
    return bool(difflib.get_close_matches(fault.value.casefold(), words, n=1))


@cached
def _loosened_tool(name: str, text: str, leeway: int) -> Tool | None:
    schema = json.loads(text)
    return None if (looser := _loosen(schema, leeway)) == schema else Tool(name, "", looser)


def _loosen(schema: Any, leeway: int) -> Any:
    if isinstance(schema, list):
        return [_loosen(each, leeway) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {keyword: value for keyword, value in schema.items() if keyword not in _DROPPED}
    result |= {keyword: _loosen(schema[keyword], leeway) for keyword in _INNER if keyword in schema}
    for keyword in _INNER_BY_NAME:
        if isinstance(named := schema.get(keyword), dict):
            result[keyword] = {name: _loosen(each, leeway) for name, each in named.items()}
    bounds = [[schema[keyword] for keyword in side & schema.keys() if _is_number(schema[keyword])] for side in _BOUNDS]
    if all(bounds):
        limit = 10 ** (len(str(int(max(map(abs, bounds[0] + bounds[1]))))) + _SPARE_DIGITS)
        result |= {"minimum": -limit, "maximum": limit}
    for keyword, spare in (("maxLength", _SPARE_CHARACTERS), ("maxItems", _SPARE_ITEMS)):
        if _is_number(schema.get(keyword)):
            result[keyword] += spare
    if leeway == Leeway.VALUES:
        options = schema.get("enum") or []
        words = [option for option in options if isinstance(option, str)]
        if len(words) > 1 and len(words) + (None in options) == len(options):
            del result["enum"]
            result.setdefault("type", ["string", "null"] if None in options else "string")
            result["maxLength"] = max(map(len, words)) + _SPARE_CHARACTERS
        if schema.get("pattern") and "anyOf" not in schema:
            result["anyOf"] = [{"pattern": result.pop("pattern")}, {"maxLength": _SPARE_CHARACTERS}]
    return result


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
