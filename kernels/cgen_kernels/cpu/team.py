"""How the threads of one parallel region share the work of many phases.

Every thread runs the same code. In each phase it does its own stretch of the tasks, which keeps its reading
sequential, then helps with the others' stretches, then waits until all tasks are done. It waits for work, never for a
thread, so one that the system has put aside delays at most the task that it holds.

The region's own start and end do wait for every thread, and on a busy machine each such wait can take a time slice:
a hundred times a small product's work. So while the team loses more time than it saves, the caller works alone.
"""

import contextlib
import sys
import threading
import time
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from cgen_kernels.cpu.memory import array_at
from cgen_kernels.cpu.target import routine
from cgen_kernels.cpu.vector import I32, Pointer, call, operation, prefetch

_LINE = 8  # counters in a cache line
_INDEX, _SIZE, _PHASE, _NUM_EMPTIED, _NUM_DONE, _AHEAD, _AHEAD_END = range(7)  # a member's own state
_AHEAD_BYTES = 1 << 18
_SPINS = 4096
_REGION_TICKS, _WORK_START, _WORK_END = range(-3, 0)  # the end of `progress`; the last two are the first member's
_MAX_CREDIT, _MAX_DEBT, _REST = 0.05, 0.01, 0.25  # seconds
# Without OpenMP or TBB, numba has one pool of threads, which aborts the process when two threads use it at once.
_ONE_POOL = threading.Lock()


class _Team(threading.local):
    """The threads of the kernels that one thread launches. Results do not depend on their number."""

    size = 0  # asking numba for it takes two locks
    rests_until = 0.0
    credit = 0.0  # the seconds that it has lately saved over one thread
    turn: contextlib.AbstractContextManager[Any] = _ONE_POOL  # held during a launch

    def rest(self, until: float) -> None:
        """Work alone until then; with 0, as a team."""
        self.rests_until, self.credit = until, 0.0
        numba.set_num_threads(1 if until else self.size)

    def account(self, seconds: float, working_share: float) -> None:
        self.credit = min(self.credit + seconds * (working_share * self.size - 1), _MAX_CREDIT)
        if self.credit < -_MAX_DEBT:
            self.rest(time.perf_counter() + _REST)


_team = _Team()


def use_threads(count: int) -> None:
    """Set the size of the team for kernels that the calling thread launches."""
    _team.size = min(count, numba.config.NUMBA_NUM_THREADS)
    _team.rest(0)
    _team.turn = _ONE_POOL if numba.threading_layer() == "workqueue" else contextlib.nullcontext()


def launch(kernel: Any, num_phases: int, *arguments: Any) -> None:
    """Run `kernel(num_threads, progress, *arguments)`, which calls `lap` before and after its parallel region.

    For each phase, `progress` counts the tasks taken from each thread's stretch, and then all that are done.
    """
    if not _team.size:
        use_threads(numba.get_num_threads())
    with _team.turn:
        start = time.perf_counter()
        if 0 < _team.rests_until < start:
            _team.rest(0)
        num_threads = 1 if _team.rests_until else _team.size
        progress = np.zeros((num_phases * (num_threads + 1) + 2) * _LINE, np.int64)
        num_compiled = len(kernel.overloads)
        kernel(num_threads, progress, *arguments)
    if num_threads > 1 and num_compiled == len(kernel.overloads):
        region, first, last = progress[_REGION_TICKS:].tolist()
        _team.account(time.perf_counter() - start, (last - first) / max(region, 1))


@operation(types.int64, None, types.int64, types.int64)
def _add(builder: ir.IRBuilder, counters: Pointer, index: ir.Value, count: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counters.at(builder, index).address, count, "acq_rel")


@operation(types.int64, None, types.int64)
def _read(builder: ir.IRBuilder, counters: Pointer, index: ir.Value) -> ir.Value:
    return builder.load_atomic(counters.at(builder, index).address, "acquire", 8)


@operation(types.int32, types.int64)
def _give_way(builder: ir.IRBuilder, _: ir.Value) -> ir.Value:
    return call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@operation(types.int64, types.int64)
def _ticks(builder: ir.IRBuilder, _: ir.Value) -> ir.Value:
    return call(builder, "llvm.readcyclecounter", ir.IntType(64))


@routine
def lap(progress: np.ndarray) -> None:
    """Start the clock of the region, or stop it."""
    progress[_REGION_TICKS] = _ticks(0) - progress[_REGION_TICKS]


@routine
def join(progress: np.ndarray, index: int, num_threads: int) -> np.ndarray:
    """One thread's state as a member of the team."""
    member = np.zeros(_LINE, np.int64)
    member[_INDEX], member[_SIZE] = index, num_threads
    if not index:
        progress[_WORK_START] = _ticks(0)
    return member


@routine
def look_ahead(member: np.ndarray, start: int, num_bytes: int) -> None:
    """Have the member spend its waits on fetching its own stretch of what the team reads next."""
    member[_AHEAD] = start + num_bytes * member[_INDEX] // member[_SIZE]
    member[_AHEAD_END] = member[_AHEAD] + min(num_bytes // member[_SIZE], _AHEAD_BYTES)


@routine
def claim(progress: np.ndarray, member: np.ndarray, num_tasks: int) -> int:
    """The member's next task, which it must finish before it claims again; or -1, once the whole phase is done."""
    size = member[_SIZE]
    counters = member[_PHASE] * (size + 1) * _LINE
    while member[_NUM_EMPTIED] < size:
        owner = (member[_INDEX] + member[_NUM_EMPTIED]) % size
        first, end = owner * num_tasks // size, (owner + 1) * num_tasks // size
        if first + _read(progress, counters + owner * _LINE) < end:
            task = first + _add(progress, counters + owner * _LINE, 1)
            if task < end:
                member[_NUM_DONE] += 1
                return task
        member[_NUM_EMPTIED] += 1
    if member[_NUM_DONE]:
        _add(progress, counters + size * _LINE, member[_NUM_DONE])
    num_spins = 0
    while _read(progress, counters + size * _LINE) < num_tasks:
        if member[_AHEAD] < member[_AHEAD_END]:
            for at in range(0, 512, 64):
                prefetch(array_at(member[_AHEAD] + at, 1, member), 0)
            member[_AHEAD] += 512
        num_spins += 1
        if num_spins % _SPINS == 0:
            _give_way(num_spins)
    if not member[_INDEX]:
        progress[_WORK_END] = _ticks(0)
    member[_PHASE], member[_NUM_EMPTIED], member[_NUM_DONE] = member[_PHASE] + 1, 0, 0
    return -1
