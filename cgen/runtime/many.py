"""A list of requests of any length, a batch at a time."""

import queue
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from cgen.core.limits import Limits
from cgen.core.reply import Reply
from cgen.core.sequence import Sequence
from cgen.errors import BusyError, ClosedError, ModelError
from cgen.runtime.worker import Job, Worker
from cgen_grammars import RequestError, prepare_tools

_DOCUMENTED_ERRORS = (RequestError, ModelError, BusyError, ClosedError, TimeoutError)


def run_all(
    requests: Iterable[Mapping[str, Any]], prepare: Callable[..., Sequence], worker: Worker, limits: Limits
) -> list[Reply]:
    """See `Engine.batch`. `prepare` takes a request's messages, tools and options."""
    checked = []
    prepared: dict[int, Sequence] = {}  # each holds a grammar, so no more are kept than could be queued
    for index, request in enumerate(requests):  # one bad request should not cost the work on all before it
        try:
            checked.append(_arguments(request))
            sequence = prepare(*checked[-1])
        except RequestError as error:
            raise RequestError(f"requests[{index}]: {error}") from error
        if index < limits.max_jobs:
            prepared[index] = sequence
    results: dict[int, Any] = {}
    finished: queue.SimpleQueue[int] = queue.SimpleQueue()
    running: dict[int, Job] = {}
    try:
        while len(results) < len(checked):
            index = len(results) + len(running)
            try:
                if index < len(checked) and len(running) < limits.max_batch:
                    sequence = prepared.pop(index) if index in prepared else prepare(*checked[index])
                    sequence.meter.start = time.perf_counter()  # its timeout does not count the wait for its turn
                    worker.submit(job := Job(sequence, lambda _, index=index: finished.put(index)))  # type: ignore[misc]
                    running[index] = job
                else:
                    index = finished.get()
                    results[index] = Reply.of(running.pop(index).sequence)
            except Exception as error:
                results[index] = error
    finally:
        for job in running.values():
            job.is_cancelled = True
    return _all_or_first_error([results[index] for index in range(len(checked))])


def _arguments(request: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    if not isinstance(request, Mapping):
        raise RequestError("a request is a dict of the keyword arguments of generate")
    options = dict(request)
    tools = prepare_tools(options.pop("tools", None))  # they may come as an iterator, which can be read only once
    messages = options.pop("messages", None)
    return list(messages) if isinstance(messages, Iterator) else messages, tools, options


def _all_or_first_error(results: list[Any]) -> list[Reply]:
    for index, result in enumerate(results):
        if isinstance(result, Exception):
            kind = type(result) if isinstance(result, _DOCUMENTED_ERRORS) else RuntimeError
            error: Any = kind(f"requests[{index}]: {result}; the others' replies are in this error's .replies")
            error.replies = results
            raise error from result
    return results
