"""The baseline: calls taken out of unconstrained text with a regular expression and a JSON reader."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import json_repair

from cgen_grammars import catalog

Call = dict[str, Any]  # name, arguments


@dataclass(frozen=True)
class Format:
    opener: str
    closer: str
    arguments_key: str = "arguments"
    is_list: bool = False


_LLAMA3 = Format("", "", "parameters")
FORMATS = {
    "smollm2": Format("<tool_call>", "</tool_call>", is_list=True),
    "hermes": Format("<tool_call>", "</tool_call>"),
    "llama3_json": _LLAMA3,
    "llama3_builtin": _LLAMA3,
}


def extract(text: str, dialect: str, tools: list[dict[str, Any]], repair: bool = False) -> list[Call] | None:
    """The calls in `text`: empty for plain prose, None if one was attempted and cannot be read."""
    if dialect not in FORMATS:  # no regular expression of ours would beat the dialect's own parser
        parsed = catalog.find(dialect).parse(text, tools)
        return None if parsed.errors else calls_of(parsed.tool_calls)
    read: Callable[[str], Any] = json_repair.loads if repair else json.loads
    try:
        values = [read(body) for body in _bodies(text.rpartition("</think>")[2], FORMATS[dialect])]
        return [_call(item, read) for value in values for item in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError):
        return None


def calls_of(tool_calls: list[Any]) -> list[Call]:
    return [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in tool_calls]


def _bodies(text: str, form: Format) -> list[str]:
    if form.opener:
        opener, closer = re.escape(form.opener), re.escape(form.closer)
        if bodies := re.findall(rf"{opener}(.*?)(?:{closer}|(?={opener})|\Z)", text, re.DOTALL):
            return bodies
    # Without markers, JSON that starts like a call is one: alone, fenced, or several between semicolons.
    bare = re.fullmatch(
        r'\s*(?:<\|python_tag\|>|```\w*)?\s*(\[?\s*\{\s*"(?:name|type)".*?)(?:```)?\s*', text, re.DOTALL
    )
    return re.split(r'(?<=\})\s*;\s*(?=\{\s*")', bare[1]) if bare else []


def _call(value: Any, read: Callable[[str], Any]) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = read(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return {"name": value["name"], "arguments": arguments}
