"""How the threads of one parallel region share the work of many phases.

Every thread runs the same code. In each phase it does its own stretch of the tasks, which keeps its reading
sequential, then helps with the others' stretches, then waits until all tasks are done. It waits for work, never for a
thread, so one that the system has put aside delays at most the task that it holds.
"""

import sys
import threading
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
# numba's fallback thread pool aborts the process when two threads use it at once.
_LAUNCH = threading.Lock()
_team = threading.local()  # asking numba for the size takes two locks


def use_threads(count: int) -> None:
    """Set the size of the team for kernels that the calling thread launches."""
    _team.size = min(count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(_team.size)


def launch(kernel: Any, num_phases: int, *arguments: Any) -> None:
    """Run `kernel(num_threads, progress, *arguments)`.

    For each phase, `progress` counts the tasks taken from each thread's stretch, and then all that are done.
    """
    num_threads = getattr(_team, "size", 0) or numba.get_num_threads()
    with _LAUNCH:
        kernel(num_threads, np.zeros(num_phases * (num_threads + 1) * _LINE, np.int64), *arguments)


@operation(types.int64, None, types.int64, types.int64)
def _add(builder: ir.IRBuilder, counters: Pointer, index: ir.Value, count: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counters.at(builder, index).address, count, "acq_rel")


@operation(types.int64, None, types.int64)
def _read(builder: ir.IRBuilder, counters: Pointer, index: ir.Value) -> ir.Value:
    return builder.load_atomic(counters.at(builder, index).address, "acquire", 8)


@operation(types.int32, types.int64)
def _give_way(builder: ir.IRBuilder, _: ir.Value) -> ir.Value:
    return call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@routine
def join(index: int, num_threads: int) -> np.ndarray:
    """One thread's state as a member of the team."""
    member = np.zeros(_LINE, np.int64)
    member[_INDEX], member[_SIZE] = index, num_threads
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
    member[_PHASE], member[_NUM_EMPTIED], member[_NUM_DONE] = member[_PHASE] + 1, 0, 0
    return -1
