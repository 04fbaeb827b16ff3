"""Calls to the text that a model would write."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from cgen_grammars.errors import RequestError
from cgen_grammars.schema.validate import load
from cgen_grammars.syntax import JSON
from cgen_grammars.syntax.declaration import Declaration
from cgen_grammars.syntax.slots import fill
from cgen_grammars.text.parser import Parser
from cgen_grammars.tools import Tool
from cgen_grammars.turn import Turn


def render(dialect: Declaration, calls: Iterable[Mapping[str, Any]], tools: tuple[Tool, ...]) -> str:
    form = dialect.form
    known = {tool.name: tool for tool in tools}
    texts = []
    for index, call in enumerate(calls):
        name, arguments = _unpack(call, index)
        tool = known.get(name) or Tool(name, "", {"type": "object"})
        try:
            spelled = form.spell(name)
            text = fill(form.head, spelled, index) + form.syntax.write(arguments) + fill(form.tail, spelled, index)
            _require_round_trip(dialect, form.open + text + form.close, tool, arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"calls[{index}]: {dialect.name} cannot spell this call of {name!r}: {error}") from error
        texts.append(text)
    if dialect.max_calls and len(texts) > dialect.max_calls:
        raise RequestError(f"calls: {dialect.name} has one call a turn, not {len(texts)}")
    return form.open + form.separator.join(texts) + form.close if texts else ""


def _unpack(call: Any, index: int) -> tuple[str, dict[str, Any]]:
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise RequestError(f'calls[{index}]: expected {{"name": ..., "arguments": ...}}, not {call!r:.80}')
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = load(arguments)
        except ValueError as error:
            raise RequestError(f"calls[{index}].arguments: not JSON: {error}") from error
    if not isinstance(arguments, Mapping):
        raise RequestError(f"calls[{index}].arguments: expected an object, not {arguments!r:.80}")
    return call["name"], dict(arguments)


def _require_round_trip(dialect: Declaration, text: str, tool: Tool, arguments: dict[str, Any]) -> None:
    """Raw formats have no escapes. Reading the text back finds every value that they would change."""
    parser = Parser(dialect, Turn((tool,)), validate=False)
    events = [event for event in parser.feed(text) + parser.finish() if event.kind != "arguments"]
    if [event.kind for event in events] != ["call_start", "call_end"] or events[0].text != tool.name:
        raise ValueError("its name, a key or a value holds one of the format's delimiters")
    if events[1].text != JSON.write(arguments):
        read = json.loads(events[1].text)
        key = next(
            (key for key in arguments if key not in read or JSON.write(read[key]) != JSON.write(arguments[key])), None
        )
        raise ValueError(f"the argument {key!r} would be read back as another value")
