"""Linear layers and the output head, for FP8, bf16, fp16 and fp32 weights.

One program adds all the products of a channel, step by step in order, so every tile gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from cgen_kernels.cuda import card, overlap
from cgen_kernels.cuda.pack import MAX_UNROLL, PANEL, Bank
from cgen_kernels.cuda.quantize import quantize
from cgen_kernels.types import GELU, Matrix, Norm

GELU_SLOPE, GELU_CUBIC = map(tl.constexpr, GELU)
BUSY_PROGRAMS = 132  # one on each multiprocessor of a large card
MAX_DISTINCT_ROWS = 1024  # more rows get the same tiles
PREFETCH_BYTES = 2**23  # of a matrix, while the kernels before its product end; more would slow them


class Tile(NamedTuple):
    """The share of one program."""

    is_pair: bool  # of panels
    num_rows: int
    unroll: int
    num_warps: int
    num_stages: int
    max_registers: int = card.MAX_REGISTERS
    is_bulk: bool = False  # loaded by the copy engine, which needs no registers for addresses


# Each list is in order of size. Hopper's were chosen by timing on an H100. Where all programs run at once, each has a
# multiprocessor to itself and needs a deep pipeline. Otherwise two or more share one.
ONE_WAVE_TILES = (
    Tile(False, 16, MAX_UNROLL, 4, 6),
    Tile(False, 32, MAX_UNROLL, 4, 6),
    Tile(False, 64, MAX_UNROLL, 4, 5),
    Tile(False, 128, MAX_UNROLL, 4, 4, is_bulk=True),
    Tile(True, 128, MAX_UNROLL, 8, 3),
)
SHARING_TILES = (
    Tile(False, 16, MAX_UNROLL, 4, 5),
    Tile(True, 16, MAX_UNROLL, 4, 3),
    Tile(True, 32, 1, 4, 5),
    Tile(True, 64, 1, 4, 3),
    Tile(True, 128, 1, 8, 3, max_registers=128, is_bulk=True),
)
# Other cards have less shared memory, or need registers for the operands of their matrix instruction.
LEAN_TILES = (
    Tile(False, 16, MAX_UNROLL, 4, 4),
    Tile(True, 16, 1, 4, 4),
    Tile(True, 32, 1, 8, 3),
    Tile(False, 64, 1, 8, 3),
)
ONE_ROW_TILES = LEAN_TILES[:2]  # plain and gated


def linear(x: Tensor, matrix: Matrix, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
    """As `reference.linear`."""
    return _multiply(x, matrix, norm, residual=residual)


def linear_each(x: Tensor, matrices: Matrix, choices: Tensor) -> Tensor:
    """`linear`, with the matrix `choices[row]` for each row. Each row reads its own weights, so this suits few."""
    assert isinstance(matrices, Bank)
    return _multiply(x, matrices, None, choices=choices)


def head(x: Tensor, matrix: Matrix, norm: Norm | None, masks: Tensor | None = None) -> Tensor:
    """As `reference.head`. `masks` may have spare columns."""
    return _multiply(x, matrix, norm, masks=masks)


def _choose_tile(num_rows: int, matrix: Matrix, *, masked: bool) -> Tile:
    """The smallest whose programs all run at once, or else the smallest that reads the weights only once."""
    is_hopper = card.capability(matrix.data.device) == card.HOPPER
    # fp32 has no exact matrix instruction, and plain multiplications need registers. So do masks and groups' scales.
    most_rows = 16 if matrix.data.dtype == torch.float32 else 64 if masked or matrix.has_groups else 128
    num_rows = min(triton.next_power_of_2(num_rows), MAX_DISTINCT_ROWS)
    for tile in ONE_WAVE_TILES if is_hopper and not matrix.gated else ():
        num_programs = triton.cdiv(num_rows, tile.num_rows) * len(matrix.data) // (1 + tile.is_pair)
        if num_programs <= BUSY_PROGRAMS and tile.num_rows <= most_rows:
            return tile
    tiles = SHARING_TILES if is_hopper else LEAN_TILES
    *smaller, largest = (tile for tile in tiles if tile.num_rows <= most_rows and tile.is_pair >= matrix.gated)
    return next((tile for tile in smaller if tile.num_rows >= num_rows), largest)


def _multiply(
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None,
    *,
    residual: Tensor | None = None,
    masks: Tensor | None = None,
    choices: Tensor | None = None,
) -> Tensor:
    weights, num_rows = matrix.data, len(x)
    num_panels, num_steps, _, step = weights.shape
    capability = card.capability(x.device)
    widen = matrix.is_fp8 and capability < card.ADA
    tile = _choose_tile(num_rows, matrix, masked=masks is not None) if choices is None else ONE_ROW_TILES[matrix.gated]
    num_row_tiles = triton.cdiv(num_rows, tile.num_rows) if choices is None else num_rows
    num_lines = min(PREFETCH_BYTES // overlap.LINE.value // num_panels, num_steps * PANEL.value)

    result = x.new_empty(num_rows, matrix.num_outputs)
    residual, masks, choices = (None if each is None else each.contiguous() for each in (residual, masks, choices))
    with torch.cuda.device_of(x):
        rounded, row_scales = quantize(x, norm, matrix, torch.float16 if widen else weights.dtype)
        # Rows vary fastest, so that the programs that read the same weights run together.
        _matmul_kernel[(num_row_tiles, num_panels // (1 + tile.is_pair))](
            rounded,
            TensorDescriptor.from_tensor(rounded, [tile.num_rows, step]) if tile.is_bulk else None,
            row_scales,
            weights.view(torch.uint8) if widen else weights,
            TensorDescriptor.from_tensor(weights.view(-1, step), [PANEL.value, step]) if tile.is_bulk else None,
            matrix.scale,
            matrix.bias,
            residual,
            masks,
            choices,
            matrix.addresses if isinstance(matrix, Bank) else None,
            result,
            num_rows,
            # For other cards the compiler would unroll a short loop of known length, and run out of registers.
            None if capability == card.HOPPER else num_steps // tile.unroll,
            NUM_OUTPUTS=matrix.num_outputs,
            NUM_STEPS=num_steps,
            STEP=step,
            NUM_GROUPS=triton.cdiv(matrix.num_inputs, step) if matrix.has_groups else 0,
            NUM_MASK_WORDS=0 if masks is None else masks.shape[1],
            NUM_PREFETCHED=num_lines if choices is None else 0,
            GATED=matrix.gated,
            HAS_GELU=matrix.has_gelu,
            IS_PAIR=tile.is_pair,
            TILE_ROWS=tile.num_rows,
            UNROLL=tile.unroll,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            maxnreg=tile.max_registers,
            **overlap.launch_options(x.device),
        )
    return result


@triton.jit
def _within(outputs: tl.tensor, NUM_OUTPUTS: tl.constexpr) -> tl.tensor:
    """Lanes past the last output take its scale, and are never stored."""
    return tl.minimum(outputs, NUM_OUTPUTS - 1) if NUM_OUTPUTS % (2 * PANEL.value) else outputs


@triton.jit
def _load_step(weights: tl.tensor, bulk_weights: tl.tensor, place: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """`place` counts the steps of all panels."""
    if bulk_weights is None:
        offsets = tl.arange(0, PANEL)[:, None] * STEP + tl.arange(0, STEP)[None, :]
        codes = tl.load(weights + place.to(tl.int64) * (PANEL * STEP) + offsets)
    else:
        codes = bulk_weights.load([place * PANEL, 0])
    return codes


@triton.jit
def _add_step(
    total: tl.tensor, weights: tl.tensor, x: tl.tensor, channel_scales: tl.tensor, row_scales: tl.tensor
) -> tl.tensor:
    """`total` [channels, rows] after one more step. Only groups have scales here; `channel_scales` points to them."""
    if weights.dtype == tl.uint8:  # as fp16, these bits are exactly the value over 256: the exponent's bias grows by 8
        bits = weights.to(tl.uint16)
        weights = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
    if row_scales is not None:
        total = tl.fma(tl.dot(weights, x), tl.load(channel_scales)[:, None] * row_scales[None, :], total)
    elif x.dtype.is_fp8():
        # Tensor cores add FP8 products in a short format, so each step's sum is added in fp32. Triton would fold a
        # plain `+` back into the dot, and only Hopper heeds `max_num_imprecise_acc`.
        total = tl.fma(tl.dot(weights, x), 1.0, total)
    else:
        total = tl.dot(weights, x, total, input_precision="ieee")
    return total


@triton.jit
def _scale(
    total: tl.tensor,
    channels: tl.tensor,
    channel_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    WIDENED: tl.constexpr,
) -> tl.tensor:
    """A panel's sums, as [rows, channels] with scales and bias."""
    y = tl.trans(total)
    if WIDENED:
        y *= 256.0
    if row_scales is not None:
        y = y * row_scales[:, None] * tl.load(channel_scales + channels)[None, :]
    if bias is not None:
        y += tl.load(bias + channels)[None, :]
    return y


