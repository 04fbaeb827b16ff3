"""Linear layers and the output head.

A span is a stretch of inputs whose products are summed before they are scaled: all of them, unless the weights are
quantized in blocks or staged.
"""

import weakref
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels.cpu.memory import address, array_at, record, scratch
from cgen_kernels.cpu.operands import operand_type
from cgen_kernels.cpu.pack import STRIP
from cgen_kernels.cpu.quantize import quantize_row
from cgen_kernels.cpu.target import kernel, routine
from cgen_kernels.cpu.team import claim, join, lap, launch, look_ahead
from cgen_kernels.cpu.tile import CHUNK, FULL_PACE, MAX_ROWS, PANEL, is_staged, multiplied, multiply_panel, stage_panel
from cgen_kernels.cpu.vector import LANES, exp, keep_lanes, load, prefetch, store
from cgen_kernels.types import GELU, GROUP_SIZE, Matrix, Norm

PREFETCH_BYTES = 12288
LINEAR_PHASES = 2
_ADDRESSES = ("weights", "scale", "bias", "gains", "following")
_SIZES = (
    "following_bytes",
    "num_inputs",
    "length",
    "scaled_together",
    "span",
    "num_spans",
    "num_strips",
    "gated",
    "is_fp8",
    "has_binary_scales",
    "has_gelu",
)
LINEAR = record(_ADDRESSES + _SIZES, ("input_scale", "max_input", "eps"))
NO_MASKS = np.empty((0, 0), np.int32)
_SCALES_AHEAD = PREFETCH_BYTES // GROUP_SIZE  # as far on as the weights that they belong to
_STAGED_SPAN = 256  # a widened panel of these takes half of the first cache
_PLANS: dict[int, "_Plan"] = {}  # by the id of a living matrix


class _Plan(NamedTuple):
    """What each product with one matrix would otherwise work out anew."""

    job: np.ndarray  # without a norm
    like: np.ndarray  # of the weights' type
    operand: np.ndarray  # of the type in which rows meet them
    width: int  # of the result, with its padding


