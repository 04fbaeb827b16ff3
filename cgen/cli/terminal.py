"""Replies on a terminal, as they stream."""

import re
import sys
from collections.abc import Iterable

from cgen.core.reply import Reply
from cgen_grammars import Event, ToolCall


def print_stream(items: Iterable[Event | Reply]) -> Reply:
    """Text and calls go to standard output, one call a line; reasoning goes to standard error."""
    open_line = None  # the stream whose last line has no end yet
    for item in items:
        stream = {"text": sys.stdout, "reasoning": sys.stderr}.get(item.kind)
        if open_line and open_line is not stream:
            print(file=open_line)
        open_line = stream
        if isinstance(item, Event) and item.tool_call:
            print(call_line(item.tool_call), flush=True)
        elif stream:
            print(printable(item.text), end="", file=stream, flush=True)
    assert isinstance(item, Reply)
    return item


def call_line(call: ToolCall) -> str:
    return printable(f"{call.function.name}({call.function.arguments})")


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)
