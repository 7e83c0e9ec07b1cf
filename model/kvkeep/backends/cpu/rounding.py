"""Activations rounded to int8, as the integer products read them.

A rounded group has 32 int8 values, and then eight words: its scale and some sums of its values. Most formats store a
weight as more than it is, and the sums let a product take that excess out again. A band of rows is laid out as
[groups, rows], which is the order in which a product reads it.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import float32

from kvkeep.backends.cpu.memory import F32, FLOAT, I16, I32, INT, get_float, kernel, pointer, primitive, set_float
from kvkeep.backends.cpu.vectors import (
    LANES,
    VECTOR,
    emit_shuffle,
    lane_max,
    larger,
    like,
    load,
    rounded,
    splat,
    store_int8_before,
)
from kvkeep.backends.formats import INPUT_GROUP

RAISE = 128  # added to signed weights, for instructions that take unsigned ones
ROUNDED_BYTES = INPUT_GROUP + 32
WHOLE, FIRST_HALF, SECOND_HALF = SPANS = range(8), range(4), range(4, 8)  # of a group, in words of four values
# The words after the values. The last two have one for each span.
SCALE, SCALED_SUM, CORRECTIONS, PAIR_SUMS = 0, 1, 2, 5


@kernel
def group_stride(rows: int) -> int:
    """Bytes from a row's group to its next. An odd number of cache lines keeps them from sharing cache sets."""
    return (rows | 1) * ROUNDED_BYTES


@primitive(FLOAT, INT, VECTOR, VECTOR)
def _store_sums(b: Any, words: Any, first_half: Any, second_half: Any) -> Any:
    """Store each span's sums in the `words` that follow a group's values. Returns the sum of the whole group."""

    def folded(left: Any, right: Any, run: int, lanes: int) -> Any:
        """Cut the first `lanes` of the two vectors into runs, and add each pair of runs."""
        firsts = [lane for lane in range(lanes) if lane // run % 2 == 0]
        return b.fadd(*(emit_shuffle(b, left, right, [lane + skip for lane in firsts]) for skip in (0, run)))

    eights = folded(first_half, second_half, 8, 32)
    fours = folded(eights, eights, 4, 16)
    halves = folded(fours, fours, 1, 8)  # two pair sums for each half
    whole = b.fadd(halves, emit_shuffle(b, halves, halves, [2, 3, 0, 1]))
    pair_sums = emit_shuffle(b, whole, halves, [0, 1, 4, 5, 6, 7])  # in the order of SPANS
    sums = folded(pair_sums, pair_sums, 1, 6)
    for values, element, word in ((b.fmul(sums, like(sums, -RAISE)), I32, CORRECTIONS), (pair_sums, I16, PAIR_SUMS)):
        integers = b.fptosi(values, ir.VectorType(element, values.type.count))
        b.store(integers, pointer(b, words, integers.type, 4 * word), align=4)
    return b.extract_element(sums, I32(0))


@kernel
def round_row(target: int, stride: int, source: int, depth: int) -> None:
    """The kernel's side of `round_inputs`. The scales come first, so that the CPU overlaps more groups in each loop."""
    zero = splat(0.0)
    for index in range(depth // INPUT_GROUP):
        first, second = load(source, index * INPUT_GROUP), load(source, index * INPUT_GROUP + LANES)
        largest = lane_max(larger(larger(first, zero - first), larger(second, zero - second)))
        set_float(target + index * stride + INPUT_GROUP, SCALE, max(largest / float32(127), float32(1e-30)))
    for index in range(depth // INPUT_GROUP):
        group, words = target + index * stride, target + index * stride + INPUT_GROUP
        scale = get_float(words, SCALE)
        first = rounded(load(source, index * INPUT_GROUP) / splat(scale))
        second = rounded(load(source, index * INPUT_GROUP + LANES) / splat(scale))
        store_int8_before(group, 0, first, INPUT_GROUP)
        store_int8_before(group, LANES, second, INPUT_GROUP)
        total = _store_sums(words, first, second)
        set_float(words, SCALE, scale + (total - total))  # not a number if an input is not, which integers cannot show
        set_float(words, SCALED_SUM, scale * total)


@dataclass(frozen=True)
class Inputs:
    """Emits loads from one rounded group, which lies `offset` bytes after `address`."""

    b: Any
    address: Any
    offset: int = 0

    def four(self, at: int) -> Any:
        """The word with the values `4 * at` to `4 * at + 3`."""
        return self._word(I32, at)

    def scale(self) -> Any:
        return self._word(F32, len(WHOLE) + SCALE)

    def scaled_sum(self) -> Any:
        return self._word(F32, len(WHOLE) + SCALED_SUM)

    def correction(self, span: range) -> Any:
        """What to add to a sum of products with the span's values, if each weight was raised by `RAISE`."""
        return self._word(I32, len(WHOLE) + CORRECTIONS + SPANS.index(span))

    def pair_sums(self, span: range) -> Any:
        """A word with two int16 sums: that of the first two values of every four, and that of the other two."""
        return self._word(I32, len(WHOLE) + PAIR_SUMS + SPANS.index(span))

    def _word(self, kind: Any, index: int) -> Any:
        return self.b.load(pointer(self.b, self.address, kind, self.offset + 4 * index), align=4)
