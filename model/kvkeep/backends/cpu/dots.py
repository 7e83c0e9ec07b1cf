"""Sums of products of 8-bit integers, with each CPU's own instructions. All give the same exact sums.

A *quad* is a vector with a word for each of a tile's columns. Each word has the weights for four inputs in a row.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.memory import F32, I8, I16, I32, I64, call
from kvkeep.backends.cpu.rounding import FIRST_HALF, RAISE, SECOND_HALF, WHOLE, Inputs
from kvkeep.backends.cpu.target import is_arm
from kvkeep.backends.cpu.vectors import FLOATS, LANES, emit_fma, emit_shuffle, emit_splat, like

WORDS, SHORTS = ir.VectorType(I32, LANES), ir.VectorType(I16, 16)
Lazy = Callable[[], Any]  # emits the code that unpacks a vector, so that it takes up registers only once it is needed


class Integers(NamedTuple):
    """32 weights of each column, before they are scaled. Each stands for `multiplier * (stored - zero)`."""

    quads: Sequence[Lazy]
    bits: int  # narrower weights are not signed, and those of 8 bits are unless they have a zero
    zero: int = 0
    multipliers: Sequence[Lazy] = ()  # none, or words within int8's range for the first and for the last 16 weights
    columns: int = LANES


@dataclass(frozen=True)
class Dots:
    """Emits int8 dot products, for CPUs that multiply and add four pairs of bytes in one instruction."""

    instruction: str
    lanes: int  # words in a register
    # True if the instruction takes its weights as unsigned. Signed weights are then raised by `RAISE`.
    raises_weights: bool = False
    columns: int = LANES  # in a tile of unpacked weights: as many as there are registers for

    def as_operands(self, b: Any, weights: Integers) -> Integers:
        """Return the same weights in the form that the instruction takes, which is the form that `sums` needs."""
        if weights.bits < 8 and not weights.zero:  # small and not negative, which suits both kinds
            return weights
        zero = RAISE if self.raises_weights else 0

        def moved(quad: Lazy) -> Any:
            each = as_bytes(b, words := quad())
            return b.bitcast(b.add(each, like(each, (zero - weights.zero) % 256)), words.type)

        return weights._replace(quads=[functools.partial(moved, quad) for quad in weights.quads], bits=8, zero=zero)

    def sums(self, b: Any, weights: Integers, tokens: Sequence[Inputs]) -> list[Any]:
        """Emit each token's sum for each column, as floats. No sum reaches 2**24, so they are exact."""
        floats = ir.VectorType(F32, weights.columns)

        def over(span: range) -> list[Any]:
            return [b.sitofp(total, floats) for total in self.integer_sums(b, weights, span, tokens)]

        if not weights.multipliers:
            return over(WHOLE)
        first, second = (b.sitofp(multiplier(), floats) for multiplier in weights.multipliers)
        totals = [b.fmul(half, first) for half in over(FIRST_HALF)]
        return [emit_fma(b, half, second, total) for half, total in zip(over(SECOND_HALF), totals, strict=True)]

    def integer_sums(self, b: Any, weights: Integers, span: range, tokens: Sequence[Inputs]) -> list[Any]:
        """Emit each token's int32 sums over the weights of `span`."""
        starts = (emit_splat(b, inputs.correction(span) if weights.zero else I32(0), self.lanes) for inputs in tokens)
        totals = [[start] * (weights.columns // self.lanes) for start in starts]
        for at in span:
            parts = split(b, weights.quads[at](), self.lanes)
            for total, inputs in zip(totals, tokens, strict=True):
                four = as_bytes(b, emit_splat(b, inputs.four(at), self.lanes))
                total[:] = [self.add_products(b, each, part, four) for each, part in zip(total, parts, strict=True)]
        return [joined(b, total) for total in totals]

    def add_products(self, b: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return call(b, self.instruction, total.type, total, weights, inputs)


class ArmDots(Dots):
    """ARM's dot product. Numba may not know that the CPU has it, so each function that uses it tells LLVM."""

    def add_products(self, b: Any, total: Any, weights: Any, inputs: Any) -> Any:
        set.add(b.function.attributes, '"target-features"="+neon,+dotprod"')  # llvmlite's own `add` refuses this one
        return super().add_products(b, total, weights, inputs)


class PlainDots(Dots):
    """Emits int8 dot products for any CPU. They take many instructions, so every format calls one function."""

    def integer_sums(self, b: Any, weights: Integers, span: range, tokens: Sequence[Inputs]) -> list[Any]:
        quads, fours = (cgutils.alloca_once(b, kind, len(span)) for kind in (WORDS, I32))
        for index, at in enumerate(span):
            b.store(weights.quads[at](), b.gep(quads, [I64(index)]))
        totals, total = [], cgutils.alloca_once(b, WORDS)
        for inputs in tokens:
            for index, at in enumerate(span):
                b.store(inputs.four(at), b.gep(fours, [I64(index)]))
            b.call(_plain_function(b.module), [total, quads, fours, I64(len(span))])
            totals.append(b.load(total))
        return totals


def _plain_function(module: Any) -> Any:
    """(total, weights, inputs, count): the sums of so many quads."""
    signature = ir.FunctionType(ir.VoidType(), [WORDS.as_pointer(), WORDS.as_pointer(), I32.as_pointer(), I64])
    function = cgutils.get_or_insert_function(module, signature, "kvkeep_plain_dots")
    if not function.is_declaration:
        return function
    function.linkage = "internal"
    function.attributes.add("noinline")
    b, (result, weights, inputs, count) = ir.IRBuilder(function.append_basic_block()), function.args

    def halves(values: Any) -> tuple[Any, Any]:
        """The low and the high half of each lane, with their signs."""
        half = like(values, values.type.element.width // 2)
        return b.ashr(b.shl(values, half), half), b.ashr(values, half)

    total = cgutils.alloca_once_value(b, WORDS(None))
    with cgutils.for_range(b, count) as quad:
        four = emit_splat(b, b.load(b.gep(inputs, [quad.index])))
        own, theirs = (
            b.bitcast(each, ir.VectorType(I16, 2 * LANES)) for each in (b.load(b.gep(weights, [quad.index])), four)
        )
        pairs = b.add(*(b.mul(*pair) for pair in zip(halves(own), halves(theirs), strict=True)))  # 32,512 at most
        b.store(b.add(b.load(total), b.add(*halves(b.bitcast(pairs, WORDS)))), total)
    b.store(b.load(total), result)
    b.ret_void()
    return function


class Avx2Dots(Dots):
    """AVX2 adds pairs of products in 16 bits, and needs a second instruction to widen them.

    With narrow weights, four or eight quads are added up before that. Their sum starts from the zero's share, so that
    it ends within 16 bits even if it wraps around on the way.
    """

    def as_operands(self, b: Any, weights: Integers) -> Integers:
        return weights

    def sums(self, b: Any, weights: Integers, tokens: Sequence[Inputs]) -> list[Any]:
        if weights.bits == 8:
            return super().sums(b, weights, tokens)
        largest = max(weights.zero, 2**weights.bits - 1 - weights.zero)
        is_whole = largest * 127 * 2 * len(WHOLE) < 2**15 and not weights.multipliers
        widened: list[list[Any]] = [[] for _ in tokens]
        for index, span in enumerate([WHOLE] if is_whole else [FIRST_HALF, SECOND_HALF]):
            pairs = self._pair_sums(b, weights, span, tokens)
            words = weights.multipliers[index]() if weights.multipliers else WORDS([1] * LANES)
            twice = b.or_(b.and_(words, like(words, 0xFFFF)), b.shl(words, like(words, 16)))
            factors = [b.bitcast(half, SHORTS) for half in split(b, twice, 8)]
            for own, halves in zip(widened, pairs, strict=True):
                own.append(joined(b, [_widened(b, *each) for each in zip(halves, factors, strict=True)]))
        return [b.sitofp(functools.reduce(b.add, own), FLOATS) for own in widened]

    def add_products(self, b: Any, total: Any, weights: Any, inputs: Any) -> Any:
        """For signed weights. The instruction takes unsigned ones, so each weight's sign moves to its input."""
        sizes = call(b, "llvm.abs.v32i8", weights.type, weights, ir.IntType(1)(0))
        signed = call(b, "llvm.x86.avx2.psign.b", inputs.type, inputs, weights)
        pairs = call(b, self.instruction, SHORTS, sizes, signed)
        return _settled(b, b.add(total, _widened(b, pairs, like(pairs, 1))))

    def _pair_sums(self, b: Any, weights: Integers, span: range, tokens: Sequence[Inputs]) -> list[list[Any]]:
        """For each token and each 8 columns, two int16 sums for a column."""
        starts = (b.bitcast(emit_splat(b, inputs.pair_sums(span), 8), SHORTS) for inputs in tokens)
        sums = [[b.mul(start, like(start, -weights.zero))] * 2 for start in starts]
        for at in span:
            halves = split(b, weights.quads[at](), 8)
            for own, inputs in zip(sums, tokens, strict=True):
                four = as_bytes(b, emit_splat(b, inputs.four(at), 8))
                for index, half in enumerate(halves):
                    own[index] = _settled(b, b.add(own[index], call(b, self.instruction, SHORTS, half, four)))
        return sums


def _widened(b: Any, pairs: Any, factors: Any) -> Any:
    return call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, factors)


def _settled(b: Any, vector: Any) -> Any:
    """Make the compiler work this value out here. Otherwise it loads and multiplies too far ahead for its registers."""
    return b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0,~{memory}", [vector], side_effect=True)


def as_bytes(b: Any, words: Any) -> Any:
    return b.bitcast(words, ir.VectorType(I8, 4 * words.type.count))


def split(b: Any, words: Any, lanes: int) -> list[Any]:
    """Cut words into vectors of bytes, each as long as `lanes` words."""
    parts = (list(range(first, first + lanes)) for first in range(0, words.type.count, lanes))
    return [as_bytes(b, emit_shuffle(b, words, words, part)) for part in parts]


def joined(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        lanes = list(range(2 * parts[0].type.count))
        parts = [emit_shuffle(b, left, right, lanes) for left, right in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


# By the CPU feature that each needs, best first.
DOTS = {
    "avx512vnni": Dots("llvm.x86.avx512.vpdpbusd.512", 16, raises_weights=True, columns=32),
    "avxvnni": Dots("llvm.x86.avx512.vpdpbusd.256", 8, raises_weights=True),
    "avx2": Avx2Dots("llvm.x86.avx2.pmadd.ub.sw", 8),
    "dotprod": ArmDots("llvm.aarch64.neon.sdot.v4i32.v16i8", 4),
    "plain": PlainDots("", 4),
}


def best_dots(triple: str, features: str) -> str:
    present = set(features.split(","))
    if triple.startswith("arm64-apple"):  # all have it, and LLVM does not always list their features
        return "dotprod"
    return next((name for name in DOTS if f"+{name}" in present and (name == "dotprod") == is_arm(triple)), "plain")
