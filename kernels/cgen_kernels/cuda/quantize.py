"""The RMS norm, fused with the rounding of a matmul's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgen_kernels import types
from cgen_kernels.types import GROUP_SIZE, Norm

FP8_MAX = tl.constexpr(types.FP8_MAX)
MIN_SCALE = tl.constexpr(types.MIN_SCALE)


def quantize(
    x: Tensor,
    norm: Norm | None,
    dtype: torch.dtype,
    *,
    scaled: bool,
    grouped: bool = False,
    fixed_scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`norm(x)`, for fp32 [rows, width], as `dtype`.

    If `scaled`, it is FP8 values, with fp32 scales: [rows, 1], or [rows, groups] if `grouped`.
    """
    num_rows, width = x.shape
    padded_width = triton.next_power_of_2(width)
    group = min(GROUP_SIZE, padded_width) if grouped else padded_width
    rounded = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_empty(num_rows, triton.cdiv(width, group)) if scaled else None
    _quantize_kernel[(num_rows,)](
        x.contiguous(),
        *norm_arguments(norm),
        fixed_scale,
        rounded,
        scales,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        GROUP=group,
        num_warps=min(max(padded_width // 512, 1), 16),
        enable_fp_fusion=False,
    )
    return rounded, scales


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float]:
    """A norm as a kernel takes it: the weight, if there is a norm, and epsilon."""
    return (None, 0.0) if norm is None else (norm.weight.contiguous(), float(norm.eps))


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The factor that normalizes the last axis of `x`, which is zero from `WIDTH` on."""
    mean_square = tl.div_rn(tl.sum(x * x, axis=-1, keep_dims=True), WIDTH * 1.0)
    return tl.div_rn(1.0, tl.sqrt_rn(mean_square + eps))


@triton.jit
def _round_to_fp8(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 value, ties to even, still in fp32.

    A cast will not do: Ampere has none, and on Ada triton 3.6 first truncates to fp16.
    """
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
    GROUP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    x = tl.load(source + row * WIDTH + columns, columns < WIDTH, 0.0)
    if norm_weight is not None:
        x = x * inverse_rms(x, eps, WIDTH) * tl.load(norm_weight + columns, columns < WIDTH, 0.0)
    if scales is not None:
        groups = tl.arange(0, PADDED_WIDTH // GROUP)[:, None]
        x = tl.reshape(x, (PADDED_WIDTH // GROUP, GROUP))
        # Triton's `/` is approximate, and a last bit can change an FP8 code.
        if fixed_scale is None:
            scale = tl.maximum(tl.div_rn(tl.max(tl.abs(x), axis=1, keep_dims=True), FP8_MAX), MIN_SCALE)
        else:
            scale = tl.full((1, 1), fixed_scale, tl.float32)
        tl.store(scales + row * tl.cdiv(WIDTH, GROUP) + groups, scale, groups * GROUP < WIDTH)
        x = tl.reshape(_round_to_fp8(tl.clamp(tl.div_rn(x, scale), -FP8_MAX, FP8_MAX)), (PADDED_WIDTH,))
    tl.store(rounded + row * WIDTH + columns, x.to(rounded.dtype.element_ty), columns < WIDTH)
