"""Replies on a terminal: as they stream, or the whole journey in colour."""

import codecs
import itertools
import re
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from cgen.core.reply import Reply
from cgen_grammars import Event, Prompt, ToolCall

# The brackets stand in for the colours where there are none.
MARKS = {"forced": ("cyan", "«", "»"), "drafted": ("green", "‹", "›"), "sampled": ("bold yellow", "", "")}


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


def explain(console: Console, prompt: Prompt, reply: Reply) -> None:
    console.rule(f"Prompt: {len(prompt.token_ids)} tokens, dialect {prompt.dialect.name}")
    console.print(Text(printable(prompt.text), style="dim"))

    console.rule(f"Raw text: {reply.usage.completion_tokens} tokens in {reply.stats.forward_passes + 1} passes")
    decoder, raw = codecs.getincrementaldecoder("utf-8")("replace"), Text()
    for origin, tokens in itertools.groupby(reply.tokens, key=lambda token: token.origin):
        raw += _marked(console, printable(decoder.decode(b"".join(token.bytes for token in tokens))), origin)
    console.print(raw)
    console.print(
        Text("  ").join(_marked(console, f"{getattr(reply.stats, origin)} {origin}", origin) for origin in MARKS)
    )

    console.rule(f"Parsed: finish_reason {reply.finish_reason}")
    for label, text in [("reasoning", reply.reasoning), ("content", reply.content)]:
        if text:
            console.print(Text.assemble((f"{label}: ", "bold"), printable(text)))
    for call in reply.tool_calls:
        console.print(
            Text.assemble((printable(call.function.name), "bold magenta"), " ", printable(call.function.arguments))
        )


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _marked(console: Console, text: str, origin: str) -> Text:
    style, before, after = MARKS[origin]
    return Text(text if console.color_system and not console.no_color else before + text + after, style=style)
