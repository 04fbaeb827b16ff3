"""Run a request's `n` choices side by side."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from cgen.core.reply import Reply
from cgen.server.backend import Backend
from cgen.server.query import Query
from cgen_grammars import Event

HEARTBEAT_SECONDS = 3  # clients and proxies end a stream that stays silent
Entry = tuple[int, Event | Reply | None]


async def follow_choices(engine: Backend, query: Query, receive: Receive) -> AsyncGenerator[Entry, None]:
    """The events and replies of all choices as they come, and None in a stream's pauses.

    An error or a disconnect cancels the rest.
    """
    inbox: asyncio.Queue[Entry | Exception] = asyncio.Queue()
    tasks: list[asyncio.Task[None]] = []

    def start(work: Coroutine[Any, Any, None]) -> None:
        tasks.append(asyncio.create_task(work))
        tasks[-1].add_done_callback(report_error)

    def report_error(task: asyncio.Task[None]) -> None:
        try:
            task.result()
        except BaseException as error:  # a library's panic is no Exception, and must be answered too
            inbox.put_nowait(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    async def follow(index: int, options: dict[str, Any], trial: Reply | None = None) -> None:
        if query.stream:
            async for item in engine.astream(query.messages, query.tools, **options):
                inbox.put_nowait((index, _counting(trial, index, item)))
        else:
            reply = await engine.agenerate(query.messages, query.tools, **options)
            inbox.put_nowait((index, _counting(trial, index, reply)))

    async def follow_all() -> None:
        """A trial of one token goes first, so that a refusal is worked out once and the choices find warm caches."""
        began, one_token = time.perf_counter(), {"max_completion_tokens": 1}
        trial = await engine.agenerate(query.messages, query.tools, **query.options_of(0) | one_token)
        for index in range(query.n):
            start(follow(index, query.options_of(index, time.perf_counter() - began), trial))
            await asyncio.sleep(0)  # other requests get a turn between the choices

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    try:
        start(follow_all() if query.n > 1 else follow(0, query.options_of(0)))
        start(watch())
        num_left = query.n
        while num_left:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS if query.stream else None):
                    entry = await inbox.get()
            except TimeoutError:
                entry = 0, None
            if isinstance(entry, Exception):
                raise entry
            num_left -= isinstance(entry[1], Reply)
            yield entry
    finally:
        for task in tasks:
            task.cancel()


def _counting(trial: Reply | None, index: int, item: Event | Reply) -> Event | Reply:
    """Every choice waited for the trial, and the first one answers for the prompt tokens that it read."""
    if trial is None or not isinstance(item, Reply):
        return item
    stats = replace(item.stats, first_token_seconds=trial.stats.total_seconds + item.stats.first_token_seconds)
    has_read = index == 0 and not trial.stats.forced  # a forced token needs no pass
    num_cached = min(item.usage.cached_tokens, trial.usage.cached_tokens) if has_read else item.usage.cached_tokens
    return replace(item, stats=stats, usage=replace(item.usage, cached_tokens=num_cached))
