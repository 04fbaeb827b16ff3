"""The RMS norm, fused with the rounding of a matmul's input."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgen_kernels import types
from cgen_kernels.cuda import overlap
from cgen_kernels.types import GROUP_SIZE, Matrix, Norm

FP8_MAX = tl.constexpr(types.FP8_MAX)
MIN_SCALE = tl.constexpr(types.MIN_SCALE)
MAX_SHARED_ROWS = 32  # so few that several programs share each row
MAX_PARTS = 8
MIN_PART = 1024


def quantize(x: Tensor, norm: Norm | None, matrix: Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """`norm(x)`, for fp32 [rows, width], as `dtype` and padded with zeros like the matrix's inputs.

    For an FP8 matrix it is FP8 values, with fp32 scales [rows, 1] or [rows, groups].
    """
    (num_rows, width), (_, num_steps, _, step) = x.shape, matrix.data.shape
    num_lanes = triton.next_power_of_2(num_steps * step)
    is_shared = num_rows <= MAX_SHARED_ROWS
    # A norm's sum must have the same order for any rows, and only the same code makes sure of that.
    part = min(num_lanes, max(num_lanes // MAX_PARTS, MIN_PART)) if is_shared or norm else num_lanes
    num_groups = triton.cdiv(width, GROUP_SIZE) if matrix.has_groups else 0
    rounded = x.new_empty(num_rows, num_steps * step, dtype=dtype)
    scales = x.new_empty(num_rows, num_groups or 1) if matrix.is_fp8 else None
    _quantize_kernel[(num_rows, triton.cdiv(num_steps * step, part) if is_shared else 1)](
        x.contiguous(),
        *norm_arguments(norm),
        matrix.input_scale,
        rounded,
        scales,
        WIDTH=width,
        PADDED_WIDTH=num_steps * step,
        LANES=num_lanes,
        PART=part,
        NUM_GROUPS=num_groups,
        MAX_INPUT=matrix.max_input if matrix.max_input < math.inf else None,
        IS_BINARY=matrix.has_binary_scales,
        STEP=step,
        num_warps=min(max(num_lanes // 512, 1), 16),
        **overlap.launch_options(x.device),
    )
    return rounded, scales


def add_normed(x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
    """As `reference.add_normed`."""
    result, width = residual.contiguous(), x.shape[1]
    with torch.cuda.device_of(x):
        _add_normed_kernel[(len(x),)](
            x.contiguous(),
            *norm_arguments(norm),
            result,
            WIDTH=width,
            LANES=triton.next_power_of_2(width),
            **overlap.launch_options(x.device),
        )
    return result


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    """A norm as a kernel takes it: the weight, if there is a norm, and epsilon."""
    return (None, 0.0) if norm is None else (norm.weight.contiguous(), float(norm.eps))


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The factor that normalizes the last axis of `x`, which is zero from `WIDTH` on."""
    mean_square = tl.div_rn(tl.sum(x * x, axis=-1, keep_dims=True), WIDTH * 1.0)
    return tl.div_rn(1.0, tl.sqrt_rn(mean_square + eps))


@triton.jit
def _add_normed_kernel(
    source: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.start_next(OVERLAP)
    columns = tl.arange(0, LANES)
    offsets, is_column = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gains = tl.load(norm_weight + columns, is_column, 0.0)
    overlap.wait(OVERLAP)
    x = tl.load(source + offsets, is_column, 0.0)
    tl.store(result + offsets, x * inverse_rms(x, eps, WIDTH) * gains + tl.load(result + offsets, is_column), is_column)


@triton.jit
def _dynamic_scale(largest: tl.tensor, MAX_INPUT: tl.constexpr, IS_BINARY: tl.constexpr) -> tl.tensor:
    if MAX_INPUT is not None:
        largest = tl.minimum(largest, MAX_INPUT)
    scale = tl.maximum(tl.div_rn(largest, FP8_MAX), MIN_SCALE)
    if IS_BINARY:  # any bit of the mantissa carries into the exponent
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _round_to_fp8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The e4m3 value nearest to `x / scale`, ties to even, still in fp32.

    A cast will not do: Ampere has none, and on Ada triton 3.6 first truncates to fp16.
    """
    x = tl.clamp(tl.div_rn(x, scale), -FP8_MAX, FP8_MAX)  # `/` is approximate, and a last bit can change a code
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # The last bit of this number is worth one FP8 step, so adding it rounds the finer bits away.
    shifter = tl.maximum(binade, 2.0**-6) * (1.5 * 2**20)
    return (x + shifter) - shifter


@triton.jit
def _quantize_kernel(
    source: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    fixed_scale: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    PART: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    MAX_INPUT: tl.constexpr,
    IS_BINARY: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each of a row's programs measures all of it, and rounds some parts."""
    overlap.start_next(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if norm_weight is not None:
        gains = tl.load(norm_weight + columns, columns < WIDTH, 0.0)

    overlap.wait(OVERLAP)
    whole = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0.0)
    if norm_weight is not None:
        inverse = inverse_rms(whole, eps, WIDTH)
        whole = whole * inverse * gains
    if scales is not None and NUM_GROUPS == 0:
        if fixed_scale is None:
            scale = _dynamic_scale(tl.max(tl.abs(whole)), MAX_INPUT, IS_BINARY)
        else:
            scale = tl.cast(fixed_scale, tl.float32)
        tl.store(scales + row, scale)
    for part in range(tl.program_id(1), tl.cdiv(PADDED_WIDTH, PART), tl.num_programs(1)):
        own = part * PART + tl.arange(0, PART)
        x = tl.load(source + row * WIDTH + own, own < WIDTH, 0.0)
        if norm_weight is not None:
            x = x * inverse * tl.load(norm_weight + own, own < WIDTH, 0.0)
        if NUM_GROUPS:
            groups = part * (PART // STEP) + tl.arange(0, PART // STEP)[:, None]
            grouped = tl.reshape(x, (PART // STEP, STEP))
            group_scales = _dynamic_scale(tl.max(tl.abs(grouped), axis=1, keep_dims=True), MAX_INPUT, IS_BINARY)
            tl.store(scales + row * NUM_GROUPS + groups, group_scales, groups < NUM_GROUPS)
            x = tl.reshape(_round_to_fp8(grouped, group_scales), (PART,))
        elif scales is not None:
            x = _round_to_fp8(x, scale)
        tl.store(rounded + row * PADDED_WIDTH + own, x.to(rounded.dtype.element_ty), own < PADDED_WIDTH)
