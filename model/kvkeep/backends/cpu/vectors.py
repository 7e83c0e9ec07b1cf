"""A vector of 16 floats for kernels. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON."""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from kvkeep.backends.cpu.memory import F32, FLOAT, I8, I16, I32, I64, INT, VOID, call, pointer, primitive
from kvkeep.backends.cpu.target import CONVERTS_FLOAT16

LANES = 16
FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
ELEMENTS = {FLOAT32: F32, FLOAT16: I16, BFLOAT16: I16, INT8: I8}
ITEM_BYTES = (4, 2, 2, 1)
FLOATS = ir.VectorType(F32, LANES)


class VectorType(types.Type):
    pass


VECTOR = VectorType("Vector16")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda context: lambda left, right: VECTOR if left == right == VECTOR else None)
    lower_builtin(symbol, VectorType, VectorType)(lambda context, b, signature, pair: getattr(b, instruction)(*pair))


for pair in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv")):
    define_operator(*pair)


def emit_shuffle(b: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(lanes))


def emit_splat(b: Any, value: Any, width: int = LANES) -> Any:
    first = b.insert_element(ir.VectorType(value.type, width)(None), value, I32(0))
    return emit_shuffle(b, first, first, [0] * width)


def emit_fma(b: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(b, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)


def like(values: Any, number: float) -> Any:
    """A constant vector of the same type as `values`."""
    return values.type([number] * values.type.count)


def emit_from_float16(b: Any, halves: Any) -> Any:
    """`halves` are 16-bit integers with the bits of finite float16 numbers."""
    floats, width = ir.VectorType(F32, halves.type.count), halves.type.count
    if CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), width)), floats)
    # Put the sign, exponent and mantissa where float32 has them, and then correct the exponent's bias.
    words = b.sext(halves, ir.VectorType(I32, width))
    moved = b.bitcast(b.and_(b.shl(words, like(words, 13)), like(words, 0x8FFFE000)), floats)
    return b.fmul(moved, like(moved, 2.0**112))


def emit_to_float16(b: Any, values: Any) -> Any:
    """Round numbers within float16's range to the nearest, with ties to even. Gives their bits."""
    halves = ir.VectorType(I16, LANES)
    if CONVERTS_FLOAT16:
        return b.bitcast(b.fptrunc(values, ir.VectorType(ir.HalfType(), LANES)), halves)
    words = b.bitcast(values, ir.VectorType(I32, LANES))
    size = b.and_(words, like(words, 0x7FFFFFFF))
    # Adding a power of two that is 2**13 times as large makes the CPU round off the bits that float16 lacks.
    exponent = b.bitcast(b.and_(size, like(words, 0x7F800000)), FLOATS)
    large = b.fmul(emit_larger(b, exponent, constant(2.0**-14)), constant(2.0**13))
    rounded = b.fmul(b.fsub(b.fadd(b.bitcast(size, FLOATS), large), large), constant(2.0**-112))
    sign = b.lshr(b.xor(words, size), like(words, 16))
    return b.trunc(b.or_(sign, b.lshr(b.bitcast(rounded, words.type), like(words, 13))), halves)


def emit_load(b: Any, kind: int, address: Any, offset: Any = 0, width: int = LANES) -> Any:
    """Load `width` numbers stored as `kind`, and convert them to float32."""
    floats = ir.VectorType(F32, width)
    stored = b.load(pointer(b, address, ir.VectorType(ELEMENTS[kind], width), offset), align=1)
    if kind == INT8:
        return b.sitofp(stored, floats)
    if kind == FLOAT16:
        return emit_from_float16(b, stored)
    if kind == BFLOAT16:
        words = ir.VectorType(I32, width)
        return b.bitcast(b.shl(b.zext(stored, words), words([16] * width)), floats)
    return stored


def emit_rotate(b: Any, values: Any, rotation: Any) -> Any:
    """Apply RoPE: multiply `values` by those at the address `rotation`, as complex numbers in two adjacent lanes."""
    lanes, pairs = range(LANES), emit_load(b, FLOAT32, rotation)
    cosines = emit_shuffle(b, pairs, pairs, [lane & ~1 for lane in lanes])
    # x86 doubles lanes for free as it loads them. This barrier keeps LLVM from loading once, and shuffling twice.
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
    pairs = emit_load(b, FLOAT32, rotation)
    sines = emit_shuffle(b, pairs, pairs, [lane | 1 for lane in lanes])
    crossed = b.fmul(emit_shuffle(b, values, values, [lane ^ 1 for lane in lanes]), sines)
    # LLVM fuses this alternating subtract and add into one instruction, on CPUs that have it.
    minus, plus = emit_fma(b, values, cosines, b.fneg(crossed)), emit_fma(b, values, cosines, crossed)
    return emit_shuffle(b, minus, plus, [lane + len(lanes) * (lane & 1) for lane in lanes])


def constant(value: float) -> Any:
    return FLOATS([value] * LANES)


