"""The inner loop of every product: a few rows times one panel, with the sums held in registers.

Weights lie in panels of 32 channels, `[inputs / group][32][group]`, and rows in chunks of 32 inputs,
`[inputs / 32][rows][32]`. A group is the inputs that one lane multiplies at once (see `operands`).
Each sum runs through the inputs in order, whatever the number of rows, so no row depends on another.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from cgen_kernels.cpu.operands import HAS_BYTE_TABLES, LINE, group_of, multiply_add, read_weights, sum_type
from cgen_kernels.cpu.target import HAS_AVX512
from cgen_kernels.cpu.vector import FLOATS, I64, LANES, Pointer, operation, spread

PANEL = 32
CHUNK = 32
NUM_SUMS = 24 if HAS_AVX512 else 6  # vectors that fit in registers beside the operands
MAX_ROWS = 12 if HAS_AVX512 else 6
FULL_PACE = CHUNK * PANEL  # fetching as many weights as are read
_INDEX = types.int64


def is_staged(num_bits: int) -> bool:
    """Whether weights of this size are widened into a buffer first, once for all rows."""
    return num_bits == 8 and not HAS_BYTE_TABLES


def multiplied(weights: np.ndarray, stage: np.ndarray) -> np.ndarray:
    """Which of the two the tiles read. Its type must be known when compiling."""
    return stage if is_staged(8 * weights.itemsize) else weights


@overload(multiplied, strict=False)
def _multiplied(weights: Any, stage: Any) -> Callable[..., Any]:
    return (lambda weights, stage: stage) if is_staged(weights.dtype.bitwidth) else (lambda weights, stage: weights)


@operation(types.void, None, None, _INDEX, _INDEX, _INDEX, _INDEX)
def stage_panel(
    builder: ir.IRBuilder,
    stage: Pointer,
    weights: Pointer,
    weights_at: ir.Value,
    ahead: ir.Value,
    pace: ir.Value,
    num_chunks: ir.Value,
) -> None:
    """Widen a stretch of a panel into `stage`, if such weights are staged. It fetches as `multiply_panel` does."""
    if not is_staged(weights.dtype.bitwidth):
        return
    weights, group = weights.at(builder, weights_at), group_of(stage)
    stride = builder.udiv(pace, I64(CHUNK // group))
    with cgutils.for_range(builder, builder.mul(num_chunks, I64(CHUNK // group))) as step:
        weights.at(builder, ahead).at(builder, builder.mul(step.index, stride)).prefetch(builder)
        depth = builder.mul(step.index, I64(group * PANEL))
        for half, vector in enumerate(read_weights(builder, weights.at(builder, depth), stage, (0, 1))):
            stage.at(builder, depth).at(builder, half * LANES * group).write(builder, vector)


def _emit_sums(
    builder: ir.IRBuilder,
    rows: list[Pointer],
    halves: tuple[int, ...],
    x: Pointer,
    x_stride: ir.Value,
    weights: Pointer,
    fetched: Pointer,
    pace: ir.Value,
    num_chunks: ir.Value,
    resume: ir.Value,
) -> None:
    """Sum into these halves of the `rows` of the result."""
    group, kind = group_of(x), sum_type(x)
    num_steps = CHUNK // group
    stride = builder.udiv(pace, I64(num_steps))
    sums = [[cgutils.alloca_once_value(builder, kind(None)) for _ in halves] for _ in rows]
    targets = [[row.at(builder, half * LANES) for half in halves] for row in rows]
    slots = [pair for row in zip(sums, targets, strict=True) for pair in zip(*row, strict=True)]
    if kind == FLOATS:
        with builder.if_then(resume):
            for total, target in slots:
                builder.store(target.read(builder, FLOATS), total)
    with cgutils.for_range(builder, num_chunks) as chunk, cgutils.for_range(builder, I64(num_steps)) as step:
        index = builder.add(builder.mul(chunk.index, I64(num_steps)), step.index)
        inner = builder.mul(step.index, I64(group))
        for line in range(0, len(halves) * LANES * group, LINE * 8 // weights.dtype.bitwidth):
            fetched.at(builder, builder.mul(index, stride)).at(builder, line).prefetch(builder)
        inputs = x.at(builder, builder.mul(chunk.index, x_stride))
        if len(rows) > MAX_ROWS // 2:
            # The next chunk's rows lie too far on for the hardware to foresee.
            inputs.at(builder, x_stride).at(builder, builder.mul(inner, I64(MAX_ROWS))).prefetch(builder)
        vectors = read_weights(builder, weights.at(builder, builder.mul(index, I64(group * PANEL))), x, halves)
        for row, totals in enumerate(sums):
            lanes = spread(builder, inputs.at(builder, inner).at(builder, row * CHUNK).read(builder, ir.FloatType()))
            for total, vector in zip(totals, vectors, strict=True):
                builder.store(multiply_add(builder, x, builder.load(total), vector, lanes), total)
    for total, target in slots:
        target.write(builder, builder.load(total) if kind == FLOATS else builder.sitofp(builder.load(total), FLOATS))


@operation(types.void, None, _INDEX, _INDEX, None, _INDEX, _INDEX, None, *[_INDEX] * 5, types.boolean)
def multiply_panel(
    builder: ir.IRBuilder,
    out: Pointer,
    out_at: ir.Value,
    out_stride: ir.Value,
    x: Pointer,
    x_at: ir.Value,
    x_stride: ir.Value,
    weights: Pointer,
    weights_at: ir.Value,
    ahead: ir.Value,
    pace: ir.Value,
    num_rows: ir.Value,
    num_chunks: ir.Value,
    resume: ir.Value,
) -> None:
    """`out` (+)= `x` @ `weights`, for 1 to MAX_ROWS rows. `out_stride` separates rows and `x_stride` chunks.

    Meanwhile it fetches `pace` elements for each chunk, beginning `ahead` of the weights.
    With `resume`, sums of floats go on from what `out` holds.
    """
    out, x, weights = out.at(builder, out_at), x.at(builder, x_at), weights.at(builder, weights_at)
    done = builder.append_basic_block()
    switch = builder.switch(num_rows, done)
    for height in range(1, MAX_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(height, case)
        builder.position_at_end(case)
        rows = [out.at(builder, builder.mul(out_stride, I64(row))) for row in range(height)]
        # Where the sums of the whole panel do not fit in registers, its halves take turns.
        turns = [(0, 1)] if 2 * height <= NUM_SUMS else [(0,), (1,)]
        fetched, share = weights.at(builder, ahead), builder.udiv(pace, I64(len(turns)))
        for halves in turns:
            _emit_sums(builder, rows, halves, x, x_stride, weights, fetched, share, num_chunks, resume)
            fetched = fetched.at(builder, builder.mul(share, num_chunks))
        builder.branch(done)
    builder.position_at_end(done)
