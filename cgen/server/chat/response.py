"""Replies and events in OpenAI's JSON."""

import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from cgen.core.reply import Logprob, Reply
from cgen.server.custom_tools import custom_input
from cgen.server.encoding import stream_event
from cgen.server.failure import Failure
from cgen_grammars import Event, ToolCall

END_OF_STREAM = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Completion:
    """Gives one request's choices whole or as chunks."""

    def __init__(self, model: str, n: int, include_usage: bool, custom_names: set[str]) -> None:
        self._n, self._include_usage, self._custom_names = n, include_usage, custom_names
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._num_calls: dict[int, int] = {}  # for each choice that has begun
        self._replies: dict[int, Reply] = {}

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        choices = [
            {"index": index, "message": self._message(reply), **_ending(reply)} for index, reply in enumerate(replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(replies)}

    def chunk(self, index: int, item: Event | Reply | None) -> bytes:
        if item is None:  # on a choice that has not ended
            index = min(set(range(self._n)) - self._replies.keys())
        data = b"".join(map(stream_event, self._chunks(index, item)))
        return data + END_OF_STREAM if len(self._replies) == self._n else data

    def failure(self, failure: Failure) -> bytes:
        return stream_event(failure.body) + END_OF_STREAM

    def _message(self, reply: Reply) -> dict[str, Any]:
        calls = {"tool_calls": list(map(self._call, reply.tool_calls))} if reply.tool_calls else {}
        return reply.message | calls | {"refusal": None}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        name, arguments = call.function.name, call.function.arguments
        if name in self._custom_names:
            return {"id": call.id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
        return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _chunks(self, index: int, item: Event | Reply | None) -> Iterator[dict[str, Any]]:
        if index not in self._num_calls:
            self._num_calls[index] = 0
            yield self._delta(index, {"role": "assistant"})
        if item is None:
            yield self._delta(index, {})
        elif isinstance(item, Reply):
            self._replies[index] = item
            yield self._delta(index, {}, **_ending(item))
            if self._include_usage and len(self._replies) == self._n:
                yield self._chunk([]) | {"usage": _usage(list(self._replies.values()))}
        elif item.tool_call:
            yield self._delta(index, {"tool_calls": [{"index": self._num_calls[index], **self._call(item.tool_call)}]})
            self._num_calls[index] += 1
        else:
            yield self._delta(index, {"reasoning_content" if item.kind == "reasoning" else "content": item.text})

    def _delta(self, index: int, delta: dict[str, Any], **ending: Any) -> dict[str, Any]:
        return self._chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **ending}])

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def _usage(replies: list[Reply]) -> dict[str, Any]:
    usages = [reply.usage for reply in replies]
    num_prompt, num_written = usages[0].prompt_tokens, sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": num_prompt,
        "completion_tokens": num_written,
        "total_tokens": num_prompt + num_written,
        "prompt_tokens_details": {"cached_tokens": min(usage.cached_tokens for usage in usages)},
    }


def _ending(reply: Reply) -> dict[str, Any]:
    if reply.logprobs is None:
        return {"logprobs": None, "finish_reason": reply.finish_reason}
    tokens = [partial(_token, token) for token in reply.logprobs]  # megabytes, so built only as they are encoded
    return {"logprobs": {"content": tokens, "refusal": None}, "finish_reason": reply.finish_reason}


def _token(token: Logprob) -> dict[str, Any]:
    return _logprob(token) | {"top_logprobs": list(map(_logprob, token.top_logprobs))}


def _logprob(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": max(entry.logprob, _LOWEST_LOGPROB), "bytes": entry.bytes}
