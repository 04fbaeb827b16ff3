"""An engine whose model says given turns, through the real grammar and parser."""

import asyncio
import json
from types import SimpleNamespace

import cgen
from cgen_grammars import Event
from scripted import play


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngine:
    """A turn is a text, or an error to raise. A prompt has one token for each character of its messages."""

    model, max_context = "scripted", 1000
    act, aact = cgen.Engine.act, cgen.Engine.aact

    def __init__(self, *turns):
        self.turns, self.prompts, self.options = list(turns), [], []

    def render(self, messages, tools, **_):
        return SimpleNamespace(token_ids="".join(message["content"] or "" for message in messages))

    def generate(self, messages, tools, **options):
        self.prompts.append(list(messages))
        self.options.append(options)
        if isinstance(turn := self.turns.pop(0), BaseException):
            raise turn
        return play(lambda *_: turn, tools, **options)

    async def agenerate(self, messages, tools, **options):
        await asyncio.sleep(0)
        return self.generate(messages, tools, **options)

    def stream(self, messages, tools, **options):
        reply = self.generate(messages, tools, **options)
        texts = [Event("text", reply.content)] if reply.content else []
        calls = [Event("call_end", tool_call=each) for each in reply.tool_calls]
        return (item for item in [*texts, *calls, reply])
