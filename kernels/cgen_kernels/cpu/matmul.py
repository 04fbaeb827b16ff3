"""Linear layers and the output head."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cgen_kernels.cpu.memory import address, array_at, operand_type, scratch
from cgen_kernels.cpu.pack import STRIP
from cgen_kernels.cpu.quantize import quantize_row
from cgen_kernels.cpu.target import kernel, routine
from cgen_kernels.cpu.team import claim, join, launch, look_ahead
from cgen_kernels.cpu.tile import CHUNK, MAX_ROWS, PANEL, multiply_panel
from cgen_kernels.cpu.vector import LANES, exp, keep_lanes, load, prefetch, store
from cgen_kernels.types import Matrix, Norm

PREFETCH_BYTES = 12288
LINEAR_PHASES = 2
_FIELDS = ("weights", "scale", "bias", "gains", "num_inputs", "num_strips", "gated", "following", "following_bytes")
LINEAR = np.dtype([*((name, np.int64) for name in _FIELDS), ("eps", np.float64)])
NO_MASKS = np.empty((0, 0), np.int32)


def linear(x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    """See `reference.linear`."""
    if residual is not None and matrix.num_outputs % STRIP:
        return _apply(x, matrix, norm, None, NO_MASKS) + residual
    return _apply(x, matrix, norm, residual, NO_MASKS)


def head(x: Tensor, matrix: Matrix, norm: Norm, masks: Tensor | None = None) -> Tensor:
    """See `reference.head`. Weights of tokens that no row allows are not read."""
    return _apply(x, matrix, norm, None, NO_MASKS if masks is None else masks.numpy())


def describe_linear(matrix: Matrix, norm: Norm | None, following: Matrix | None = None) -> tuple[Any, ...]:
    """The fields of a LINEAR record. Threads that wait start on fetching the `following` matrix."""
    tensors = matrix.data, matrix.scale, matrix.bias, norm.weight if norm else None
    ahead = (address(following.data), following.data.nbytes) if following else (0, 0)
    return *map(address, tensors), matrix.num_inputs, len(matrix.data), matrix.gated, *ahead, norm.eps if norm else 0.0


def _apply(x: Tensor, matrix: Matrix, norm: Norm | None, residual: Tensor | None, masks: np.ndarray) -> Tensor:
    if num_missing := -matrix.num_inputs % CHUNK:
        x = pad(x, (0, num_missing))
        norm = norm and Norm(pad(norm.weight, (0, num_missing)), norm.eps)
    rows, weights = x.contiguous().numpy(), matrix.data.numpy()
    width = len(weights) * (PANEL if matrix.gated else STRIP)
    out = np.empty((len(rows), width), np.float32) if residual is None else residual.contiguous().numpy()
    launch(
        _linear,
        LINEAR_PHASES,
        np.array([describe_linear(matrix, norm)], LINEAR),
        weights.ravel(),
        rows.ravel(),
        out.ravel(),
        residual is not None,
        masks,
        scratch(rows.size, operand_type(weights)),
        np.empty(len(rows), np.float32),
    )
    return torch.from_numpy(out if width == matrix.num_outputs else out[:, : matrix.num_outputs].copy())


@kernel
def _linear(
    num_threads: int,
    progress: np.ndarray,
    jobs: np.ndarray,
    like: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    accumulate: bool,
    masks: np.ndarray,
    chunks: np.ndarray,
    row_scales: np.ndarray,
) -> None:
    for thread in numba.prange(num_threads):
        member = join(thread, num_threads)
        run_linear(progress, member, jobs[0], like, x, out, accumulate, masks, chunks, row_scales)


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
    """One thread's share of a LINEAR `job`, whose weights have the type of `like`. The last two arrays are scratch."""
    num_rows, length = len(row_scales), job.num_inputs + -job.num_inputs % CHUNK
    gains = array_at(job.gains, length, x)
    row = claim(progress, member, num_rows)
    while row >= 0:
        row_scales[row] = quantize_row(x, row, num_rows, gains, job.num_inputs, job.eps, like, chunks)
        row = claim(progress, member, num_rows)

    weights = array_at(job.weights, job.num_strips * STRIP * length, like)
    scale = array_at(job.scale, job.num_strips * STRIP, out)
    num_tiles = -(-num_rows // MAX_ROWS)
    sums = np.empty(MAX_ROWS * STRIP, np.float32)
    look_ahead(member, job.following, job.following_bytes)
    strip = claim(progress, member, job.num_strips)
    while strip >= 0:
        # Waiting for these after the product would stop the stream of weights.
        for lane in range(0, STRIP, LANES):
            if len(scale):
                prefetch(scale, strip * STRIP + lane)
            prefetch(out, strip * (PANEL if job.gated else STRIP) + lane)
        for tile in range(num_tiles):
            top, bottom = tile * num_rows // num_tiles, (tile + 1) * num_rows // num_tiles
            wanted = 0
            for row in range(top, bottom):
                wanted |= _strip_mask(masks, row, strip)
            for panel in range(2):
                if (wanted >> (panel * PANEL)) & 0xFFFFFFFF:
                    multiply_panel(
                        sums, panel * PANEL, STRIP, chunks, top * CHUNK, num_rows * CHUNK, weights,
                        (2 * strip + panel) * PANEL * length, PREFETCH_BYTES // weights.itemsize, bottom - top,
                        length // CHUNK, False,
                    )  # fmt: skip
            _finish(job, sums, strip, top, bottom, row_scales, accumulate, masks, out)
        strip = claim(progress, member, job.num_strips)


@routine
def _finish(
    job: Any,
    sums: np.ndarray,
    strip: int,
    top: int,
    bottom: int,
    row_scales: np.ndarray,
    accumulate: bool,
    masks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Take one tile from its sums to `out`: scales, bias, gate, residual and mask."""
    scale, bias = array_at(job.scale, job.num_strips * STRIP, out), array_at(job.bias, job.num_strips * STRIP, out)
    width = PANEL if job.gated else STRIP
    for row in range(top, bottom):
        source, kept = (row - top) * STRIP, _strip_mask(masks, row, strip)
        for lane in range(0, STRIP, LANES):
            value = load(sums, source + lane)
            if len(scale):
                value = value * row_scales[row] * load(scale, strip * STRIP + lane)
            if len(bias):
                value = value + load(bias, strip * STRIP + lane)
            store(sums, source + lane, value)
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
