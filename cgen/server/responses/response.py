"""Replies and events as a Response and its stream."""

import bisect
import itertools
import time
import uuid
from collections.abc import Callable, Iterator

from cgen.core.reply import Reply
from cgen.server.blocks import Block, BlockWriter, Json
from cgen.server.custom_tools import custom_input
from cgen.server.failure import CONTEXT_CODE, Failure
from cgen.server.responses.tools import Tools

# For each type of item: how its id begins, the events of its text, and the key that holds that text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseWriter(BlockWriter):
    def __init__(self, settings: Json, tools: Tools, keep: Callable[[Json], None]) -> None:
        super().__init__()
        self._id, self._tools, self._keep = uuid.uuid4().hex, tools, keep
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())}
        blank: Json = {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._begun = head | blank | settings
        self._numbers = itertools.count()

    def finished(self, reply: Reply) -> Json:
        is_cut = reply.finish_reason == "length"
        response = self._begun | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": _usage(reply),
        }
        self._keep(response)
        return response

    def failure(self, failure: Failure) -> bytes:
        """OpenAI's client raises on the first event's `error`, and other clients read only the second."""
        error = failure.body["error"]
        code = "invalid_prompt" if failure.status < 500 else "server_error"
        if failure.code in (CONTEXT_CODE, "rate_limit_exceeded"):
            code = failure.code
        failed = self._begun | {"status": "failed", "error": {"code": code, "message": str(failure)}}
        first = error | {"type": "error", "sequence_number": next(self._numbers), "error": error}
        return self.encode([first, self._event("failed", response=failed)])

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._begun)
        yield self.idle()

    def idle(self) -> Json:
        return self._event("in_progress", response=self._begun)

    def open(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def delta(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", "delta", text)

    def close(self, block: Block) -> Iterator[Json]:
        yield self._text_event(block, "done", _ITEMS[self._type(block)][2], block.text)
        if not block.call:
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end(self, reply: Reply) -> Iterator[Json]:
        response = self.finished(reply)
        yield self._event(response["status"], response=response)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, block: Block, step: str, key: str, text: str) -> Json:
        kind = self._type(block)
        fields: Json = {key: custom_input(text) if kind == "custom_tool_call" else text}
        fields |= {"logprobs": []} if kind == "message" else {}
        return self._event(f"{_ITEMS[kind][1]}.{step}", **self._place(block), **fields)

    def _type(self, block: Block) -> str:
        if block.call:
            return "custom_tool_call" if block.call.function.name in self._tools.custom else "function_call"
        return "reasoning" if block.kind == "reasoning" else "message"

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self._id}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _item(self, block: Block, is_done: bool = True) -> Json:
        kind, status = self._type(block), "incomplete" if block.is_cut else "completed" if is_done else "in_progress"
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if not block.call:
            extra: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
            return item | extra | {"content": [_part(block)] if is_done else []}
        text = custom_input(block.text) if is_done and kind == "custom_tool_call" else block.text
        return item | self._tools.address(block.call.function.name) | {"call_id": block.call.id, _ITEMS[kind][2]: text}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": _num_reasoning_tokens(reply)},
        "total_tokens": reply.usage.total_tokens,
    }


def _num_reasoning_tokens(reply: Reply) -> int:
    """Those up to the end of the reasoning's text, which comes first."""
    if not reply.reasoning:
        return 0
    end = len(reply.text[: max(reply.text.find(reply.reasoning), 0) + len(reply.reasoning)].encode())
    return bisect.bisect_left([0, *itertools.accumulate(len(token.bytes) for token in reply.tokens[:-1])], end)
