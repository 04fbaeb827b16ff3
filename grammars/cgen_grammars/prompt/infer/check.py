"""Hold a dialect to the turns that a template writes."""

import difflib
import json
import re
from typing import Any

from cgen_grammars.dialects import Dialect
from cgen_grammars.errors import RequestError
from cgen_grammars.prompt.infer.frame import KEY, NAME, ONE, TEXT, Frame
from cgen_grammars.syntax import Literals
from cgen_grammars.tools import prepare_tools

_VALUES = {"count": -12, "flag": False, "list": [{"a": "b c", "d": [1.5, 2]}, {"a": "é"}], "text": "1 < 2 & 3"}
_ITEM = {"type": "object", "properties": {"a": {"type": "string"}, "d": {"type": "array", "items": {"type": "number"}}}}
_PROPERTIES = {
    KEY: {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "list": {"type": "array", "items": _ITEM},
    "text": {"type": "string"},
    "whole": {"type": "integer"},
}
_TOOLS = [{"name": NAME, "parameters": {"type": "object", "properties": _PROPERTIES}}]


def first_fault(dialect: Dialect, frame: Frame, is_parallel: bool) -> str | None:
    """A turn of the template that the dialect reads as something else, or does not allow."""
    tools = prepare_tools(_TOOLS)
    if not _reads(dialect, frame.block(ONE), ONE):
        return frame.whole_call
    turns: list[list[dict[str, Any]]] = [[_VALUES], [{}, ONE] if is_parallel else [{}]]
    for calls in turns:
        text = frame.block(*calls)
        try:
            if text and not (_reads(dialect, text, *calls) and dialect.accepts(text, tools)):
                return text
        except RequestError:  # the format cannot spell such a tool
            return text
    text = TEXT.join((frame.answer.open, frame.answer.close)) if frame.answer else TEXT + frame.ending
    return None if dialect.parse(text, tools).content == TEXT and dialect.accepts(text, tools) else text


def likeness(dialect: Dialect, frame: Frame) -> float:
    """0 unless the dialect reads the template's call and nothing else; 1 if it also writes it that way."""
    text = frame.block(ONE)
    is_near = any(form.unmarked or form.trigger in text for form in dialect.forms)
    if not is_near or not _reads(dialect, text, ONE):
        return 0
    return difflib.SequenceMatcher(None, written(dialect, ONE).strip(), text.strip(), autojunk=False).ratio()


def is_carelessly_written(dialect: Dialect, frame: Frame) -> bool:
    """Whether the template writes the dialect but for its quotes and commas, so that no parser could read it."""
    syntax = dialect.form.syntax
    marks = [re.escape(quote.mark) for quote in syntax.quotes] if isinstance(syntax, Literals) else []
    bare = re.compile("|".join([*marks, r"""["',\s]"""])).sub
    arguments = ONE | {"whole": 7}
    text = frame.block(arguments)
    is_like = dialect.form.trigger in text and bare("", written(dialect, arguments)) == bare("", text)
    return is_like and not _reads(dialect, text, arguments)


def written(dialect: Dialect, arguments: dict[str, Any]) -> str:
    try:
        return dialect.render([{"name": NAME, "arguments": arguments}])
    except RequestError:  # a format that cannot spell a number
        return ""


def _reads(dialect: Dialect, text: str, *calls: dict[str, Any]) -> bool:
    parsed = dialect.parse(text, _TOOLS)
    return not parsed.content and [json.loads(call.function.arguments) for call in parsed.tool_calls] == list(calls)
