"""Rows on their way into a product: normed, rounded to the weights' type, and cut into chunks."""

from typing import Any

import numpy as np

from cgen_kernels.cpu.memory import array_at
from cgen_kernels.cpu.norm import inverse_rms
from cgen_kernels.cpu.operands import MAX_INTEGER_WEIGHT, holds_integers, store_operands
from cgen_kernels.cpu.target import routine
from cgen_kernels.cpu.tile import CHUNK
from cgen_kernels.cpu.vector import LANES, absolute, binade, full, lane_max, lane_sum, load, maximum, round_like
from cgen_kernels.types import FP8_MAX, MIN_SCALE

_EXACT_GAIN = 512  # makes the smallest FP8 number an integer


@routine
def quantize_row(job: Any, x: np.ndarray, row: int, like: np.ndarray, chunks: np.ndarray, scales: np.ndarray) -> None:
    """Write one row of `x` to `chunks`, and the scale of each of its spans to `scales`, for a LINEAR `job`.

    Zeros pad the rows and the norm to whole chunks.
    """
    length, start, num_rows = job.length, row * job.length, len(scales)
    norm = array_at(job.gains, length, x)
    factor = inverse_rms(x, start, length, job.num_inputs, job.eps) if len(norm) else np.float32(1)
    scale = np.float32(job.input_scale if job.is_fp8 else 1)
    for index in range(job.num_spans):
        first, end = index * job.span, min((index + 1) * job.span, length)
        if job.is_fp8 and not job.input_scale and first % job.scaled_together == 0:
            largest = full(0)
            for at in range(first, min(first + job.scaled_together, length), LANES):
                largest = maximum(largest, absolute(_normed(x, start, at, factor, norm)))
            scale = max(min(lane_max(largest), np.float32(job.max_input)) / np.float32(FP8_MAX), np.float32(MIN_SCALE))
            if job.has_binary_scales and lane_max(binade(scale)) < scale:
                scale = lane_max(binade(scale) * 2)
        gain = np.float32(1)
        if holds_integers(chunks):
            largest, total = full(0), full(0)
            for at in range(first, end, LANES):
                size = absolute(round_like(_normed(x, start, at, factor, norm) / scale, like))
                largest, total = maximum(largest, size), total + size
            gain = _integer_gain(lane_max(largest), lane_sum(total), end - first)
        for at in range(first, end, LANES):
            value = round_like(_normed(x, start, at, factor, norm) / scale, like) * gain
            store_operands(chunks, (at // CHUNK * num_rows + row) * CHUNK + at % CHUNK, value)
        scales[row, index] = scale / gain


@routine
def _normed(x: np.ndarray, start: int, at: int, factor: np.float32, norm: np.ndarray) -> Any:
    return load(x, start + at) * factor * load(norm, at) if len(norm) else load(x, start + at)


@routine
def _integer_gain(largest: np.float32, total: np.float32, count: int) -> np.float32:
    """The largest power of two by which FP8 magnitudes with this `total` fit int16, and any sum of theirs int32."""
    room = np.float32(2**31 // MAX_INTEGER_WEIGHT - count)  # rounding adds up to a half to each
    limit = min(np.float32(_EXACT_GAIN), np.float32(2**15 - 1) / largest, room / total)
    return lane_max(binade(limit)) + total * np.float32(0)  # no integer holds a NaN, so the scale carries it
