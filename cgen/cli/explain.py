"""A reply's whole journey in colour: the prompt, each token's origin, and the parsed calls."""

import codecs
import itertools

from rich.console import Console
from rich.text import Text

from cgen.cli.terminal import printable
from cgen.core.reply import Reply
from cgen_grammars import Prompt

# The brackets stand in for the colours where there are none.
MARKS = {"forced": ("cyan", "«", "»"), "drafted": ("green", "‹", "›"), "sampled": ("bold yellow", "", "")}


def explain(prompt: Prompt, reply: Reply, to_stderr: bool) -> None:
    console = Console(soft_wrap=True, stderr=to_stderr)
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


def _marked(console: Console, text: str, origin: str) -> Text:
    style, before, after = MARKS[origin]
    return Text(text if console.color_system and not console.no_color else before + text + after, style=style)
