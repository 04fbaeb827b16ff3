"""Linear layers and the output head.

A span is a stretch of inputs that share their scales: all of them, unless the weights are quantized in blocks.
"""

import weakref
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels.cpu.memory import address, array_at, operand_type
from cgen_kernels.cpu.pack import STRIP
from cgen_kernels.cpu.quantize import quantize_row
from cgen_kernels.cpu.target import HAS_AVX512, kernel, routine
from cgen_kernels.cpu.team import claim, join, lap, launch, look_ahead
from cgen_kernels.cpu.tile import CHUNK, LINE, MAX_ROWS, PANEL, multiply_panel
from cgen_kernels.cpu.vector import LANES, exp, keep_lanes, load, prefetch, store
from cgen_kernels.types import GROUP_SIZE, Matrix, Norm

PREFETCH_BYTES = 12288
LINEAR_PHASES = 2
_ADDRESSES = ("weights", "scale", "bias", "gains", "following")
_SIZES = ("following_bytes", "num_inputs", "length", "span", "num_spans", "num_strips", "gated", "is_fp8")
LINEAR = np.dtype(
    [*((name, np.int64) for name in _ADDRESSES + _SIZES), ("input_scale", np.float64), ("eps", np.float64)]
)
NO_MASKS = np.empty((0, 0), np.int32)
_TILE = MAX_ROWS * STRIP
_SCALES_AHEAD = PREFETCH_BYTES // GROUP_SIZE  # as far on as the weights that they belong to
# With tiles of six rows, widening takes a third of the time. From this many rows on, it is done once for all tiles.
_MANY_ROWS = 2**31 if HAS_AVX512 else MAX_ROWS + 1
_DEPTH = 128  # inputs widened at a time; a panel of them takes half of the first cache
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
    span = GROUP_SIZE if matrix.has_groups else length
    sizes = matrix.num_inputs, length, span, -(-length // span), len(matrix.data), matrix.gated, matrix.is_fp8
    numbers = matrix.input_scale or 0.0, norm.eps if norm else 0.0
    return *map(address, tensors), 0 if ahead is None else ahead.nbytes, *sizes, *numbers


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
    room = np.empty(len(x) + LINE, operand.dtype)
    chunks = room[-np.int64(room.ctypes.data) % LINE // room.itemsize :]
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
    num_rows, length, span, num_spans = len(row_scales), job.length, job.span, job.num_spans
    row = claim(progress, member, num_rows)
    while row >= 0:
        quantize_row(job, x, row, like, chunks, row_scales)
        row = claim(progress, member, num_rows)

    weights = array_at(job.weights, job.num_strips * STRIP * length, like)
    scale = array_at(job.scale, job.num_strips * STRIP * num_spans, out)
    num_tiles = -(-num_rows // MAX_ROWS)
    is_many = num_rows >= _MANY_ROWS and weights.itemsize < 4 and not len(masks)
    sums = np.empty(2 * (num_rows * STRIP if is_many else _TILE), np.float32)  # totals, then the latest span's sums
    wide = np.empty(_DEPTH * PANEL + LINE if is_many else 0, np.float32)
    look_ahead(member, job.following, job.following_bytes)
    strip = claim(progress, member, job.num_strips)
    while strip >= 0:
        # Waiting for these after the product would stop the stream of weights.
        for lane in range(0, STRIP, LANES):
            if len(scale):
                prefetch(scale, strip * STRIP * num_spans + lane)
            prefetch(out, strip * (PANEL if job.gated else STRIP) + lane)
        if is_many:
            _multiply_many(job, strip, weights, scale, chunks, row_scales, sums, wide)
            _finish(job, sums, strip, 0, num_rows, accumulate, masks, out)
        for tile in range(0 if is_many else num_tiles):
            top, bottom = tile * num_rows // num_tiles, (tile + 1) * num_rows // num_tiles
            wanted = 0
            for row in range(top, bottom):
                wanted |= _strip_mask(masks, row, strip)
            for panel in range(2):
                if not (wanted >> (panel * PANEL)) & 0xFFFFFFFF:
                    continue
                for index in range(num_spans):
                    first, total = index * span, panel * PANEL
                    latest = total + _TILE if index else total
                    multiply_panel(
                        sums, latest, STRIP, chunks, top * CHUNK + first * num_rows, num_rows * CHUNK, weights,
                        ((2 * strip + panel) * length + first) * PANEL, PREFETCH_BYTES // weights.itemsize,
                        bottom - top, min(span, length - first) // CHUNK, False,
                    )  # fmt: skip
                    if job.is_fp8:
                        at = ((2 * strip + panel) * num_spans + index) * PANEL
                        _add_span(sums, total, latest, scale, at, row_scales, top, bottom, index)
            _finish(job, sums, strip, top, bottom, accumulate, masks, out)
        strip = claim(progress, member, job.num_strips)


@routine
def _multiply_many(
    job: Any,
    strip: int,
    weights: np.ndarray,
    scale: np.ndarray,
    chunks: np.ndarray,
    row_scales: np.ndarray,
    sums: np.ndarray,
    wide: np.ndarray,
) -> None:
    """One strip's totals for all rows. Each sum keeps its order, so a row gets the bits that it would alone."""
    if HAS_AVX512:  # known when compiling, which it spares
        return
    num_rows, length, span = len(row_scales), job.length, job.span
    num_tiles, aligned = -(-num_rows // MAX_ROWS), -np.int64(wide.ctypes.data) % LINE // wide.itemsize
    for panel in range(2):
        for index in range(job.num_spans):
            start, end, total = index * span, min(index * span + span, length), panel * PANEL
            latest = total + num_rows * STRIP if index else total
            for first in range(start, end, _DEPTH):
                depth, source = min(_DEPTH, end - first), ((2 * strip + panel) * length + first) * PANEL
                for at in range(0, depth * PANEL, PANEL):
                    prefetch(weights, source + at + PREFETCH_BYTES // weights.itemsize)
                    for lane in range(0, PANEL, LANES):
                        store(wide, aligned + at + lane, load(weights, source + at + lane))
                for tile in range(num_tiles):
                    top, bottom = tile * num_rows // num_tiles, (tile + 1) * num_rows // num_tiles
                    multiply_panel(
                        sums, latest + top * STRIP, STRIP, chunks, top * CHUNK + first * num_rows, num_rows * CHUNK,
                        wide, aligned, 0, bottom - top, depth // CHUNK, first > start,
                    )  # fmt: skip
            if job.is_fp8:
                at = ((2 * strip + panel) * job.num_spans + index) * PANEL
                _add_span(sums, total, latest, scale, at, row_scales, 0, num_rows, index)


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
    top: int,
    bottom: int,
    accumulate: bool,
    masks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Take one tile from its totals to `out`: bias, gate, residual and mask."""
    bias = array_at(job.bias, job.num_strips * STRIP, out)
    width = PANEL if job.gated else STRIP
    for row in range(top, bottom):
        source, kept = (row - top) * STRIP, _strip_mask(masks, row, strip)
        for lane in range(0, STRIP if len(bias) else 0, LANES):
            store(sums, source + lane, load(sums, source + lane) + load(bias, strip * STRIP + lane))
        for lane in range(0, width, LANES):
            value, target = load(sums, source + lane), (row * job.num_strips + strip) * width + lane
            if job.gated:
                value = value / (1 + exp(0 - value)) * load(sums, source + PANEL + lane)
            if accumulate:
                value = value + load(out, target)
            store(out, target, keep_lanes(value, kept >> lane))


@routine
def _strip_mask(masks: np.ndarray, row: int, strip: int) -> int:
    """One bit for each of the strip's channels that the row wants."""
    if not len(masks):
        return -1
    high = masks[row, 2 * strip + 1] if 2 * strip + 1 < masks.shape[1] else 0
    return (high << 32) | (masks[row, 2 * strip] & 0xFFFFFFFF)
