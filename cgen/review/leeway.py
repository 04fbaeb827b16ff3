"""Schemas with room to break their rules. Under `minimum: 100`, a mask would turn the 5 that a model means into 510."""

import difflib
import enum
import json
from dataclasses import replace
from typing import Any

from cgen.review.quotes import strings_in
from cgen_grammars import Tool, Turn
from cgen_grammars.cache import cached
from cgen_grammars.schema.budget import budget

_BOUNDS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_DROPPED = {"multipleOf", "minLength", "minItems"}.union(*_BOUNDS)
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
    looser = {tool: text for tool in turn.callable_tools if (text := _loosened_text(tool.schema_text, leeway.value))}
    tools = (Tool(tool.name, "", json.loads(looser[tool])) if tool in looser else tool for tool in turn.tools)
    return replace(turn, tools=tuple(tools)) if looser else turn


def is_near_miss(tool: Tool, arguments: str, fault: str) -> bool:
    """Whether the value at fault is like a word of an enum, to which the mask may then steer it."""
    if "fails 'enum'" not in fault:
        return False
    objects: list[dict[str, Any]] = []
    json.loads(tool.schema_text, object_hook=objects.append)
    enums = [each["enum"] for each in objects if isinstance(each.get("enum"), list)]
    known = [word.casefold() for words in enums for word in words if isinstance(word, str)]
    meant = next((text for text in map(json.loads, strings_in(arguments)) if f"{text!r} is not" in fault), None)
    return meant is not None and bool(difflib.get_close_matches(meant.casefold(), known, n=1))


@cached
def _loosened_text(text: str, leeway: int) -> str | None:
    schema = json.loads(text)
    return None if (looser := _loosen(schema, leeway)) == schema else json.dumps(looser)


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
