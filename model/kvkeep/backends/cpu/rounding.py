"""Activations rounded to int8, as the integer products read them.

A rounded row is a run of groups. Each has 32 int8 values, and then eight words: its scale and some sums of its values.
Most formats store a weight as more than it is, and the sums let a product take that excess out again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from kvkeep.backends.cpu.memory import F32, I16, I32, INT, VOID, kernel, pointer, primitive, set_float
from kvkeep.backends.cpu.vectors import (
    LANES,
    VECTOR,
    emit_fold,
    emit_shuffle,
    lane_max,
    lane_sum,
    larger,
    load,
    rounded,
    splat,
    store_int8_before,
)
from kvkeep.backends.formats import INPUT_GROUP

ROUNDED_BYTES = INPUT_GROUP + 32
WHOLE, FIRST_HALF, SECOND_HALF = SPANS = range(8), range(4), range(4, 8)  # of a group, in words of four values
SCALE, SCALED_SUM, SUMS, PAIR_SUMS = 0, 1, 2, 5  # the words after the values; the last two have one for each span


@kernel
def rounded_stride(depth: int) -> int:
    """Bytes from one rounded row to the next. An odd number of cache lines keeps rows from sharing cache sets."""
    return (depth // INPUT_GROUP | 1) * ROUNDED_BYTES


@primitive(VOID, INT, VECTOR, VECTOR)
def _store_sums(b: Any, words: Any, first_half: Any, second_half: Any) -> None:
    """Store each span's sum and pair sums. `words` is the address that follows the group's values."""

    def added(values: Any, left: Iterable[int], right: Iterable[int]) -> Any:
        return b.fadd(*(emit_shuffle(b, values, values, list(lanes)) for lanes in (left, right)))

    eights = [added(half, range(8), range(8, 16)) for half in (first_half, second_half)]
    first, second = (added(eight, range(4), range(4, 8)) for eight in eights)
    for index, four in enumerate((b.fadd(first, second), first, second)):  # in the order of SPANS
        pairs = added(four, (0, 2), (1, 3))
        shorts = b.fptosi(pairs, ir.VectorType(I16, 2))
        b.store(shorts, pointer(b, words, shorts.type, 4 * (PAIR_SUMS + index)), align=4)
        b.store(emit_fold(b, pairs, b.fadd), pointer(b, words, F32, 4 * (SUMS + index)), align=4)


@kernel
def round_row(target: int, source: int, depth: int) -> None:
    """The kernel's side of `round_inputs`."""
    for at in range(0, depth, INPUT_GROUP):
        first, second, zero = load(source, at), load(source, at + LANES), splat(0.0)
        scale = max(lane_max(larger(larger(first, zero - first), larger(second, zero - second))) / 127, 1e-30)
        first, second = rounded(first / splat(scale)), rounded(second / splat(scale))
        group = target + at // INPUT_GROUP * ROUNDED_BYTES
        store_int8_before(group, 0, first, INPUT_GROUP)
        store_int8_before(group, LANES, second, INPUT_GROUP)
        total, words = lane_sum(first + second), group + INPUT_GROUP
        set_float(words, SCALE, scale + 0 * total)  # not a number if an input is not, which integers cannot show
        set_float(words, SCALED_SUM, scale * total)
        _store_sums(words, first, second)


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

    def sum(self, span: range) -> Any:
        return self._word(F32, len(WHOLE) + SUMS + SPANS.index(span))

    def pair_sums(self, span: range) -> Any:
        """A word with two int16 sums: that of the first two values of every four, and that of the other two."""
        return self._word(I32, len(WHOLE) + PAIR_SUMS + SPANS.index(span))

    def _word(self, kind: Any, index: int) -> Any:
        return self.b.load(pointer(self.b, self.address, kind, self.offset + 4 * index), align=4)