def linear(x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    """See `reference.linear`."""
    if residual is not None and matrix.num_outputs % STRIP:
        return _apply(x, matrix, norm, None, NO_MASKS) + residual
    return _apply(x, matrix, norm, residual, NO_MASKS)


def head(x: Tensor, matrix: Matrix, norm: Norm | None, masks: Tensor | None = None) -> Tensor:
    """See `reference.head`. Weights of tokens that no row allows are not read."""
    return _apply(x, matrix, norm, None, NO_MASKS if masks is None else masks.numpy())


def describe_linear(matrix: Matrix, norm: Norm | None, following: Matrix | None = None) -> tuple[Any, ...]:
    """The fields of a LINEAR record. Threads that wait start on fetching the `following` matrix."""
    ahead = following.data if following else None
    tensors = matrix.data, matrix.scale, matrix.bias, norm.weight if norm else None, ahead
    length = matrix.num_inputs + -matrix.num_inputs % CHUNK
    together = GROUP_SIZE if matrix.has_groups else length
    span = min(together, _STAGED_SPAN) if is_staged(8 * matrix.data.itemsize) else together
    spans = together, span, -(-length // span)
    sizes = matrix.num_inputs, length, *spans, len(matrix.data), matrix.gated, matrix.is_fp8
    numbers = matrix.has_binary_scales, matrix.has_gelu, matrix.input_scale or 0.0, matrix.max_input
    return *map(address, tensors), 0 if ahead is None else ahead.nbytes, *sizes, *numbers, norm.eps if norm else 0.0


def _plan(matrix: Matrix) -> _Plan:
    like, job = matrix.data.numpy().flat[:0], np.array([describe_linear(matrix, None)], LINEAR)
    plan = _Plan(job, like, like.astype(operand_type(like)), len(matrix.data) * (PANEL if matrix.gated else STRIP))
    _PLANS[id(matrix)] = plan
    weakref.finalize(matrix, _PLANS.pop, id(matrix), None)
    return plan


def _apply(x: Tensor, matrix: Matrix, norm: Norm | None, residual: Tensor | None, masks: np.ndarray) -> Tensor:
    job, like, operand, width = _PLANS.get(id(matrix)) or _plan(matrix)
    if num_missing := -matrix.num_inputs % CHUNK:
        x = pad(x, (0, num_missing))
        norm = norm and Norm(pad(norm.weight, (0, num_missing)), norm.eps)
    if norm:
        job = np.array([describe_linear(matrix, norm)], LINEAR)
    rows = x.numpy()
    # The kernel checks no bounds.
    assert rows.dtype == np.float32 and rows.shape[1:] == (matrix.num_inputs + num_missing,)
    out = np.empty((len(rows), width), np.float32) if residual is None else residual.contiguous().numpy()
    launch(_linear, LINEAR_PHASES, job, like, operand, rows.ravel(), out.ravel(), residual is not None, masks)
    return torch.from_numpy(out if width == matrix.num_outputs else out[:, : matrix.num_outputs].copy())


@kernel
def _linear(
    num_threads: int,
    progress: np.ndarray,
    jobs: np.ndarray,
    like: np.ndarray,
    operand: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    accumulate: bool,
    masks: np.ndarray,
) -> None:
    chunks = scratch(len(x), operand.dtype)
    row_scales = np.empty((len(x) // jobs[0].length, jobs[0].num_spans), np.float32)
    lap(progress)
    for thread in numba.prange(num_threads):
        member = join(progress, thread, num_threads)
        run_linear(progress, member, jobs[0], like, x, out, accumulate, masks, chunks, row_scales)
    lap(progress)


@routine
def run_linear(
    progress: np.ndarray,
    member: np.ndarray,
    job: Any,
    like: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    accumulate: bool,
    masks: np.ndarray,
    chunks: np.ndarray,
    row_scales: np.ndarray,
) -> None:
    """One thread's share of a LINEAR `job`, whose weights have the type of `like`.

    The last two arrays are scratch; `row_scales` is [rows, at least the job's spans].
    """
    num_rows = len(row_scales)
    row = claim(progress, member, num_rows)
    while row >= 0:
        quantize_row(job, x, row, like, chunks, row_scales)
        row = claim(progress, member, num_rows)

    num_scales = STRIP * -(-job.length // job.scaled_together)  # of a strip
    weights = array_at(job.weights, job.num_strips * STRIP * job.length, like)
    scale = array_at(job.scale, job.num_strips * num_scales, out)
    sums = np.empty((num_rows + MAX_ROWS) * STRIP, np.float32)  # totals, then one tile's sums over the latest span
    stage = scratch(_STAGED_SPAN * PANEL, chunks.dtype)
    look_ahead(member, job.following, job.following_bytes)
    strip = claim(progress, member, job.num_strips)
    while strip >= 0:
        # Waiting for these after the product would stop the stream of weights.
        for lane in range(0, STRIP, LANES):
            if len(scale):
                prefetch(scale, strip * num_scales + lane)
            prefetch(out, strip * (PANEL if job.gated else STRIP) + lane)
        for panel in range(2 * strip, 2 * strip + 2):
            if _is_wanted(masks, 0, num_rows, panel):
                _multiply(job, panel, weights, scale, chunks, row_scales, masks, sums, stage)
        _finish(job, sums, strip, num_rows, accumulate, masks, out)
        strip = claim(progress, member, job.num_strips)


@routine
def _multiply(
    job: Any,
    panel: int,
    weights: np.ndarray,
    scale: np.ndarray,
    chunks: np.ndarray,
    row_scales: np.ndarray,
    masks: np.ndarray,
    sums: np.ndarray,
    stage: np.ndarray,
) -> None:
    """One panel's totals for all rows."""
    num_rows, length, source = len(row_scales), job.length, multiplied(weights, stage)
    num_tiles, ahead = -(-num_rows // MAX_ROWS), PREFETCH_BYTES // weights.itemsize
    has_stage = source.itemsize != weights.itemsize and num_rows > 1  # a single row would only store and load again
    # Memory is busy throughout only if staging and the first tiles each fetch a share of the weights to come.
    num_shares = 2 if num_tiles < 3 else 4
    pace = FULL_PACE // num_shares if has_stage else FULL_PACE
    height, num_taller = divmod(num_rows, num_tiles)
    scales_at = panel * -(-length // job.scaled_together) * PANEL
    for index in range(job.num_spans):
        first = index * job.span
        at, num_chunks = (panel * length + first) * PANEL, min(job.span, length - first) // CHUNK
        if has_stage:
            stage_panel(stage, weights, at, ahead, pace, num_chunks)
        bottom = 0
        for tile in range(num_tiles):
            top, bottom = bottom, bottom + height + (tile < num_taller)
            if not _is_wanted(masks, top, bottom, panel):
                continue
            source_at, source_ahead, source_pace = at, ahead, pace
            if has_stage:
                share = at + ahead + min(tile + 1, num_shares - 1) * pace * num_chunks
                distance = np.int64(weights.ctypes.data) + share - np.int64(stage.ctypes.data)
                source_at, source_ahead, source_pace = 0, distance // source.itemsize, pace // source.itemsize
            total = top * STRIP + panel % 2 * PANEL
            latest = num_rows * STRIP if index else total
            x_at, x_stride = top * CHUNK + first * num_rows, num_rows * CHUNK
            if num_rows == 1:
                multiply_panel(
                    sums, latest, STRIP, chunks, x_at, x_stride, weights, at, ahead, pace, 1, num_chunks, False
                )
            else:
                multiply_panel(
                    sums, latest, STRIP, chunks, x_at, x_stride, source, source_at, source_ahead, source_pace,
                    bottom - top, num_chunks, False,
                )  # fmt: skip
            if job.is_fp8:
                _add_span(sums, total, latest, scale, scales_at, row_scales, top, bottom, index)
        scales_at += PANEL * (job.scaled_together < length)


@routine
def _add_span(
    sums: np.ndarray,
    total: int,
    latest: int,
    scale: np.ndarray,
    at: int,
    row_scales: np.ndarray,
    top: int,
    bottom: int,
    index: int,
) -> None:
    """Give one panel's sums over span `index` both their scales, and add them to its totals."""
    for lane in range(0, PANEL, LANES):
        prefetch(scale, at + lane + _SCALES_AHEAD)
        factors = load(scale, at + lane)
        for row in range(bottom - top):
            place = row * STRIP + lane
            value = load(sums, latest + place) * row_scales[np.uint64(top + row), np.uint64(index)] * factors
            store(sums, total + place, value + load(sums, total + place) if index else value)


@routine
def _finish(
    job: Any,
    sums: np.ndarray,
    strip: int,
    num_rows: int,
    accumulate: bool,
    masks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Take one strip from its totals to `out`: bias, gate, residual and mask."""
    bias = array_at(job.bias, job.num_strips * STRIP, out)
    width = PANEL if job.gated else STRIP
    for row in range(num_rows):
        source, kept = row * STRIP, _strip_mask(masks, row, strip)
        for lane in range(0, STRIP if len(bias) else 0, LANES):
            store(sums, source + lane, load(sums, source + lane) + load(bias, strip * STRIP + lane))
        for lane in range(0, width, LANES):
            value, target = load(sums, source + lane), (row * job.num_strips + strip) * width + lane
            if job.gated:
                power = GELU[0] * (value + GELU[1] * value * value * value) if job.has_gelu else value
                value = value / (1 + exp(0 - power)) * load(sums, source + PANEL + lane)
            if accumulate:
                value = value + load(out, target)
            store(out, target, keep_lanes(value, kept >> lane))


@routine
def _is_wanted(masks: np.ndarray, top: int, bottom: int, panel: int) -> bool:
    """Whether any of these rows wants any of the panel's channels, which are one word of a mask."""
    wanted = not len(masks)
    for row in range(top, bottom if panel < masks.shape[1] else top):
        wanted |= masks[row, panel] != 0
    return wanted


@routine
def _strip_mask(masks: np.ndarray, row: int, strip: int) -> int:
    """One bit for each of the strip's channels that the row wants."""
    if not len(masks):
        return -1
    high = masks[row, 2 * strip + 1] if 2 * strip + 1 < masks.shape[1] else 0
    return (high << 32) | (masks[row, 2 * strip] & 0xFFFFFFFF)
