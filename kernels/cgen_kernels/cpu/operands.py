"""The numbers that a processor multiplies fastest, and how FP8 becomes them.

| Rows' type | Numbers | Inputs in a lane | Where |
|---|---|---|---|
| uint16 | bf16 | 2 | FP8 and bf16 weights, with AVX-512 BF16 or Arm's `bfdot` |
| int16 | integers | 2 | FP8 weights on other x86 processors |
| float32 | fp32 | 1 | Elsewhere |
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from llvmlite import ir
from numba import types

from cgen_kernels.cpu.target import HAS_AVX512, HAS_BF16_DOT, HAS_INTEGER_DOT, HAS_VNNI
from cgen_kernels.cpu.vector import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    SHORTS,
    VECTOR,
    WORDS,
    Pointer,
    call,
    fused_multiply_add,
    operation,
    to_stored,
    widen,
)
from cgen_kernels.types import FP8

LINE = 64  # bytes in a cache line
HAS_BYTE_TABLES = HAS_AVX512 and HAS_BF16_DOT  # which make FP8 cheap enough to widen within a product
# Weights of 1/4 or more stay exact as integers. A larger factor would leave the rows fewer of the sum's 31 bits.
_INTEGER_FACTOR = 32
MAX_INTEGER_WEIGHT = 480 * _INTEGER_FACTOR  # the code for NaN counts as 480
# What a widened weight must be multiplied by. Read as fp16 bits, FP8 is 256 times too small.
FP8_UNIT = 1 if HAS_BYTE_TABLES else 1 / _INTEGER_FACTOR if HAS_INTEGER_DOT else 256


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BYTES, _PAIRS, _BFLOATS = ir.VectorType(I8, LINE), ir.VectorType(I16, 2 * LANES), ir.VectorType(_BFloat(), 2 * LANES)
# Every FP8 magnitude is exactly a bf16 number: two tables give its high and low byte.
_LOW, _HIGH = torch.arange(128, dtype=torch.uint8).view(FP8).bfloat16().view(torch.uint8).view(-1, 2).T.tolist()
# An integer weight is one byte's product with another. The low half of its code gives the first, and the high half
# the second, with an offset for the first that makes the integers below 8.
_SIGNIFICANDS = [*range(8, 16), *range(128, 256, 16)]
_POWERS, _OFFSETS = [sign << shift for shift in (0, *range(7)) for sign in (1, -1)], [8, 8, *[0] * 14]
_CODES = {(_SIGNIFICANDS[code % 16] - _OFFSETS[code // 16]) * _POWERS[code // 16]: code for code in range(256)}
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(480).tolist()
INTEGER_CODES = np.array([_CODES[math.floor(value * _INTEGER_FACTOR + 0.5)] for value in _FP8_VALUES], np.uint8)


def operand_type(weights: np.ndarray) -> type:
    """The type in which rows meet these weights."""
    if HAS_BF16_DOT and weights.dtype.kind == "u":
        return np.uint16
    return np.int16 if HAS_INTEGER_DOT and weights.dtype == np.uint8 else np.float32


def group_of(rows: Pointer) -> int:
    return 32 // rows.dtype.bitwidth


@operation(types.int64, None)
def group_size(_: ir.IRBuilder, rows: Pointer) -> ir.Value:
    """The inputs in a lane, as a constant."""
    return I64(group_of(rows))


@operation(types.boolean, None)
def holds_integers(_: ir.IRBuilder, rows: Pointer) -> ir.Value:
    return ir.IntType(1)(rows.dtype == types.int16)


@operation(types.void, None, types.int64, VECTOR)
def store_operands(builder: ir.IRBuilder, rows: Pointer, index: ir.Value, value: ir.Value) -> None:
    if rows.dtype == types.int16:
        stored = builder.trunc(builder.fptosi(call(builder, "llvm.rint.v16f32", FLOATS, value), WORDS), SHORTS)
    else:
        stored = to_stored(builder, value, rows.dtype)
    rows.at(builder, index).write(builder, stored)


def sum_type(rows: Pointer) -> ir.Type:
    return WORDS if rows.dtype == types.int16 else FLOATS


def read_weights(builder: ir.IRBuilder, source: Pointer, rows: Pointer, halves: Iterable[int]) -> list[ir.Value]:
    """One group of inputs of a panel, as a vector of operands for each of these halves of its channels."""
    if source.dtype == types.uint8:
        both = _widen_codes(builder, source, rows)
        return [both[half] for half in halves]
    sources = [source.at(builder, half * LANES * group_of(rows)) for half in halves]
    return [widen(builder, each) if group_of(rows) == 1 else each.read(builder, _PAIRS) for each in sources]


def multiply_add(builder: ir.IRBuilder, rows: Pointer, total: ir.Value, weights: ir.Value, lanes: ir.Value) -> ir.Value:
    """`total` plus, in each lane, the products of its group of inputs."""
    if rows.dtype == types.float32:
        return fused_multiply_add(builder, weights, lanes, total)
    if rows.dtype == types.int16:
        count, pairs = 1 if HAS_AVX512 else 2, (weights, builder.bitcast(lanes, _PAIRS))
        if HAS_VNNI:
            return _by_register(builder, f"llvm.x86.avx512.vpdpwssd.{512 // count}", count, WORDS, total, *pairs)
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, _by_register(builder, name, count, WORDS, *pairs))
    name, count = ("x86.avx512bf16.dpbf16ps.512", 1) if HAS_AVX512 else ("aarch64.neon.bfdot.v4f32.v8bf16", 4)
    numbers = (builder.bitcast(each, _BFLOATS) for each in (weights, lanes))
    return _by_register(builder, f"llvm.{name}", count, FLOATS, total, *numbers)


def _widen_codes(builder: ir.IRBuilder, source: Pointer, rows: Pointer) -> list[ir.Value]:
    if rows.dtype == types.float32:
        halves = [source.at(builder, half * LANES).read(builder, ir.VectorType(I8, LANES)) for half in range(2)]
        return [_as_floats(builder, codes) for codes in halves]
    codes = source.read(builder, _BYTES)
    if rows.dtype == types.int16:
        return _as_integers(builder, codes)
    if HAS_BYTE_TABLES:
        low, high = (
            call(builder, "llvm.x86.avx512.vpermi2var.qi.512", _BYTES, _BYTES(table[:64]), codes, _BYTES(table[64:]))
            for table in (_LOW, _HIGH)
        )
        return _interleave(builder, low, builder.or_(high, builder.and_(codes, _filled(_BYTES, 0x80))))
    floats = [_as_floats(builder, _pick(builder, codes, codes, _half_of_each_lane(half))) for half in range(2)]
    shorts = [builder.bitcast(each, ir.VectorType(I16, 4 * LANES)) for each in floats]
    return [_pick(builder, each, each, range(1, 4 * LANES, 2)) for each in shorts]


def _as_floats(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    shorts, halves, floats = (ir.VectorType(kind, codes.type.count) for kind in (I16, ir.HalfType(), ir.FloatType()))
    bits = builder.and_(builder.shl(builder.sext(codes, shorts), _filled(shorts, 7)), _filled(shorts, 0xBF80))
    return builder.fpext(builder.bitcast(bits, halves), floats)


def _as_integers(builder: ir.IRBuilder, codes: ir.Value) -> list[ir.Value]:
    """From `INTEGER_CODES`. Even and odd bytes give a vector each, which spares the shuffles that would part them."""

    def look_up(table: list[int], index: ir.Value) -> ir.Value:
        return _by_register(builder, "llvm.x86.avx2.pshuf.b", 2, _BYTES, _BYTES(table * 4), index)

    shifted = builder.bitcast(builder.lshr(builder.bitcast(codes, _PAIRS), _filled(_PAIRS, 4)), _BYTES)
    low, high = (builder.and_(each, _filled(_BYTES, 15)) for each in (codes, shifted))
    significands, powers = builder.sub(look_up(_SIGNIFICANDS, low), look_up(_OFFSETS, high)), look_up(_POWERS, high)
    halves = (builder.and_(powers, _BYTES(kept * 2 * LANES)) for kept in ([255, 0], [0, 255]))
    return [_by_register(builder, "llvm.x86.avx2.pmadd.ub.sw", 2, _PAIRS, significands, each) for each in halves]


def _half_of_each_lane(half: int) -> list[int]:
    """Staying within 128-bit lanes is the cheap shuffle, and `pack` orders the channels to suit it."""
    return [16 * lane + 8 * half + byte for lane in range(4) for byte in range(8)]


def _interleave(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> list[ir.Value]:
    orders = [[byte + side for byte in _half_of_each_lane(half) for side in (0, LINE)] for half in range(2)]
    return [builder.bitcast(_pick(builder, low, high, order), _PAIRS) for order in orders]


def _by_register(builder: ir.IRBuilder, name: str, count: int, result: ir.VectorType, *values: ir.Value) -> ir.Value:
    """Apply an instruction to vectors that each fill `count` of its registers."""
    parts = []
    for part in range(count):
        spans = [range(part * each.type.count // count, (part + 1) * each.type.count // count) for each in values]
        pieces = (_pick(builder, each, each, span) for each, span in zip(values, spans, strict=True))
        parts.append(call(builder, name, ir.VectorType(result.element, result.count // count), *pieces))
    while len(parts) > 1:
        order = range(2 * parts[0].type.count)
        parts = [_pick(builder, left, right, order) for left, right in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _pick(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, order: Iterable[int]) -> ir.Value:
    order = list(order)
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))


def _filled(kind: ir.VectorType, number: int) -> ir.Constant:
    return kind([number] * kind.count)
