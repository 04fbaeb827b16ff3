"""Answer one request of any protocol, for as long as its client listens."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cgen.core.reply import Reply
from cgen.server.access import Access
from cgen.server.backend import Backend
from cgen.server.body import json_body
from cgen.server.choices import follow_choices
from cgen.server.encoding import json_response
from cgen.server.failure import Failure
from cgen.server.fields import Fields
from cgen.server.metrics import Metrics
from cgen.server.models import Models
from cgen.server.query import Query
from cgen_grammars import Event

T = TypeVar("T")
CLIENT_LEFT = 499
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@dataclass(frozen=True)
class Endpoint:
    """Plain ASGI, because a stream's status is known only at its first event, and a client may leave before that."""

    engine: Backend
    models: Models
    access: Access
    metrics: Metrics
    max_body_bytes: int
    fields: type[Fields]
    translate: Callable[[Any, str], Query]  # of those fields, and the model's name
    error_body: Callable[[Failure], dict[str, Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, query = time.perf_counter(), CLIENT_LEFT, None
        request, output = Request(scope, receive), _Output(scope, receive, send)
        try:
            cache_scope = await self.access.check(request)
            async with json_body(request, self.max_body_bytes) as (body, is_large):
                query = await _build(partial(self._read, body, cache_scope), is_large)
                await self._answer(query, output)
            status = 200
        except Exception as error:
            has_left, names = isinstance(error, ClientDisconnect | ConnectionError), query.field_names if query else {}
            failure = None if has_left else Failure.of(error, self.engine.max_context, names)
            _drop_frames(error)
            if failure:
                status = failure.status
                if query and output.has_begun:
                    await output.write(query.writer.failure(failure), more=False)
                else:
                    await output.respond(failure.response(self.error_body(failure)))
        finally:
            self.metrics.count_request(status, time.perf_counter() - start)

    def _read(self, body: dict[str, Any], cache_scope: str | None) -> Query:
        fields = self.fields.parse(body, cache_scope)
        return self.translate(fields, self.models.find(fields.model))

    async def _answer(self, query: Query, output: "_Output") -> None:
        replies: dict[int, Reply] = {}
        async with contextlib.aclosing(follow_choices(self.engine, query, output.receive)) as items:
            async for index, item in items:
                if isinstance(item, Reply):
                    replies[index] = item
                    self.metrics.count_reply(item)
                if query.stream:
                    chunk = await _build(partial(query.writer.chunk, index, item), _has_logprobs(item))
                    await output.write(chunk, more=len(replies) < query.n)
        if not query.stream:
            in_order = [replies[index] for index in range(query.n)]
            response = await _build(lambda: json_response(query.writer.whole(in_order)), _has_logprobs(replies[0]))
            await output.respond(response)


@dataclass(frozen=True)
class CountEndpoint(Endpoint):
    """Counts a request's prompt. That takes no place in the engine's queue, so counts go one at a time."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def _answer(self, query: Query, output: "_Output") -> None:
        async with self.turn:
            prompt = await run_in_threadpool(self.engine.render, query.messages, query.tools, **query.options_of(0))
        await output.respond(json_response({"input_tokens": len(prompt.token_ids)}))


@dataclass
class _Output:
    """A whole response, or an event stream whose headers wait for its first event."""

    scope: Scope
    receive: Receive
    send: Send
    has_begun: bool = False

    async def write(self, data: bytes, more: bool) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self.send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def respond(self, response: Response) -> None:
        await response(self.scope, self.receive, self.send)


def _drop_frames(error: BaseException | None) -> None:
    """They hold the request and the error itself, so megabytes would wait for a full collection, which is rare."""
    while error:
        error.__traceback__, error = None, error.__context__


def _has_logprobs(item: Event | Reply | None) -> bool:
    return isinstance(item, Reply) and bool(item.logprobs)


async def _build(make: Callable[[], T], is_large: bool) -> T:
    """Megabytes of JSON would hold up the event loop; the usual few bytes are not worth a thread."""
    return await run_in_threadpool(make) if is_large else make()
