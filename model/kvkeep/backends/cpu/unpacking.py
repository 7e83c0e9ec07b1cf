"""Emits the code that takes quantised blocks apart, for the 16 output columns of a strip at once.

A strip's block has the 16 scales first, if they are shorter than a word. Then come the block's words, each
with those of all 16 columns side by side. So the weights stay at their own width, bit for bit.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from kvkeep.backends import formats
from kvkeep.backends.cpu.dots import WORDS, Integers, Lazy
from kvkeep.backends.cpu.memory import I8, I16, I32, I64, call, pointer
from kvkeep.backends.cpu.shuffles import Shuffle
from kvkeep.backends.cpu.vectors import BFLOAT16, FLOAT16, FLOATS, LANES, emit_from_float16, emit_load, emit_splat, like
from kvkeep.backends.formats import Format

EACH_BYTE = 0x01010101
# What each 4-bit index stands for. MXFP4's values are doubled, which makes them integers.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
MXFP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Memory is read fastest in order, so Q6_K's words are stored in the order in which its two steps first use them.
Q6_K_STEP = [48, 49, *(word for at in range(8) for word in (32 + at, at)), *range(8, 16)]
WORD_ORDERS = {
    formats.Q6_K: [*Q6_K_STEP, *(word + (2 if word >= 48 else 8 if word >= 32 else 16) for word in Q6_K_STEP)]
}


class Group(NamedTuple):
    """32 weights of each column, which stand for `scale * integer - minimum`."""

    integers: Integers
    scale: Lazy
    minimum: Lazy | None = None


class Block:
    """Indexes and shifts are Python integers, or LLVM values that are known only when the kernel runs."""

    def __init__(self, b: Any, shuffle: Shuffle, form: Format, address: Any) -> None:
        self.b, self._shuffle, self._address = b, shuffle, address
        self._first_word = form.scale_bytes * LANES

    def word(self, index: int, more: Any = None) -> Any:
        b, offset = self.b, I64(self._first_word + 4 * LANES * index)
        offset = offset if more is None else b.add(offset, b.mul(more, I64(4 * LANES)))
        return b.load(pointer(b, self._address, WORDS, offset), align=1)

    def scale(self, kind: int = FLOAT16) -> Any:
        return emit_load(self.b, kind, self._address)

    def scale_byte(self) -> Any:
        return self.b.load(pointer(self.b, self._address, ir.VectorType(I8, LANES)), align=1)

    def float16(self, words: Any, shift: int) -> Any:
        return emit_from_float16(self.b, self.b.trunc(self.bits(words, shift, 0xFFFF), ir.VectorType(I16, LANES)))

    def bits(self, words: Any, shift: Any, mask: int) -> Any:
        count = like(words, shift) if isinstance(shift, int) else emit_splat(self.b, self.b.trunc(shift, I32))
        return self.b.and_(self.b.lshr(words, count), like(words, mask))

    def nibbles(self, index: int, shift: Any, more: Any = None) -> Any:
        return self.bits(self.word(index, more), shift, 0x0F * EACH_BYTE)

    def with_high_bits(self, low: Any, high: Any, low_bits: int = 4) -> Any:
        return self.b.or_(low, self.b.shl(high, like(high, low_bits)))

    def nibble_quad(self, first_word: int, at: int, more: Any = None) -> Any:
        """Quad `at` of four words whose low nibbles are the first 16 weights, and whose high ones are the others."""
        return self.nibbles(first_word + at % 4, at // 4 * 4, more)

    def looked_up(self, table: Sequence[int], first_word: int, at: int, more: Any = None) -> Any:
        """As `nibble_quad`, with each nibble replaced by its entry in `table`."""
        return self._shuffle.look_up(self.b, table, self.nibble_quad(first_word, at, more))

    def six_bit_scale(self, low: Any, high: Any) -> Any:
        """An integer from its low 4 and its high 2 bits. It is stored as 32 more than it is."""
        return self.b.sub(self.with_high_bits(low, high), like(low, 32))


def _eight_bits(scale_kind: int, block: Block, step: Any) -> Iterator[Group]:
    yield Group(Integers([partial(block.word, at) for at in range(8)], 8), partial(block.scale, scale_kind))


def _q4_0(block: Block, step: Any) -> Iterator[Group]:
    yield Group(Integers([partial(block.nibble_quad, 0, at) for at in range(8)], 4, zero=8), block.scale)


def _five_bit_quad(block: Block, first_word: int, at: int) -> Any:
    """Quad `at` of five words. The first has each weight's fifth bit, and the others are as in Q4_0."""
    b, four = block.b, block.bits(block.word(first_word), 4 * at, 0xF)
    two_and_two = b.or_(four, b.shl(four, like(four, 14)))
    one_in_each_byte = block.bits(b.or_(two_and_two, b.shl(two_and_two, like(four, 7))), 0, EACH_BYTE)
    return block.with_high_bits(block.nibble_quad(first_word + 1, at), one_in_each_byte)


