"""Rows on their way into a product: normed, rounded to the weights' type, and cut into chunks."""

from typing import Any

import numpy as np

from cgen_kernels.cpu.memory import array_at
from cgen_kernels.cpu.target import routine
from cgen_kernels.cpu.tile import CHUNK
from cgen_kernels.cpu.vector import LANES, absolute, full, lane_max, lane_sum, load, maximum, round_like, store
from cgen_kernels.types import FP8_MAX, MIN_SCALE


@routine
def inverse_rms(x: np.ndarray, start: int, length: int, width: int, eps: float) -> np.float32:
    """The norm's factor for `width` numbers that zeros pad to `length`."""
    squares = full(0)
    for at in range(start, start + length, LANES):
        squares = squares + load(x, at) * load(x, at)
    return np.float32(1) / np.sqrt(lane_sum(squares) / np.float32(width) + np.float32(eps))


@routine
def quantize_row(job: Any, x: np.ndarray, row: int, like: np.ndarray, chunks: np.ndarray, scales: np.ndarray) -> None:
    """Write one row of `x` to `chunks`, and the scale of each of its spans to `scales`, for a LINEAR `job`.

    Zeros pad the rows and the norm to whole chunks.
    """
    length, span = job.length, job.span
    norm, start, num_rows = array_at(job.gains, length, x), row * length, len(scales)
    has_norm, is_fp8 = len(norm) > 0, job.is_fp8
    factor = inverse_rms(x, start, length, job.num_inputs, job.eps) if has_norm else np.float32(1)
    for index in range(job.num_spans):
        first, end = index * span, min(index * span + span, length)
        scale = np.float32(job.input_scale if is_fp8 else 1)
        if is_fp8 and not scale:
            largest = full(0)
            for at in range(first, end, LANES):
                value = load(x, start + at) * factor * load(norm, at) if has_norm else load(x, start + at)
                largest = maximum(largest, absolute(value))
            scale = max(lane_max(largest) / np.float32(FP8_MAX), np.float32(MIN_SCALE))
        for at in range(first, end, LANES):
            value = load(x, start + at) * factor * load(norm, at) if has_norm else load(x, start + at)
            store(chunks, (at // CHUNK * num_rows + row) * CHUNK + at % CHUNK, round_like(value / scale, like))
        scales[row, index] = scale
