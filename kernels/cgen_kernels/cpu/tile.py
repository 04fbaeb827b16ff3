"""The inner loop of every product: a few rows times one panel, with the sums held in registers.

Weights lie in panels of 32 channels, `[inputs / group][32][group]`, and rows in chunks of 32 inputs,
`[inputs / 32][rows][32]`. The group is 2 where bf16 pairs are multiplied at once, and otherwise 1.
Each sum runs through the inputs in order, whatever the number of rows, so no row depends on another.
"""

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from cgen_kernels.cpu.target import HAS_AVX512
from cgen_kernels.cpu.vector import (
    FLOATS,
    I8,
    I32,
    I64,
    LANES,
    Pointer,
    call,
    fused_multiply_add,
    operation,
    spread,
    widen,
)
from cgen_kernels.types import FP8

PANEL = 32
CHUNK = 32
NUM_SUMS = 24 if HAS_AVX512 else 6  # vectors that fit in registers beside the operands
MAX_ROWS = 12 if HAS_AVX512 else 6
LINE = 64  # bytes in a cache line


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BYTES, _BFLOATS = ir.VectorType(I8, LINE), ir.VectorType(_BFloat(), 2 * LANES)
# Every FP8 magnitude is exactly a bf16 number: two tables give its high and low byte.
_LOW, _HIGH = torch.arange(128, dtype=torch.uint8).view(FP8).bfloat16().view(torch.uint8).view(-1, 2).T.tolist()


def _group(x: Pointer) -> int:
    return 2 if x.dtype == types.uint16 else 1


@operation(types.int64, None)
def group_size(_: ir.IRBuilder, x: Pointer) -> ir.Value:
    """The group that goes with rows of this type, as a constant."""
    return I64(_group(x))


def _widen_pairs(builder: ir.IRBuilder, source: Pointer) -> list[ir.Value]:
    """One pair of inputs for the 32 channels of a panel, as two vectors of bf16 pairs."""
    if source.dtype == types.uint16:
        return [source.at(builder, half * PANEL).read(builder, _BFLOATS) for half in range(2)]
    codes = source.read(builder, _BYTES)
    low, high = (
        call(builder, "llvm.x86.avx512.vpermi2var.qi.512", _BYTES, _BYTES(table[:64]), codes, _BYTES(table[64:]))
        for table in (_LOW, _HIGH)
    )
    high = builder.or_(high, builder.and_(codes, _BYTES([0x80] * LINE)))
    # Interleaving within 128-bit lanes is the cheap shuffle, and `pack` orders the channels to suit it.
    orders = [
        [16 * lane + 8 * half + byte + side for lane in range(4) for byte in range(8) for side in (0, LINE)]
        for half in range(2)
    ]
    return [
        builder.bitcast(builder.shuffle_vector(low, high, ir.VectorType(I32, LINE)(order)), _BFLOATS)
        for order in orders
    ]


def _emit_sums(
    builder: ir.IRBuilder,
    targets: list[list[Pointer]],
    x: Pointer,
    x_stride: ir.Value,
    columns: list[Pointer],
    ahead: ir.Value,
    num_chunks: ir.Value,
    resume: ir.Value,
) -> None:
    """Sum into `targets[row][vector]`; `columns[vector]` points at that vector's first weights."""
    group = _group(x)
    is_paired = group == 2
    vector_bytes = LANES * group * columns[0].dtype.bitwidth // 8
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in row] for row in targets]
    slots = [pair for row in zip(sums, targets, strict=True) for pair in zip(*row, strict=True)]
    with builder.if_then(resume):
        for total, target in slots:
            builder.store(target.read(builder, FLOATS), total)
    with cgutils.for_range(builder, num_chunks) as chunk, cgutils.for_range(builder, I64(CHUNK // group)) as step:
        inner = builder.mul(step.index, I64(group))
        depth = builder.mul(builder.add(builder.mul(chunk.index, I64(CHUNK)), inner), I64(PANEL))
        sources = [column.at(builder, depth) for column in columns]
        for source in sources[:1] if vector_bytes < LINE else sources:
            source.at(builder, ahead).prefetch(builder)
        inputs = x.at(builder, builder.mul(chunk.index, x_stride))
        if len(targets) > MAX_ROWS // 2:
            # The next chunk's rows lie too far on for the hardware to foresee.
            inputs.at(builder, x_stride).at(builder, builder.mul(inner, I64(MAX_ROWS))).prefetch(builder)
        weights = _widen_pairs(builder, sources[0]) if is_paired else [widen(builder, each) for each in sources]
        for row, totals in enumerate(sums):
            value = spread(builder, inputs.at(builder, inner).at(builder, row * CHUNK).read(builder, ir.FloatType()))
            for total, weight in zip(totals, weights, strict=True):
                if is_paired:
                    operands = builder.load(total), weight, builder.bitcast(value, _BFLOATS)
                    builder.store(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, *operands), total)
                else:
                    builder.store(fused_multiply_add(builder, weight, value, builder.load(total)), total)
    for total, target in slots:
        target.write(builder, builder.load(total))


_INDEX = types.int64


@operation(types.void, None, _INDEX, _INDEX, None, _INDEX, _INDEX, None, _INDEX, _INDEX, _INDEX, _INDEX, types.boolean)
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
    num_rows: ir.Value,
    num_chunks: ir.Value,
    resume: ir.Value,
) -> None:
    """`out` (+)= `x` @ `weights`, for 1 to MAX_ROWS rows, fetching the weights `ahead` elements on meanwhile.

    `out_stride` separates rows and `x_stride` chunks. With `resume`, the sums go on from what `out` holds.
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
        for halves in [(0, 1)] if 2 * height <= NUM_SUMS else [(0,), (1,)]:
            targets = [[row.at(builder, half * LANES) for half in halves] for row in rows]
            columns = [weights.at(builder, half * LANES * _group(x)) for half in halves]
            _emit_sums(builder, targets, x, x_stride, columns, ahead, num_chunks, resume)
        builder.branch(done)
    builder.position_at_end(done)