@triton.jit
def _store(
    y: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    outputs: tl.tensor,
    residual: tl.tensor,
    masks: tl.tensor,
    result: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_MASK_WORDS: tl.constexpr,
) -> None:
    offsets = rows[:, None] * NUM_OUTPUTS + outputs[None, :]
    is_result = is_row[:, None]
    if NUM_OUTPUTS % (2 * PANEL.value):
        is_result = is_result & (outputs < NUM_OUTPUTS)[None, :]
    if residual is not None:
        y += tl.load(residual + offsets, is_result, 0.0)
    if masks is not None:
        words = tl.load(masks + rows[:, None] * NUM_MASK_WORDS + outputs[None, :] // 32, is_result, 0)
        y = tl.where((words >> (outputs[None, :] % 32)) & 1 != 0, y, float("-inf"))
    tl.store(result + offsets, y, is_result)


@triton.jit(do_not_specialize=["num_rows", "num_turns"], do_not_specialize_on_alignment=["masks"])
def _matmul_kernel(
    x: tl.tensor,
    bulk_x: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    bulk_weights: tl.tensor,
    channel_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    masks: tl.tensor,
    choices: tl.tensor,
    addresses: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    num_turns: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_STEPS: tl.constexpr,
    STEP: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_MASK_WORDS: tl.constexpr,
    NUM_PREFETCHED: tl.constexpr,
    GATED: tl.constexpr,
    HAS_GELU: tl.constexpr,
    IS_PAIR: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    PANEL_SIZE: tl.constexpr = NUM_STEPS * PANEL * STEP
    # Only the tile's start needs 64 bits. Offsets within it would take twice the registers.
    first_row, rows = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_ROWS)
    if choices is None:
        first_row *= TILE_ROWS
        is_row = rows < num_rows - tl.program_id(0) * TILE_ROWS
    else:
        is_row = rows < 1
        overlap.wait(OVERLAP)
        addresses += 3 * tl.load(choices + first_row)
        weights = tl.multiple_of(tl.load(addresses).to(weights.dtype), 16)
        if channel_scales is not None:
            channel_scales = tl.load(addresses + 1).to(channel_scales.dtype)
        if bias is not None:
            bias = tl.load(addresses + 2).to(bias.dtype)
    x += first_row * (NUM_STEPS * STEP)
    result += first_row * NUM_OUTPUTS
    if row_scales is not None:
        row_scales += first_row * max(NUM_GROUPS, 1)
    if residual is not None:
        residual += first_row * NUM_OUTPUTS
    if masks is not None:
        masks += first_row * NUM_MASK_WORDS
    panel = tl.program_id(1) * (2 if IS_PAIR else 1)
    outputs = (tl.program_id(1) if GATED else panel) * PANEL + tl.arange(0, PANEL)
    channels = _within(outputs, NUM_OUTPUTS)
    second_channels = channels + NUM_OUTPUTS if GATED else _within(outputs + PANEL, NUM_OUTPUTS)
    if tl.program_id(0) == 0:
        for first_line in range(0, NUM_PREFETCHED, 128):
            lines = tl.minimum(first_line + tl.arange(0, 128), NUM_PREFETCHED - 1)
            ahead = weights + panel.to(tl.int64) * PANEL_SIZE + lines * STEP
            overlap.prefetch(ahead, OVERLAP)
            if IS_PAIR:
                overlap.prefetch(ahead + PANEL_SIZE, OVERLAP)
        if channel_scales is not None and NUM_GROUPS == 0:
            overlap.prefetch(channel_scales + channels, OVERLAP)
            overlap.prefetch(channel_scales + second_channels, OVERLAP)

    overlap.wait(OVERLAP)
    first, second = tl.zeros((PANEL, TILE_ROWS), tl.float32), tl.zeros((PANEL, TILE_ROWS), tl.float32)
    for turn in range(NUM_STEPS // UNROLL if num_turns is None else num_turns):
        for index in tl.static_range(UNROLL):
            step = turn * UNROLL + index
            if bulk_x is None:
                offsets = rows[None, :] * (NUM_STEPS * STEP) + tl.arange(0, STEP)[:, None]
                inputs = tl.load(x + step * STEP + offsets, is_row[None, :], 0.0)
            else:
                inputs = bulk_x.load([tl.program_id(0) * TILE_ROWS, step * STEP]).T
            group = tl.minimum(step, NUM_GROUPS - 1)
            scales = tl.load(row_scales + rows * NUM_GROUPS + group, is_row, 0.0) if NUM_GROUPS else None
            codes = _load_step(weights, bulk_weights, panel * NUM_STEPS + step, STEP)
            own = channel_scales + channels * NUM_GROUPS + group if NUM_GROUPS else None
            first = _add_step(first, codes, inputs, own, scales)
            if IS_PAIR:
                codes = _load_step(weights, bulk_weights, (panel + 1) * NUM_STEPS + step, STEP)
                own = channel_scales + second_channels * NUM_GROUPS + group if NUM_GROUPS else None
                second = _add_step(second, codes, inputs, own, scales)
    overlap.start_next(OVERLAP)  # any sooner, and what the next product prefetches would be pushed out again

    whole_scales = tl.load(row_scales + rows, is_row, 0.0) if row_scales is not None and NUM_GROUPS == 0 else None
    WIDENED: tl.constexpr = weights.dtype.element_ty == tl.uint8
    first = _scale(first, channels, channel_scales, whole_scales, bias, WIDENED)
    second = _scale(second, second_channels, channel_scales, whole_scales, bias, WIDENED)
    power = GELU_SLOPE * (first + GELU_CUBIC * first * first * first) if HAS_GELU else first
    y = first * tl.sigmoid(power) * second if GATED else first
    _store(y, rows, is_row, outputs, residual, masks, result, NUM_OUTPUTS, NUM_MASK_WORDS)
    if IS_PAIR and not GATED:
        _store(second, rows, is_row, outputs + PANEL, residual, masks, result, NUM_OUTPUTS, NUM_MASK_WORDS)
