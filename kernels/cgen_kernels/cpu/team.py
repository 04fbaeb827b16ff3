"""How the threads of one parallel region share the work of many phases.

Every thread runs the same code. It claims tasks until a phase has none left, then waits until all of them are done.
It waits for work, never for another thread, so one that the system has put aside delays at most the task it holds.
"""

import sys
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from cgen_kernels.cpu.target import routine
from cgen_kernels.cpu.vector import I32, Pointer, call, operation

PHASE = 16  # counters of one phase: tasks claimed and, a cache line on, tasks done
_DONE = 8
_SPINS = 4096
# numba's fallback thread pool aborts the process when two threads use it at once.
_LAUNCH = threading.Lock()


def use_threads(count: int) -> None:
    """Set the size of the team for kernels that the calling thread launches."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))


def launch(kernel: Any, num_phases: int, *arguments: Any) -> None:
    """Run `kernel(num_threads, progress, *arguments)` with fresh counters."""
    with _LAUNCH:
        kernel(numba.get_num_threads(), np.zeros(num_phases * PHASE, np.int64), *arguments)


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
def claim(progress: np.ndarray, phase: int, num_tasks: int, num_threads: int, num_done: int) -> tuple[int, int]:
    """Report `num_done` tasks and take the next range, which is empty once the whole phase is done."""
    claimed, done = phase * PHASE, phase * PHASE + _DONE
    if num_done:
        _add(progress, done, num_done)
    # Long ranges first keep reading sequential; short ones last let the threads finish together.
    count = max(1, (num_tasks - _read(progress, claimed)) // (2 * num_threads))
    first = _add(progress, claimed, count)
    if first < num_tasks:
        return first, min(first + count, num_tasks)
    num_spins = 0
    while _read(progress, done) < num_tasks:
        num_spins += 1
        if num_spins % _SPINS == 0:
            _give_way(num_spins)
    return 0, 0
