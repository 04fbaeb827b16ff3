"""Replies, events and errors in Anthropic's JSON."""

import json
import uuid
from collections.abc import Iterator

from cgen.core.reply import Reply
from cgen.server.blocks import Block, BlockWriter, Json
from cgen.server.failure import Failure

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call_end": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SIGNATURE = "cgen"  # some clients send back only thinking that has one; nothing checks it


def error_body(failure: Failure) -> Json:
    error = {"type": _ERROR_TYPES.get(failure.status, "invalid_request_error"), "message": str(failure)}
    return {"type": "error", "error": error}


class MessageWriter(BlockWriter):
    def __init__(self, model: str, stops: list[str]) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._stops = stops

    def finished(self, reply: Reply) -> Json:
        return self._head | {"content": list(map(_content, self.blocks)), **self._ending(reply), "usage": _usage(reply)}

    def failure(self, failure: Failure) -> bytes:
        return self.encode([error_body(failure)])

    def begin(self) -> Iterator[Json]:
        """The counts come with the reply, in `message_delta`."""
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {
            "type": "message_start",
            "message": self._head | blank | {"usage": {"input_tokens": 0, "output_tokens": 0}},
        }

    def idle(self) -> Json:
        return {"type": "ping"}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def delta(self, block: Block, text: str) -> Json:
        return _delta(block, *_DELTAS[block.kind], text)

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, reply: Reply) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def _ending(self, reply: Reply) -> Json:
        """A stop sequence is cut from the content, but stays in the text that was written."""
        written = reply.text.replace(reply.reasoning or "", "", 1) if reply.finish_reason == "stop" else ""
        stop = min((stop for stop in self._stops if stop in written), key=written.find, default=None)
        return {"stop_reason": "stop_sequence" if stop else _STOP_REASONS[reply.finish_reason], "stop_sequence": stop}


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content(block: Block) -> Json:
    text = block.text
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": json.loads(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    return {"type": "text", "text": text}


def _usage(reply: Reply) -> Json:
    """Anthropic's `input_tokens` leave out the cached ones."""
    return {
        "input_tokens": reply.usage.prompt_tokens - reply.usage.cached_tokens,
        "cache_read_input_tokens": reply.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.usage.completion_tokens,
    }