def emit_larger(b: Any, left: Any, right: Any) -> Any:
    return b.select(b.fcmp_ordered(">", left, right), left, right)


def emit_clamp(b: Any, values: Any, limit: float) -> Any:
    values = emit_larger(b, constant(-limit), values)
    return b.select(b.fcmp_ordered(">", values, constant(limit)), constant(limit), values)


def emit_round(b: Any, values: Any) -> Any:
    return call(b, f"llvm.rint.v{LANES}f32", FLOATS, values)


def emit_store_first(b: Any, address: Any, values: Any, count: Any) -> None:
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(values, pointer(b, address, values.type), align=1)
        with part, cgutils.for_range(b, count) as lane:
            target = b.gep(pointer(b, address, values.type.element), [lane.index])
            b.store(b.extract_element(values, lane.index), target, align=1)


def emit_fold(b: Any, values: Any, combine: Any) -> Any:
    """Reduce a vector to a scalar, by combining its two halves repeatedly."""
    while (half := values.type.count // 2) > 0:
        values = combine(*(emit_shuffle(b, values, values, list(range(at, at + half))) for at in (0, half)))
    return b.extract_element(values, I32(0))


@primitive(VECTOR, FLOAT)
def splat(b: Any, value: Any) -> Any:
    return emit_splat(b, value)


@primitive(VECTOR, INT, INT)
def load(b: Any, address: Any, index: Any) -> Any:
    return emit_load(b, FLOAT32, address, b.mul(index, I64(4)))


@primitive(VOID, INT, INT, VECTOR)
def store(b: Any, address: Any, index: Any, values: Any) -> None:
    b.store(values, pointer(b, address, FLOATS, b.mul(index, I64(4))), align=1)


@primitive(VOID, INT, INT, VECTOR, INT)
def store_before(b: Any, address: Any, index: Any, values: Any, end: Any) -> None:
    """Store only the lanes that fall before index `end`."""
    emit_store_first(b, b.add(address, b.mul(index, I64(4))), values, b.sub(end, index))


@primitive(VOID, INT, INT, VECTOR, INT)
def store_float16_before(b: Any, address: Any, index: Any, values: Any, end: Any) -> None:
    words = emit_to_float16(b, emit_clamp(b, values, 65504.0))
    emit_store_first(b, b.add(address, b.mul(index, I64(2))), words, b.sub(end, index))


@primitive(VOID, INT, INT, VECTOR, INT)
def store_int8_before(b: Any, address: Any, index: Any, values: Any, end: Any) -> None:
    words = b.fptosi(emit_round(b, values), ir.VectorType(I32, LANES))
    emit_store_first(b, b.add(address, index), b.trunc(words, ir.VectorType(I8, LANES)), b.sub(end, index))


@primitive(VECTOR, VECTOR, INT, FLOAT)
def first_lanes(b: Any, values: Any, count: Any, filler: Any) -> Any:
    """Keep the first `count` lanes of `values`, and set the rest to `filler`."""
    inside = b.icmp_signed("<", ir.VectorType(I32, LANES)(list(range(LANES))), emit_splat(b, b.trunc(count, I32)))
    return b.select(inside, values, emit_splat(b, filler))


@primitive(VECTOR, VECTOR, VECTOR)
def larger(b: Any, left: Any, right: Any) -> Any:
    return emit_larger(b, left, right)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def multiply_add(b: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_fma(b, left, right, addend)


@primitive(VECTOR, VECTOR)
def rounded(b: Any, values: Any) -> Any:
    return emit_round(b, values)


@primitive(VECTOR, VECTOR, INT)
def rotate(b: Any, values: Any, rotation: Any) -> Any:
    return emit_rotate(b, values, rotation)


@primitive(FLOAT, VECTOR)
def lane_sum(b: Any, values: Any) -> Any:
    return emit_fold(b, values, b.fadd)


@primitive(FLOAT, VECTOR)
def lane_max(b: Any, values: Any) -> Any:
    return emit_fold(b, values, lambda left, right: emit_larger(b, left, right))


@primitive(VECTOR, VECTOR)
def exp(b: Any, values: Any) -> Any:
    """Compute e**x as 2**n * e**r, with |r| <= ln(2) / 2.

    x is clamped to ±60, so that later products do not become subnormal numbers, which are slow.
    """
    values = emit_clamp(b, values, 60.0)
    power = emit_round(b, b.fmul(values, constant(1 / math.log(2))))
    coarse = 355 / 512  # ln(2), rounded to few enough bits that multiplying it by `power` is exact
    rest = emit_fma(b, power, constant(coarse - math.log(2)), emit_fma(b, power, constant(-coarse), values))
    series = constant(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = emit_fma(b, series, rest, constant(1 / math.factorial(degree)))
    words = ir.VectorType(I32, LANES)
    exponent = b.shl(b.add(b.fptosi(power, words), words([127] * LANES)), words([23] * LANES))
    return b.fmul(series, b.bitcast(exponent, FLOATS))
