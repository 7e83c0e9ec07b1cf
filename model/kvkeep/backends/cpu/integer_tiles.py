"""Emits the product of quantised weights with activations that have been rounded to int8.

Each group's integer sum is exact, and the groups are scaled and added in order. So a result depends neither on the
batch nor on which instructions the CPU has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.dots import Dots, Lazy
from kvkeep.backends.cpu.memory import I64, call, emit_prefetch, pointer
from kvkeep.backends.cpu.rounding import ROUNDED_BYTES, Inputs
from kvkeep.backends.cpu.shuffles import Shuffle
from kvkeep.backends.cpu.tiles import PANEL, STRIP
from kvkeep.backends.cpu.unpacking import AHEAD_BYTES, READS_ONE_STREAM, STEP_WEIGHTS, UNPACKERS, Block, Group
from kvkeep.backends.cpu.vectors import FLOATS, emit_fma, emit_splat
from kvkeep.backends.formats import INPUT_GROUP, Format

INTEGER_ROWS = 4  # tokens in a tile; their sums must fit in AVX2's registers
MANY_ROWS = 12  # from this many on, it pays to unpack the weights once for all the tiles
# A product takes a count of rows, then the fields of `Rows`, and then those of `Panel`.
PRODUCT = ir.FunctionType(ir.VoidType(), [I64] * 7)


class Rows(NamedTuple):
    """The addresses of the float32 sums [rows, PANEL], which a product adds to, and of the rounded inputs."""

    sums: Any
    inputs: Any
    inputs_stride: Any

    def starting_at(self, b: Any, row: Any) -> "Rows":
        sums, inputs = b.add(self.sums, b.mul(row, I64(4 * PANEL))), b.add(self.inputs, b.mul(row, self.inputs_stride))
        return Rows(sums, inputs, self.inputs_stride)


class Panel(NamedTuple):
    weights: Any
    strip_stride: Any
    depth: Any


class Step(NamedTuple):
    """One step of one strip: its weights, and the parts of the rows that they meet."""

    groups: list[Group]
    rows: Rows
    address: Any
    size: int  # in bytes


@dataclass(frozen=True)
class Product:
    """Emits the product of one format, with one CPU's instructions."""

    form: Format
    dots: Dots
    shuffle: Shuffle

    def define(self, module: Any) -> Any:
        """Add the product to `module`, as a function of the type `PRODUCT`."""
        function = ir.Function(module, PRODUCT, f"kvkeep_times_{self.form.name}")
        function.attributes.add("noinline")  # or it would be compiled twice, since Numba wraps its caller
        function.attributes.alignstack = 64  # or the vectors that do not fit in registers would straddle cache lines
        b, (count, *arguments) = ir.IRBuilder(function.append_basic_block()), function.args
        rows, panel, done = Rows(*arguments[:3]), Panel(*arguments[3:]), I64(0)
        if self.form.size < self.form.weights:  # 8-bit weights need no unpacking
            is_many = b.icmp_signed(">=", count, I64(MANY_ROWS))
            done = b.select(is_many, b.sub(count, b.urem(count, I64(INTEGER_ROWS))), done)
            with b.if_then(is_many):
                self._emit_many_tiles(b, done, rows, panel)
        with cgutils.for_range_slice(b, done, count, I64(INTEGER_ROWS)) as (first, _):
            size = call(b, "llvm.smin.i64", I64, b.sub(count, first), I64(INTEGER_ROWS))
            for each in range(1, INTEGER_ROWS + 1):
                with b.if_then(b.icmp_signed("==", size, I64(each))):
                    self._emit_one_tile(b, each, rows.starting_at(b, first), panel)
        b.ret_void()
        return function

    def _emit_one_tile(self, b: Any, count: int, rows: Rows, panel: Panel) -> None:
        with self._each_step(b, rows, panel) as step:
            self._add_groups(b, _prefetching(b, step, AHEAD_BYTES), step.rows, count)

    def _emit_many_tiles(self, b: Any, count: Any, rows: Rows, panel: Panel) -> None:
        with self._each_step(b, rows, panel) as step:
            # A whole step is read at once here, so the prefetching must be one step further ahead.
            unpacked = step._replace(groups=[_unpacked(group) for group in step.groups])
            groups = _prefetching(b, unpacked, AHEAD_BYTES + step.size)
            with cgutils.for_range_slice(b, I64(0), count, I64(INTEGER_ROWS)) as (first, _):
                self._add_groups(b, groups, step.rows.starting_at(b, first), INTEGER_ROWS)

    @contextmanager
    def _each_step(self, b: Any, rows: Rows, panel: Panel) -> Iterator[Step]:
        """Emit the loops over a panel's steps and strips. The body of the `with` statement is the loops' body."""
        form, weights = self.form, STEP_WEIGHTS.get(self.form, self.form.weights)
        steps, size = I64(form.weights // weights), STRIP * form.size * weights // form.weights
        counts = b.udiv(panel.depth, I64(weights)), I64(PANEL // STRIP)
        order = slice(None, None, -1 if READS_ONE_STREAM else 1)  # the loops follow the weights' order in memory
        with cgutils.for_range(b, counts[order][0]) as outer, cgutils.for_range(b, counts[order][1]) as inner:
            step, strip = (outer.index, inner.index)[order]
            start = b.add(panel.weights, b.mul(strip, panel.strip_stride))
            block = Block(b, self.shuffle, form, b.add(start, b.mul(b.udiv(step, steps), I64(STRIP * form.size))))
            groups = list(UNPACKERS[form](block, b.urem(step, steps)))
            sums = b.add(rows.sums, b.mul(strip, I64(4 * STRIP)))
            inputs = b.add(rows.inputs, b.mul(step, I64(weights // INPUT_GROUP * ROUNDED_BYTES)))
            yield Step(groups, Rows(sums, inputs, rows.inputs_stride), b.add(start, b.mul(step, I64(size))), size)

    def _add_groups(self, b: Any, groups: list[Group], rows: Rows, count: int) -> None:
        each_row = [rows.starting_at(b, I64(row)) for row in range(count)]
        for index, group in enumerate(groups):
            tokens = [Inputs(b, row.inputs, index * ROUNDED_BYTES) for row in each_row]
            scale, minimum = group.scale(), group.minimum and group.minimum()
            for row, inputs, total in zip(each_row, tokens, self.dots.sums(b, group.integers, tokens), strict=True):
                out = pointer(b, row.sums, FLOATS)
                before = b.load(out, align=4)
                if minimum:
                    before = emit_fma(b, b.fneg(minimum), emit_splat(b, inputs.scaled_sum()), before)
                b.store(emit_fma(b, total, b.fmul(scale, emit_splat(b, inputs.scale())), before), out, align=4)


def _unpacked(group: Group) -> Group:
    """Emit the code that unpacks a group here, and not at each use of its vectors."""

    def now(lazy: Lazy) -> Lazy:
        vector = lazy()
        return lambda: vector

    integers = group.integers
    integers = integers._replace(quads=[*map(now, integers.quads)], multipliers=[*map(now, integers.multipliers)])
    return Group(integers, now(group.scale), group.minimum and now(group.minimum))


def _prefetching(b: Any, step: Step, distance: int) -> list[Group]:
    """The step's groups, with each quad made to prefetch an even share of the bytes `distance` after the step's own.

    To ask for all of them at once would stall the CPU, and then leave memory idle.
    """
    offsets, count = range(0, step.size, 64), sum(len(group.integers.quads) for group in step.groups)
    shares = ([offset for offset in offsets if offset * count // step.size == quad] for quad in range(count))

    def with_prefetch(quad: Lazy, share: list[int]) -> Any:
        for offset in share:
            emit_prefetch(b, step.address, distance + offset, into_l1=READS_ONE_STREAM)
        return quad()

    groups = []
    for group in step.groups:
        quads = [partial(with_prefetch, quad, next(shares)) for quad in group.integers.quads]
        groups.append(group._replace(integers=group.integers._replace(quads=quads)))
    return groups
