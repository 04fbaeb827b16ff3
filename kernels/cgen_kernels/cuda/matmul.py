"""Linear layers and the output head, for FP8, bf16, fp16 and fp32 weights.

The inputs are cut into segments by the matrix's shape alone. Each segment is summed from zero and the sums are added
in order: by one program when there are many rows, and by a program each and a second launch when there are few. Both
ways give the same bits.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from cgen_kernels import reference
from cgen_kernels.cuda import card
from cgen_kernels.cuda.quantize import quantize
from cgen_kernels.types import FP8, Matrix, Norm

STEP_BYTES = 128  # of one channel in one step; also how many FP8 products a tensor core may add in its short format
MIN_SEGMENT_STEPS = 8  # a shorter loop spends its time filling the pipeline
MAX_SPLIT_ROWS = 128  # more rows keep the card busy without a program for each segment
BUSY_CHANNELS = 256 * 64  # channels times segments: about two programs on each multiprocessor of a large card

# What one launch does.
WHOLE = tl.constexpr(0)
SUM_SEGMENT = tl.constexpr(1)
ADD_SEGMENTS = tl.constexpr(2)


@dataclass(frozen=True)
class Tile:
    """The share of one program."""

    num_channels: int
    num_rows: int
    num_warps: int
    num_stages: int


# The weights are the left operand, because Hopper's FP8 instruction needs 64 on that side and only 16 on the other.
FEW_ROWS = Tile(num_channels=64, num_rows=16, num_warps=4, num_stages=5)
SOME_ROWS = Tile(num_channels=64, num_rows=64, num_warps=4, num_stages=4)
MANY_ROWS = Tile(num_channels=128, num_rows=128, num_warps=8, num_stages=3)
MANY_ROWS_LEAN = Tile(num_channels=64, num_rows=64, num_warps=8, num_stages=3)


def pack(
    weight: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    input_scale: float | None = None,
) -> Matrix:
    """As `reference.pack`, whose layout the kernel reads."""
    if refusal := card.refusal(weight.device):
        raise RuntimeError(refusal)
    return reference.pack(weight, _contiguous(scale), _contiguous(bias), gated=gated, input_scale=input_scale)


def linear(x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    """As `reference.linear`."""
    return _multiply(x, matrix, norm, residual=residual)


def head(x: Tensor, matrix: Matrix, norm: Norm, masks: Tensor | None = None) -> Tensor:
    """As `reference.head`. `masks` may have spare columns."""
    return _multiply(x, matrix, norm, masks=masks)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _choose_tile(num_rows: int, dtype: torch.dtype, capability: int, *, masked: bool) -> Tile:
    # fp32 has no exact matrix instruction, and a larger tile of plain multiplications runs out of registers.
    if num_rows <= FEW_ROWS.num_rows or dtype == torch.float32:
        return FEW_ROWS
    if num_rows <= MAX_SPLIT_ROWS:
        return SOME_ROWS
    # Masks need registers too, and so do the operands of every matrix instruction but Hopper's and Blackwell's.
    return MANY_ROWS_LEAN if masked or (dtype == FP8 and capability not in (card.HOPPER, card.BLACKWELL)) else MANY_ROWS


def _multiply(
    x: Tensor, matrix: Matrix, norm: Norm | None, *, residual: Tensor | None = None, masks: Tensor | None = None
) -> Tensor:
    weights, num_rows, is_fp8 = matrix.data, len(x), matrix.scale is not None
    capability = card.capability(x.device)
    widen = is_fp8 and capability < card.ADA
    tile = _choose_tile(num_rows, weights.dtype, capability, masked=masks is not None)

    step = STEP_BYTES // weights.element_size()
    num_steps = triton.cdiv(matrix.num_inputs, step)
    num_segments = max(min(BUSY_CHANNELS // len(weights), num_steps // MIN_SEGMENT_STEPS), 1)
    num_tiles = triton.cdiv(len(weights), tile.num_channels)
    split = num_segments > 1 and num_rows <= MAX_SPLIT_ROWS

    result = x.new_empty(num_rows, matrix.num_outputs)
    segment_sums = x.new_empty(num_rows, num_tiles, num_segments, tile.num_channels) if split else None
    with torch.cuda.device_of(x):
        rounded, row_scales = quantize(
            x,
            norm,
            torch.float16 if widen else weights.dtype,
            scaled=is_fp8,
            grouped=matrix.has_groups,
            fixed_scale=matrix.input_scale,
        )
        for job, depth in [(SUM_SEGMENT, num_segments), (ADD_SEGMENTS, 1)] if split else [(WHOLE, 1)]:
            # Rows vary fastest, so that the programs that read the same weights run together.
            _matmul_kernel[(triton.cdiv(num_rows, tile.num_rows), num_tiles, depth)](
                rounded,
                weights.view(torch.uint8) if widen else weights,
                row_scales,
                matrix.scale,
                matrix.bias,
                _contiguous(residual),
                _contiguous(masks),
                segment_sums,
                result,
                num_rows,
                JOB=job.value,
                NUM_INPUTS=matrix.num_inputs,
                NUM_OUTPUTS=matrix.num_outputs,
                NUM_MASK_WORDS=0 if masks is None else masks.shape[1],
                GATED=matrix.gated,
                WIDEN=widen,
                NUM_GROUPS=num_steps if matrix.has_groups else 0,
                NUM_SEGMENTS=num_segments,
                SEGMENT_STEPS=triton.cdiv(num_steps, num_segments),
                STEP=step,
                TILE_CHANNELS=tile.num_channels,
                TILE_ROWS=tile.num_rows,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                enable_fp_fusion=False,  # the compiler could fuse different operations in different tiles
            )
    return result


@triton.jit
def _widen(codes: tl.tensor) -> tl.tensor:
    """FP8 bytes as fp16: exactly their values over 256, since the exponent's bias grows by 8."""
    bits = codes.to(tl.uint16)
    return (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)


