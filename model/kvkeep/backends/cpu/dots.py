"""Sums of products of 8-bit integers, with each CPU's own instructions. All give the same exact sums.

A *quad* is a vector of 16 words. Each word has four weights of one output column, for four inputs in a row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.memory import I8, I16, I32, I64, call
from kvkeep.backends.cpu.target import is_arm
from kvkeep.backends.cpu.vectors import LANES, emit_shuffle, emit_splat, like

WORDS = ir.VectorType(I32, LANES)
Quad = Callable[[], Any]  # emits the code that unpacks it, so that it takes up registers only once it is needed
Inputs = Callable[[int], Any]  # loads one token's four int8 inputs for the quad of this number, as a word


@dataclass(frozen=True)
class Dots:
    """Emits int8 dot products, for CPUs that multiply and add four pairs of bytes in one instruction."""

    instruction: str
    lanes: int  # words in a register
    # True if the instruction takes its weights as unsigned. 8-bit weights are then raised by 128. Narrower ones are
    # small and not negative, and so suit both kinds.
    raises_weights: bool = False

    def sums(self, b: Any, quads: Sequence[Quad], tokens: Sequence[Inputs], bits: int) -> list[Any]:
        """Emit 16 int32 sums for each token."""
        totals = [[ir.VectorType(I32, self.lanes)(None)] * (LANES // self.lanes) for _ in tokens]
        for index, quad in enumerate(quads):
            words = quad()
            words = b.xor(words, like(words, 0x80808080)) if self.raises(bits, len(tokens)) else words
            parts = split(b, words, self.lanes)
            for total, inputs in zip(totals, tokens, strict=True):
                four = as_bytes(b, emit_splat(b, inputs(index), self.lanes))
                total[:] = [self.add_products(b, each, part, four) for each, part in zip(total, parts, strict=True)]
        return [joined(b, total) for total in totals]

    def raises(self, bits: int, tokens: int) -> bool:
        """Whether `sums` takes each weight as 128 more than it is."""
        return bits == 8 and self.raises_weights

    def add_products(self, b: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return call(b, self.instruction, total.type, total, weights, inputs)


class PlainDots(Dots):
    """Emits int8 dot products for any CPU. They take many instructions, so every format calls one function."""

    def sums(self, b: Any, quads: Sequence[Quad], tokens: Sequence[Inputs], bits: int) -> list[Any]:
        weights, inputs = (cgutils.alloca_once(b, kind, len(quads)) for kind in (WORDS, I32))
        for index, quad in enumerate(quads):
            b.store(quad(), b.gep(weights, [I64(index)]))
        totals, total = [], cgutils.alloca_once(b, WORDS)
        for own in tokens:
            for index in range(len(quads)):
                b.store(own(index), b.gep(inputs, [I64(index)]))
            b.call(_plain_function(b.module), [total, weights, inputs, I64(len(quads))])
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

    With narrow weights several quads can be added up before that, since their sums cannot overflow. 8-bit weights could
    overflow at once, so they are taken as two nibbles.
    """

    def sums(self, b: Any, quads: Sequence[Quad], tokens: Sequence[Inputs], bits: int) -> list[Any]:
        if bits == 8 and len(tokens) == 1:
            return [self._signed_sums(b, quads, tokens[0])]
        run = 32767 // (2 * (2**bits - 1) * 127)
        passes = [(quads[first : first + run], first, 1) for first in range(0, len(quads), run)] if run else []
        for shift in () if run else (0, 4):
            passes.append(([partial(_raised_nibbles, b, quad, shift) for quad in quads], 0, 1 << shift))
        words = ir.VectorType(I32, 8)
        totals = [[words(None)] * 2 for _ in tokens]
        for some, first, factor in passes:
            for total, short in zip(totals, self._short_sums(b, some, first, tokens), strict=True):
                total[:] = [b.add(own, _widened(b, each, factor)) for own, each in zip(total, short, strict=True)]
        return [joined(b, total) for total in totals]

    def raises(self, bits: int, tokens: int) -> bool:
        return bits == 8 and tokens > 1

    def _signed_sums(self, b: Any, quads: Sequence[Quad], inputs: Inputs) -> Any:
        """For one token it takes fewer instructions to move each weight's sign to its input than to split nibbles."""
        totals = [ir.VectorType(I32, 8)(None)] * 2
        for index, quad in enumerate(quads):
            four = as_bytes(b, emit_splat(b, inputs(index), 8))
            for half, weights in enumerate(split(b, quad(), 8)):
                sizes = call(b, "llvm.abs.v32i8", weights.type, weights, ir.IntType(1)(0))
                signed = call(b, "llvm.x86.avx2.psign.b", four.type, four, weights)
                pairs = call(b, self.instruction, ir.VectorType(I16, 16), sizes, signed)
                totals[half] = b.add(totals[half], _widened(b, pairs, 1))
        return joined(b, totals)

    def _short_sums(self, b: Any, quads: Sequence[Quad], first: int, tokens: Sequence[Inputs]) -> list[list[Any]]:
        pairs = ir.VectorType(I16, 16)
        sums = [[pairs(None)] * 2 for _ in tokens]
        for index, quad in enumerate(quads, first):
            parts = split(b, quad(), 8)
            for own, inputs in zip(sums, tokens, strict=True):
                four = as_bytes(b, emit_splat(b, inputs(index), 8))
                for half, weights in enumerate(parts):
                    own[half] = _settled(b, b.add(own[half], call(b, self.instruction, pairs, weights, four)))
        return sums


def _widened(b: Any, pairs: Any, factor: int) -> Any:
    return call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), pairs, like(pairs, factor))


def _raised_nibbles(b: Any, quad: Quad, shift: int) -> Any:
    words = quad()
    raised = b.xor(words, like(words, 0x80808080))
    return b.and_(b.lshr(raised, like(words, shift)), like(words, 0x0F0F0F0F))


def _settled(b: Any, vector: Any) -> Any:
    """Make the compiler work this value out here. Otherwise it loads and multiplies too far ahead for its registers."""
    return b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=x,0,~{memory}", [vector], side_effect=True)


def as_bytes(b: Any, words: Any) -> Any:
    return b.bitcast(words, ir.VectorType(I8, 4 * words.type.count))


def split(b: Any, words: Any, lanes: int) -> list[Any]:
    """Cut 16 words into vectors of bytes, each as long as `lanes` words."""
    parts = (list(range(first, first + lanes)) for first in range(0, LANES, lanes))
    return [as_bytes(b, emit_shuffle(b, words, words, part)) for part in parts]


def joined(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        lanes = list(range(2 * parts[0].type.count))
        parts = [emit_shuffle(b, left, right, lanes) for left, right in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


# By the CPU feature that each needs, best first.
DOTS = {
    "avx512vnni": Dots("llvm.x86.avx512.vpdpbusd.512", 16, raises_weights=True),
    "avxvnni": Dots("llvm.x86.avx512.vpdpbusd.256", 8, raises_weights=True),
    "avx2": Avx2Dots("llvm.x86.avx2.pmadd.ub.sw", 8),
    "dotprod": Dots("llvm.aarch64.neon.sdot.v4i32.v16i8", 4),
    "plain": PlainDots("", 4),
}


def best_dots(triple: str, features: str) -> str:
    present = set(features.split(","))
    if triple.startswith("arm64-apple"):  # all have it, and LLVM does not always list their features
        return "dotprod"
    return next((name for name in DOTS if f"+{name}" in present and (name == "dotprod") == is_arm(triple)), "plain")
