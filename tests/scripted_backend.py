"""An engine for the server. The prompt, the mask and the parser are real, and the model's words come from a script."""

import asyncio
import dataclasses

import scripted
from cgen.core.request import Request
from cgen_grammars import Event, Prompter


class ScriptedBackend:
    model, max_context, load, is_closed = "scripted", 8192, None, False

    def __init__(self, tokenizer, template):
        self._prompter = Prompter(tokenizer, template)
        self.will_write("Hello.")

    def will_write(self, text, *, pause=0, error=None, dialect="hermes", reasoning="optional"):
        """`pause` comes before each event, and `error` in place of the reply."""
        self._script = text, dialect, reasoning
        self._pause, self._error = pause, error

    def render(self, messages, tools=None, **options):
        self.request = Request.parse(options, {})
        self.prompt = self.request.render(self._prompter, messages, tools)
        return self.prompt

    async def agenerate(self, messages, tools=None, **options):
        prompt, (text, dialect, reasoning) = self.render(messages, tools, **options), self._script
        reply = scripted.play(lambda *_: text, tools, "", dialect, reasoning, **options)
        num_prompt = len(prompt.token_ids)
        counts = {"prompt_tokens": num_prompt, "total_tokens": num_prompt + reply.usage.completion_tokens}
        return dataclasses.replace(reply, usage=dataclasses.replace(reply.usage, **counts, cached_tokens=3))

    async def astream(self, messages, tools=None, **options):
        reply = await self.agenerate(messages, tools, **options)
        runs = {"reasoning": reply.reasoning, "text": reply.content}
        events = [Event(kind, piece) for kind, text in runs.items() if text for piece in (text[:2], text[2:])]
        for event in events + [Event("call_end", tool_call=call) for call in reply.tool_calls]:
            await asyncio.sleep(self._pause)
            yield event
        if self._error:
            raise self._error
        yield reply