@triton.jit
def _sum_segment(
    channel_starts: tl.tensor,
    row_starts: tl.tensor,
    channel_scales: tl.tensor,
    row_scales: tl.tensor,
    is_row: tl.tensor,
    segment: tl.tensor,
    NUM_INPUTS: tl.constexpr,
    WIDEN: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    SEGMENT_STEPS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One segment's products as fp32 [rows, channels], given pointers to the start of each channel and row."""
    total = tl.zeros((channel_starts.shape[0], row_starts.shape[0]), tl.float32)
    for step in range(SEGMENT_STEPS):
        inputs = (segment * SEGMENT_STEPS + step) * STEP + tl.arange(0, STEP)
        is_input = (inputs < NUM_INPUTS) | (NUM_SEGMENTS * SEGMENT_STEPS * STEP == NUM_INPUTS)
        weights = tl.load(channel_starts[:, None] + inputs[None, :], is_input[None, :], 0.0)
        x = tl.load(row_starts[None, :] + inputs[:, None], is_row[None, :] & is_input[:, None], 0.0)
        if WIDEN:
            weights = _widen(weights)
        if channel_scales is not None:
            group = tl.minimum(segment * SEGMENT_STEPS + step, (NUM_INPUTS - 1) // STEP)
            scales = tl.load(channel_scales + group)[:, None] * tl.load(row_scales + group, is_row, 0.0)[None, :]
            total = tl.fma(tl.dot(weights, x), scales, total)
        elif weights.dtype.is_fp8():
            # Tensor cores add FP8 products in a short format, so each step's sum is added in fp32. Triton would fold
            # a plain `+` back into the dot, and only Hopper heeds `max_num_imprecise_acc`.
            total = tl.fma(tl.dot(weights, x), 1.0, total)
        else:
            total = tl.dot(weights, x, total, input_precision="ieee")
    return tl.trans(total)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["masks"])
def _matmul_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    row_scales: tl.tensor,
    channel_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    masks: tl.tensor,
    segment_sums: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    JOB: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_MASK_WORDS: tl.constexpr,
    GATED: tl.constexpr,
    WIDEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    SEGMENT_STEPS: tl.constexpr,
    STEP: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    is_row = rows < num_rows
    tile = tl.program_id(1)
    lanes = tl.arange(0, TILE_CHANNELS)
    # Lanes past the last output repeat it and are never stored.
    if GATED:
        outputs = tile * (TILE_CHANNELS // 2) + tl.arange(0, TILE_CHANNELS // 2)
        # Each gate sits beside the channel that it multiplies.
        channels = tl.minimum(tile * (TILE_CHANNELS // 2) + lanes // 2, NUM_OUTPUTS - 1) + lanes % 2 * NUM_OUTPUTS
    else:
        outputs = tile * TILE_CHANNELS + lanes
        channels = tl.minimum(outputs, NUM_OUTPUTS - 1)
    if JOB != WHOLE:
        first_sums = segment_sums + (rows[:, None] * tl.num_programs(1) + tile) * NUM_SEGMENTS * TILE_CHANNELS + lanes

    y = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
    if JOB == ADD_SEGMENTS:
        for segment in tl.static_range(NUM_SEGMENTS):
            y += tl.load(first_sums + segment * TILE_CHANNELS, is_row[:, None], 0.0)
    else:
        for segment in range(NUM_SEGMENTS if JOB == WHOLE else 1):
            y += _sum_segment(
                weights + channels.to(tl.int64) * NUM_INPUTS,
                x + rows * NUM_INPUTS,
                channel_scales + channels * NUM_GROUPS if NUM_GROUPS else None,
                row_scales + rows * NUM_GROUPS if NUM_GROUPS else None,
                is_row,
                tl.program_id(2) + segment,
                NUM_INPUTS,
                WIDEN,
                NUM_SEGMENTS,
                SEGMENT_STEPS,
                STEP,
            )

    if JOB == SUM_SEGMENT:
        tl.store(first_sums + tl.program_id(2) * TILE_CHANNELS, y, is_row[:, None])
    else:
        if WIDEN:
            y *= 256.0
        if row_scales is not None and NUM_GROUPS == 0:
            y = y * tl.load(row_scales + rows, is_row, 0.0)[:, None] * tl.load(channel_scales + channels)[None, :]
        if bias is not None:
            y += tl.load(bias + channels)[None, :]
        if GATED:
            gate, up = tl.split(tl.reshape(y, (TILE_ROWS, TILE_CHANNELS // 2, 2)))
            y = gate * tl.sigmoid(gate) * up
        offsets = rows[:, None] * NUM_OUTPUTS + outputs[None, :]
        is_result = is_row[:, None] & (outputs < NUM_OUTPUTS)[None, :]
        if residual is not None:
            y += tl.load(residual + offsets, is_result, 0.0)
        if masks is not None:
            words = tl.load(masks + rows[:, None] * NUM_MASK_WORDS + outputs[None, :] // 32, is_result, 0)
            y = tl.where((words >> (outputs[None, :] % 32)) & 1 != 0, y, float("-inf"))
        tl.store(result + offsets, y, is_result)
