"""Replies and events in OpenAI's JSON."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from cgen.core.reply import Logprob, Reply
from cgen_grammars import Event

END_OF_STREAM = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Completion:
    """Collects one request's choices, and gives them whole or as chunks."""

    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._num_calls: dict[int, int] = {}  # for each choice that has begun
        self.replies: dict[int, Reply] = {}

    def whole(self) -> dict[str, Any]:
        choices = [
            {"index": index, "message": reply.message | {"refusal": None}, **_ending(reply)}
            for index, reply in sorted(self.replies.items())
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, item: Event | Reply) -> Iterator[dict[str, Any]]:
        if index not in self._num_calls:
            self._num_calls[index] = 0
            yield self._delta(index, {"role": "assistant"})
        if isinstance(item, Reply):
            yield self._delta(index, {}, **_ending(item))
        elif item.tool_call:
            yield self._delta(index, {"tool_calls": [{"index": self._num_calls[index], **asdict(item.tool_call)}]})
            self._num_calls[index] += 1
        else:
            yield self._delta(index, {"reasoning_content" if item.kind == "reasoning" else "content": item.text})

    def usage_chunk(self) -> dict[str, Any]:
        return self._chunk([]) | {"usage": self._usage()}

    def _delta(self, index: int, delta: dict[str, Any], **ending: Any) -> dict[str, Any]:
        return self._chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **ending}])

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _usage(self) -> dict[str, Any]:
        usages = [reply.usage for reply in self.replies.values()]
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
