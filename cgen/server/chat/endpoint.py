"""Answer one chat request, for as long as its client listens."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from cgen.core.reply import Reply
from cgen.server.access import Access
from cgen.server.backend import Backend
from cgen.server.body import json_body
from cgen.server.chat.choices import follow_choices
from cgen.server.chat.request import Chat
from cgen.server.chat.response import END_OF_STREAM, Completion
from cgen.server.encoding import json_response, stream_event
from cgen.server.failure import Failure
from cgen.server.metrics import Metrics
from cgen_grammars import Event

T = TypeVar("T")
CLIENT_LEFT = 499
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@dataclass(frozen=True)
class ChatEndpoint:
    """Plain ASGI, because a stream's status is known only at its first event, and a client may leave before that."""

    engine: Backend
    name: str
    check_model: Callable[[str], None]
    access: Access
    metrics: Metrics
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), CLIENT_LEFT
        request, output = Request(scope, receive), _Output(scope, receive, send)
        try:
            cache_scope = await self.access.check(request)
            async with json_body(request, self.max_body_bytes) as body:
                await self._answer(Chat.parse(body, cache_scope), output)
            status = 200
        except Exception as error:
            failure = None if isinstance(error, ClientDisconnect | ConnectionError) else Failure.of(error)
            _drop_frames(error)
            if failure:
                status = failure.status
                await output.fail(failure)
        finally:
            self.metrics.count_request(status, time.perf_counter() - start)

    async def _answer(self, chat: Chat, output: "_Output") -> None:
        self.check_model(chat.model)
        completion = Completion(self.name)
        async with contextlib.aclosing(follow_choices(self.engine, chat, output.receive)) as items:
            async for index, item in items:
                if isinstance(item, Reply):
                    completion.replies[index] = item
                    self.metrics.count_reply(item)
                if chat.stream:
                    events = map(stream_event, completion.chunks(index, item))
                    await output.write(await _build(partial(b"".join, events), _has_logprobs(item)))
        if chat.stream:
            await output.end(stream_event(completion.usage_chunk()) if chat.stream_options.include_usage else b"")
        else:
            response = await _build(lambda: json_response(completion.whole()), _has_logprobs(completion.replies[0]))
            await response(output.scope, output.receive, output.send)


@dataclass
class _Output:
    """An event stream whose headers wait for its first event."""

    scope: Scope
    receive: Receive
    send: Send
    has_begun: bool = False

    async def write(self, data: bytes, more: bool = True) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self.send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def end(self, data: bytes) -> None:
        await self.write(data + END_OF_STREAM, more=False)

    async def fail(self, failure: Failure) -> None:
        if self.has_begun:
            await self.end(stream_event(failure.body))
        else:
            await failure.response()(self.scope, self.receive, self.send)


def _drop_frames(error: BaseException | None) -> None:
    """They hold the request and the error itself, so megabytes would wait for a full collection, which is rare."""
    while error:
        error.__traceback__, error = None, error.__context__


def _has_logprobs(item: Event | Reply) -> bool:
    return isinstance(item, Reply) and bool(item.logprobs)


async def _build(make: Callable[[], T], is_large: bool) -> T:
    """Megabytes of JSON would hold up the event loop; the usual few bytes are not worth a thread."""
    return await run_in_threadpool(make) if is_large else make()
