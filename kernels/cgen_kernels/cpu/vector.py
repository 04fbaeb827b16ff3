"""A vector of 16 floats for numba code. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON.

Explicit vectors fix the order of each sum, which the auto-vectorizer would be free to change.
Arrays are addressed by flat index, and their dtype says what they hold (see `memory.STORAGE`).
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from cgen_kernels.types import FP8_MAX

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, WORDS, SHORTS = (ir.VectorType(element, LANES) for element in (ir.FloatType(), I32, I16))
HALVES = ir.VectorType(ir.HalfType(), LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, FLOATS)


VECTOR = VectorType()


def operation(result: types.Type, *parameters: types.Type | None) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function for numba code.

    A parameter given as None takes an array, and arrives as a Pointer. A number given for a vector is spread.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: list[ir.Value]) -> ir.Value:
            values = []
            arguments = cgutils.unpack_tuple(builder, packed[0])
            for value, given, wanted in zip(arguments, signature.args[0], parameters, strict=True):
                if wanted is None:
                    values.append(Pointer(context.make_array(given)(context, builder, value).data, given.dtype))
                elif wanted == VECTOR and given != VECTOR:
                    values.append(spread(builder, context.cast(builder, value, given, types.float32)))
                else:
                    values.append(context.cast(builder, value, given, wanted))
            value = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else value

        def infer(_: Any, *given: types.Type) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        infer.__name__ = emit.__name__
        return intrinsic(infer)

    return decorate


class Pointer:
    """An array's data while its code is generated."""

    def __init__(self, address: ir.Value, dtype: types.Type) -> None:
        self.address, self.dtype = address, dtype

    def at(self, builder: ir.IRBuilder, index: ir.Value | int) -> "Pointer":
        return Pointer(builder.gep(self.address, [I64(index) if isinstance(index, int) else index]), self.dtype)

    def read(self, builder: ir.IRBuilder, kind: ir.Type) -> ir.Value:
        return builder.load(builder.bitcast(self.address, kind.as_pointer()), align=1)

    def write(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        builder.store(value, builder.bitcast(self.address, value.type.as_pointer()), align=1)

    def prefetch(self, builder: ir.IRBuilder) -> None:
        address = builder.bitcast(self.address, I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def spread(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, WORDS(None))


def fused_multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return call(builder, "llvm.fma.v16f32", FLOATS, left, right, addend)


def widen(builder: ir.IRBuilder, source: Pointer) -> ir.Value:
    """Read 16 stored numbers as floats."""
    return _from_stored(builder, source.read(builder, ir.VectorType(source.address.type.pointee, LANES)), source.dtype)


def _from_stored(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _words(16)), FLOATS)
    return builder.fpext(builder.bitcast(stored, HALVES), FLOATS) if dtype == types.int16 else stored


def to_stored(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == types.uint16:
        bits = builder.bitcast(value, WORDS)
        to_even = builder.add(builder.and_(builder.lshr(bits, _words(16)), _words(1)), _words(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, to_even), _words(16)), SHORTS)
    return builder.bitcast(builder.fptrunc(value, HALVES), SHORTS) if dtype == types.int16 else value


def _floats(number: float) -> ir.Constant:
    return FLOATS([float(number)] * LANES)


def _words(number: int) -> ir.Constant:
    return WORDS([number] * LANES)


def _larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _clamp(builder: ir.IRBuilder, value: ir.Value, limit: float) -> ir.Value:
    value = _larger(builder, _floats(-limit), value)
    return builder.select(builder.fcmp_ordered("<", _floats(limit), value), _floats(limit), value)


def _binade(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The largest power of two that is no larger than the magnitude."""
    return builder.bitcast(builder.and_(builder.bitcast(value, WORDS), _words(0x7F800000)), FLOATS)


def _fold(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for distance in (8, 4, 2, 1):
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        value = combine(builder, value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, I32(0))


@operation(VECTOR, None, types.int64)
def load(builder: ir.IRBuilder, array: Pointer, index: ir.Value) -> ir.Value:
    return widen(builder, array.at(builder, index))


@operation(types.void, None, types.int64)
def prefetch(builder: ir.IRBuilder, array: Pointer, index: ir.Value) -> None:
    """Start fetching a cache line. The index may lie outside the array."""
    array.at(builder, index).prefetch(builder)


@operation(types.void, None, types.int64, VECTOR)
def store(builder: ir.IRBuilder, array: Pointer, index: ir.Value, value: ir.Value) -> None:
    array.at(builder, index).write(builder, to_stored(builder, value, array.dtype))


@operation(types.void, None, types.int64, VECTOR, types.int64, types.int64)
def scatter(
    builder: ir.IRBuilder, array: Pointer, index: ir.Value, value: ir.Value, group: ir.Value, stride: ir.Value
) -> None:
    """Store each `group` of neighbouring lanes `stride` elements after the group before it."""
    stored = to_stored(builder, value, array.dtype)
    for lane in map(I64, range(LANES)):
        offset = builder.add(builder.mul(builder.udiv(lane, group), stride), builder.urem(lane, group))
        array.at(builder, builder.add(index, offset)).write(builder, builder.extract_element(stored, lane))


@operation(VECTOR, VECTOR, None)
def round_like(builder: ir.IRBuilder, value: ir.Value, array: Pointer) -> ir.Value:
    """The nearest numbers that the array's type holds, ties to even."""
    if array.dtype != types.uint8:
        return _from_stored(builder, to_stored(builder, value, array.dtype), array.dtype)
    value = _clamp(builder, value, FP8_MAX)
    # Adding a number 20 binades up drops all but three mantissa bits; below 2^-6 the step stays fixed.
    shift = builder.fmul(_larger(builder, _binade(builder, value), _floats(2**-6)), _floats(1.5 * 2**20))
    return builder.fsub(builder.fadd(value, shift), shift)


@operation(VECTOR, VECTOR)
def exp(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """e to the power, within 3e-7 near zero; exactly 0 below -88."""
    power = _clamp(builder, builder.fmul(value, _floats(math.log2(math.e))), 127)
    whole = call(builder, "llvm.rint.v16f32", FLOATS, power)
    fraction = builder.fsub(power, whole)
    series = _floats(math.log(2) ** 6 / math.factorial(6))
    for degree in reversed(range(6)):
        series = fused_multiply_add(builder, series, fraction, _floats(math.log(2) ** degree / math.factorial(degree)))
    exponent = builder.shl(builder.add(builder.fptosi(whole, WORDS), _words(127)), _words(23))
    return builder.fmul(series, builder.bitcast(exponent, FLOATS))


@operation(VECTOR, VECTOR, types.int64)
def keep_lanes(builder: ir.IRBuilder, value: ir.Value, bits: ir.Value) -> ir.Value:
    """-inf in each lane whose bit is clear."""
    kept = builder.bitcast(builder.trunc(bits, I16), ir.VectorType(ir.IntType(1), LANES))
    return builder.select(kept, value, _floats(-math.inf))


@operation(VECTOR, VECTOR)
def absolute(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, "llvm.fabs.v16f32", FLOATS, value)


@operation(VECTOR, VECTOR)
def full(_: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return value


@operation(types.float32, VECTOR)
def lane_sum(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, ir.IRBuilder.fadd)


@operation(types.float32, VECTOR)
def lane_max(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, _larger)


maximum = operation(VECTOR, VECTOR, VECTOR)(_larger)
binade = operation(VECTOR, VECTOR)(_binade)
fma = operation(VECTOR, VECTOR, VECTOR, VECTOR)(fused_multiply_add)


def _define(python_operator: Callable[..., Any], instruction: Callable[..., ir.Value]) -> None:
    apply = operation(VECTOR, VECTOR, VECTOR)(instruction)
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
