"""The RMS norm, and the one that some models put between a sublayer and its residual."""

from typing import Any

import numba
import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels.cpu.memory import address, array_at, record
from cgen_kernels.cpu.target import kernel, routine
from cgen_kernels.cpu.team import claim, join, lap, launch
from cgen_kernels.cpu.vector import LANES, full, lane_sum, load, store
from cgen_kernels.types import Norm

NORM_PHASES = 1
NORM = record(("gains", "width", "length"), ("eps",))


def add_normed(x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
    """See `reference.add_normed`."""
    width = x.shape[1]
    x, gains, out = (pad(each, (0, -width % LANES)) for each in (x, norm.weight, residual))
    jobs = np.array([describe_norm(Norm(gains, norm.eps), width)], NORM)
    launch(_add_normed, NORM_PHASES, jobs, x.numpy().ravel(), out.numpy().ravel())
    return out[:, :width].contiguous()


def describe_norm(norm: Norm | None, width: int) -> tuple[Any, ...]:
    """The fields of a NORM record. Zeros pad the norm and the rows from `width` to whole vectors."""
    return (address(norm.weight), width, len(norm.weight), norm.eps) if norm else (0, 0, 0, 0.0)


@kernel
def _add_normed(num_threads: int, progress: np.ndarray, jobs: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    lap(progress)
    for thread in numba.prange(num_threads):
        run_norm(progress, join(progress, thread, num_threads), jobs[0], x, out)
    lap(progress)


@routine
def run_norm(progress: np.ndarray, member: np.ndarray, job: Any, x: np.ndarray, out: np.ndarray) -> None:
    """One thread's share of a NORM `job`."""
    gains, num_rows = array_at(job.gains, job.length, x), len(out) // job.length
    row = claim(progress, member, num_rows)
    while row >= 0:
        start = row * job.length
        factor = inverse_rms(x, start, job.length, job.width, job.eps)
        for at in range(0, job.length, LANES):
            store(out, start + at, load(x, start + at) * factor * load(gains, at) + load(out, start + at))
        row = claim(progress, member, num_rows)


@routine
def inverse_rms(x: np.ndarray, start: int, length: int, width: int, eps: float) -> np.float32:
    """The norm's factor for `width` numbers that zeros pad to `length`."""
    squares = full(0)
    for at in range(start, start + length, LANES):
        squares = squares + load(x, at) * load(x, at)
    return np.float32(1) / np.sqrt(lane_sum(squares) / np.float32(width) + np.float32(eps))
