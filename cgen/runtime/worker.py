"""The thread that drives the loop, and the only place where callers' threads meet it."""

import abc
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sized
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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
    num_blocks: int  # pages of the KV cache, each 32 tokens of all layers or, with windows, of some
    num_used_blocks: int
    num_cached_blocks: int  # unused, but kept as the prefix cache


class Stepper(Protocol):
    """What takes sequences forward. One that finishes or fails says so itself, and stays until it is removed."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> None: ...


class Worker(abc.ABC):
    def __init__(self, loop: Stepper, running: Sized, max_jobs: int) -> None:
        global _first_process
        _first_process = os.getpid()
        self._running = running
        self._num_jobs = 0
        self._max_jobs = max_jobs
        self._changed = threading.Condition()
        self._arrivals: list[Job] = []
        self._closing_time: float | None = None
        self._thread = threading.Thread(target=self._run, args=(loop,), name="cgen", daemon=True)
        self._thread.start()

    @property
    def load(self) -> Load:
        num_running = len(self._running)
        return Load(num_running, max(0, self._num_jobs - num_running), *self._blocks())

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
            self._wake()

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

    @abc.abstractmethod
    def _hosting(self, loop: Any) -> contextlib.AbstractContextManager[object]:
        """Around all that the thread does."""

    def _wake(self) -> None:
        """Tell the thread of a new job."""
        self._changed.notify()

    def _blocks(self) -> tuple[int, int, int]:
        return 0, 0, 0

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

    def _run(self, loop: Stepper) -> None:
        jobs: list[Job] = []
        try:
            with self._hosting(loop):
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

    def _report(self, job: Job, loop: Stepper) -> bool:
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


class LoopWorker(Worker):
    """For a model in this process. Only the thread holds it, so it is freed when the thread ends."""

    def __init__(self, loop: Loop, num_threads: int, max_jobs: int) -> None:
        self._pool, self._num_threads = loop.scheduler.pool, num_threads
        super().__init__(loop, loop.scheduler.running, max_jobs)

    @contextlib.contextmanager
    def _hosting(self, loop: Loop) -> Iterator[None]:
        loop.runner.use_threads(self._num_threads)
        yield

    def _blocks(self) -> tuple[int, int, int]:
        pool = self._pool
        return pool.num_pages, pool.num_pages - pool.num_available, pool.num_idle
