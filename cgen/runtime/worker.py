"""The thread that drives the loop, and the only place where callers' threads meet it."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

from cgen.core.sequence import Sequence
from cgen.errors import BusyError, ClosedError
from cgen.runtime.loop import Loop
from cgen_grammars import Event

log = logging.getLogger(__name__)
CHECK_SECONDS = 0.003  # that the loop waits for the check of a call, before it goes on with the other requests
_first_process: int | None = None


def require_unforked() -> None:
    """A fork copies neither the loop's thread nor the kernels', and OpenMP and CUDA cannot start again after one."""
    if _first_process not in (None, os.getpid()):
        raise ClosedError(
            "this process was forked after an engine had loaded, and cannot run one. Load it after the fork (with "
            'gunicorn, leave out --preload), or use multiprocessing.get_context("spawn")'
        )


def start_check(check: Callable[[], Any]) -> futures.Future[Any]:
    """On a thread of its own, since a tool's validators may take any time. A pool would refuse once `main` ends."""
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(check())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cgen check", daemon=True).start()
    futures.wait([future], CHECK_SECONDS)
    return future


@dataclass(eq=False)
class Job:
    sequence: Sequence
    deliver: Callable[[Event | None], object]  # gets each event of `kinds`, and None once the sequence is over
    kinds: tuple[str, ...] = ()
    is_cancelled: bool = False


class Load(NamedTuple):
    num_running: int
    num_waiting: int
    num_blocks: int  # of the KV cache, 32 tokens each
    num_used_blocks: int
    num_cached_blocks: int  # unused, but kept as the prefix cache


class Worker:
    def __init__(self, loop: Loop, num_threads: int, max_jobs: int) -> None:
        global _first_process
        _first_process = os.getpid()
        self._pool, self._running = loop.scheduler.pool, loop.scheduler.running  # the model lives on the thread alone
        self._num_jobs = 0
        self._max_jobs = max_jobs
        self._changed = threading.Condition()
        self._arrivals: list[Job] = []
        self._closing_time: float | None = None
        self._thread = threading.Thread(target=self._run, args=(loop, num_threads), name="cgen", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        pool, num_running = self._pool, len(self._running)
        num_waiting = max(0, self._num_jobs - num_running)
        return Load(num_running, num_waiting, pool.num_blocks, pool.num_blocks - pool.num_available, pool.num_idle)

    @property
    def is_closed(self) -> bool:
        return self._closing_time is not None or _first_process != os.getpid()

    @contextlib.contextmanager
    def holding_place(self) -> Iterator[None]:
        """Count a request against the limit while it is prepared, so that a flood is refused before it costs work."""
        self._take_place()
        try:
            yield
        finally:
            self._leave_place()

    def submit(self, job: Job) -> None:
        require_unforked()
        with self._changed:
            self._take_place()
            self._arrivals.append(job)
            self._changed.notify()

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Submit a job, and cancel what is left of it on the way out."""
        self.submit(job)
        try:
            yield
        finally:
            job.is_cancelled = True

    def close(self, grace: float = 0) -> None:
        """Refuse new jobs, give the others `grace` seconds, fail what is left, and wait for the thread."""
        if _first_process != os.getpid():
            return
        with self._changed:
            self._closing_time = min(time.perf_counter() + grace, self._closing_time or float("inf"))
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _leave_place(self) -> None:
        with self._changed:
            self._num_jobs -= 1

    def _take_place(self) -> None:
        require_unforked()  # first, since the fork may have copied the lock while it was held
        with self._changed:
            if self.is_closed:
                raise ClosedError("the engine is closed")
            if self._num_jobs >= self._max_jobs:
                advice = "try again later, or raise max_queue"
                raise BusyError(f"the engine is full with {self._max_jobs} requests; {advice}")
            self._num_jobs += 1

    def _run(self, loop: Loop, num_threads: int) -> None:
        jobs: list[Job] = []
        try:
            loop.runner.use_threads(num_threads)
            while (arrivals := self._wait(is_idle=not jobs)) or jobs:
                jobs += arrivals
                for job in arrivals:
                    loop.add(job.sequence)
                for job in jobs.copy():
                    if not self._report(job, loop):
                        jobs.remove(job)
                if jobs:
                    loop.step()
        except BaseException as error:  # a request's own errors never reach here, so the loop's state is in doubt
            log.exception("The generation loop failed")
            self.close()
            for job in jobs + self._arrivals:
                job.sequence.fail(ClosedError(f"the engine has stopped after an internal error: {error!r}"))
                job.deliver(None)

    def _wait(self, is_idle: bool) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: not is_idle or self._arrivals or self.is_closed)
            arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def _report(self, job: Job, loop: Loop) -> bool:
        """Pass on what is new, and say whether the job goes on."""
        sequence, now = job.sequence, time.perf_counter()
        if not sequence.is_finished:
            timeout = sequence.request.timeout
            if job.is_cancelled:
                sequence.fail(futures.CancelledError())
            elif timeout is not None and now > sequence.meter.start + timeout:
                sequence.fail(TimeoutError(f"timeout: no reply within {timeout:g} s"))
            elif self._closing_time is not None and now >= self._closing_time:
                sequence.fail(ClosedError("the engine was closed before the reply was finished"))
        if job.kinds and not sequence.error:
            for event in sequence.take_events():
                if event.kind in job.kinds:
                    job.deliver(event)
        if not sequence.is_finished:
            return True
        sequence.meter.end = now
        loop.remove(sequence)
        self._leave_place()
        job.deliver(None)
        return False