def _q5_0(block: Block, step: Any) -> Iterator[Group]:
    yield Group(Integers([partial(_five_bit_quad, block, 0, at) for at in range(8)], 5, zero=16), block.scale)


def _q5_1(block: Block, step: Any) -> Iterator[Group]:
    """Word 0 has a float16 scale, and a float16 that is added to each weight."""
    both, quads = block.word(0), [partial(_five_bit_quad, block, 1, at) for at in range(8)]
    yield Group(Integers(quads, 5), partial(block.float16, both, 0), lambda: block.b.fneg(block.float16(both, 16)))


def _q4_k_or_q5_k(bits: int, block: Block, step: Any) -> Iterator[Group]:
    """Word 0 has two float16 factors. Words 1 to 3 have a 6-bit scale and minimum for each of 8 groups.

    Q5_K then has 8 words in which bit g of each byte is a fifth bit of group g. Last come the nibbles: every 8 words
    have one group in the low nibbles and the next in the high ones.
    """
    b, both = block.b, block.word(0)

    def factors(which: int) -> list[Lazy]:
        """Those of the step's four groups. `which` is 0 for the scales and 1 for the minimums."""
        common, own = block.float16(both, 16 * which), block.word(1 + which)
        # The last four groups have 4 bits in word 3, and 2 above those of the first four groups.
        last_four = b.or_(block.nibbles(3, 4 * which), block.bits(own, 2, 0x30 * EACH_BYTE))
        four = b.select(b.icmp_unsigned("==", step, I64(0)), own, last_four)
        return [partial(factor, four, common, group) for group in range(4)]

    def factor(four: Any, common: Any, group: int) -> Any:
        return b.fmul(b.sitofp(block.bits(four, 8 * group, 0x3F), FLOATS), common)

    def quad(group: int, at: int) -> Any:
        low = block.nibbles((4 if bits == 4 else 12) + group // 2 * 8 + at, group % 2 * 4, b.mul(step, I64(16)))
        if bits == 4:
            return low
        fifth = block.bits(block.word(4 + at), b.add(b.mul(step, I64(4)), I64(group)), EACH_BYTE)
        return block.with_high_bits(low, fifth)

    for group, (scale, minimum) in enumerate(zip(factors(0), factors(1), strict=True)):
        yield Group(Integers([partial(quad, group, at) for at in range(8)], bits), scale, minimum)


def _q6_k(block: Block, step: Any) -> Iterator[Group]:
    """In the file, the first half of a block has its nibbles in words 0 to 15, low ones first, and its 2-bit parts in
    words 32 to 39. Words 48 and 49 have an int8 scale for every 16 of its weights.
    """
    b = block.b
    common, skipped = block.scale(), b.mul(step, I64(len(Q6_K_STEP)))

    def quad(at: int) -> Any:
        high = block.bits(block.word(Q6_K_STEP.index(32 + at % 8), skipped), at // 8 * 2, 3 * EACH_BYTE)
        return block.with_high_bits(block.nibbles(Q6_K_STEP.index(at % 16), at // 16 * 4, skipped), high)

    def multiplier(index: int) -> Any:
        four = block.word(Q6_K_STEP.index(48 + index // 4), skipped)
        return b.ashr(b.shl(four, like(four, 24 - 8 * (index % 4))), like(four, 24))

    for group in range(4):
        quads = [partial(quad, 8 * group + at) for at in range(8)]
        multipliers = [partial(multiplier, 2 * group + half) for half in (0, 1)]
        yield Group(Integers(quads, 6, 32, multipliers), lambda: common)


def _q3_k(block: Block, step: Any) -> Iterator[Group]:
    """Words 0 to 7 have the third bits: bit n of each byte is for the nth run of 32 weights. Each step then has 8 words
    of 2-bit parts, for four such runs. Words 24 to 26 have a 6-bit scale for every 16 weights.
    """
    b = block.b
    common, first_bit = block.scale(), b.mul(step, I64(4))

    def quad(at: int) -> Any:
        low = block.bits(block.word(8 + at % 8, b.mul(step, I64(8))), at // 8 * 2, 3 * EACH_BYTE)
        third = block.bits(block.word(at % 8), b.add(first_bit, I64(at // 8)), EACH_BYTE)
        return block.with_high_bits(low, third, low_bits=2)

    def multiplier(index: int) -> Any:
        word, byte = divmod(index, 4)
        low = block.bits(block.word(24 + word), b.add(first_bit, I64(8 * byte)), 0xF)
        high = block.bits(block.word(26), b.add(first_bit, I64(8 * byte + 2 * word)), 3)
        return block.six_bit_scale(low, high)

    for group in range(4):
        quads = [partial(quad, 8 * group + at) for at in range(8)]
        multipliers = [partial(multiplier, 2 * group + half) for half in (0, 1)]
        yield Group(Integers(quads, 3, 4, multipliers), lambda: common)


def _iq4_nl(block: Block, step: Any) -> Iterator[Group]:
    yield Group(Integers([partial(block.looked_up, IQ4_VALUES, 0, at) for at in range(8)], 8), block.scale)


def _iq4_xs(block: Block, step: Any) -> Iterator[Group]:
    """Word 0 has a float16 factor, and the high bits of each group's 6-bit scale. Word 1 has the low bits.

    Each of the 8 groups then has four words, as in IQ4_NL.
    """
    b, first_word = block.b, block.word(0)
    common = block.float16(first_word, 0)

    def scale(group: Any) -> Any:
        low = block.bits(block.word(1), b.mul(group, I64(4)), 0xF)
        high = block.bits(first_word, b.add(b.mul(group, I64(2)), I64(16)), 3)
        return b.fmul(b.sitofp(block.six_bit_scale(low, high), FLOATS), common)

    for parity in (0, 1):
        group = b.add(b.mul(step, I64(2)), I64(parity))
        quads = [partial(block.looked_up, IQ4_VALUES, 2, at, b.mul(group, I64(4))) for at in range(8)]
        yield Group(Integers(quads, 8), partial(scale, group))


def _mxfp4(block: Block, step: Any) -> Iterator[Group]:
    """The scale is 2 ** (its byte - 128). The two smallest are subnormal, and so slow, and are taken as 0."""
    b, zero = block.b, 16  # added to the table's values, which makes them those of a 5-bit format

    def scale() -> Any:
        stored = block.scale_byte()
        exponent = b.zext(call(b, f"llvm.usub.sat.v{LANES}i8", stored.type, stored, like(stored, 1)), WORDS)
        return b.bitcast(b.shl(exponent, like(exponent, 23)), FLOATS)

    table = [value + zero for value in MXFP4_VALUES]
    yield Group(Integers([partial(block.looked_up, table, 0, at) for at in range(8)], 5, zero), scale)


# Each yields the groups of one step, which is a whole block or else so many of its weights.
UNPACKERS: dict[Format, Callable[[Block, Any], Iterator[Group]]] = {
    formats.INT8: partial(_eight_bits, BFLOAT16),
    formats.Q8_0: partial(_eight_bits, FLOAT16),
    formats.Q5_1: _q5_1,
    formats.Q5_0: _q5_0,
    formats.Q4_0: _q4_0,
    formats.Q6_K: _q6_k,
    formats.Q5_K: partial(_q4_k_or_q5_k, 5),
    formats.Q4_K: partial(_q4_k_or_q5_k, 4),
    formats.Q3_K: _q3_k,
    formats.IQ4_NL: _iq4_nl,
    formats.IQ4_XS: _iq4_xs,
    formats.MXFP4: _mxfp4,
}
STEP_WEIGHTS = {formats.Q6_K: 128, formats.Q5_K: 128, formats.Q4_K: 128, formats.Q3_K: 128, formats.IQ4_XS: 64}
