"""Emits the product of quantised weights with activations that have been rounded to int8.

Each group's integer sum is exact, and the groups are scaled and added in order. So a result depends neither on the
batch nor on which instructions the CPU has.

The rows of a batch are cut into tiles. One tile alone takes the weights as they are unpacked, since memory is its
limit. For several tiles, a stretch of the weights is unpacked once, into a buffer that stays in the L1 cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.dots import Dots, Lazy
from kvkeep.backends.cpu.memory import F32, I64, call, emit_prefetch, pointer
from kvkeep.backends.cpu.rounding import ROUNDED_BYTES, Inputs
from kvkeep.backends.cpu.shuffles import Shuffle
from kvkeep.backends.cpu.tiles import PANEL, STRIP
from kvkeep.backends.cpu.unpacked import STRETCH, Unpacked
from kvkeep.backends.cpu.unpacking import STEP_WEIGHTS, UNPACKERS, Block, Group
from kvkeep.backends.cpu.vectors import emit_fma, emit_splat
from kvkeep.backends.formats import INPUT_GROUP, Format

INTEGER_ROWS = 4  # tokens in a tile; their sums must fit in AVX2's registers
STRIPS, LINE, ZERO = PANEL // STRIP, 64, I64(0)
ONE_STREAM_AHEAD_BYTES, STRIP_AHEAD_BYTES = 4096, 512  # how far ahead of their use the weights are prefetched
# A product takes a count of rows, then the fields of `Rows`, and then those of `Panel`.
PRODUCT = ir.FunctionType(ir.VoidType(), [I64] * 7)


class Rows(NamedTuple):
    """The addresses of the float32 sums [rows, PANEL], which a product adds to, and of the rounded inputs."""

    sums: Any
    inputs: Any
    group_stride: Any

    def tile_sums(self, b: Any, first_row: Any, count: int, column: Any, columns: int) -> list[Any]:
        """Return a pointer to each row's sums, for a tile of `count` rows and so many columns."""
        first = b.add(self.sums, b.add(b.mul(first_row, I64(4 * PANEL)), b.mul(column, I64(4))))
        return [pointer(b, first, ir.VectorType(F32, columns), row * 4 * PANEL) for row in range(count)]

    def tile_inputs(self, b: Any, first_row: Any, count: int, group: Any) -> list[Inputs]:
        first = b.add(self.inputs, b.add(b.mul(first_row, I64(ROUNDED_BYTES)), b.mul(group, self.group_stride)))
        return [Inputs(b, first, row * ROUNDED_BYTES) for row in range(count)]


class Panel(NamedTuple):
    weights: Any
    strip_stride: Any
    depth: Any


class Step(NamedTuple):
    """One step of one strip."""

    groups: list[Group]
    index: Any
    strip: Any


@dataclass(frozen=True)
class Product:
    """Emits the product of one format, with one CPU's instructions."""

    form: Format
    dots: Dots
    shuffle: Shuffle
    is_one_stream: bool  # the weights' layout: see `packing.py`

    def define(self, module: Any) -> Any:
        """Add the product to `module`, as a function of the type `PRODUCT`."""
        function = ir.Function(module, PRODUCT, f"kvkeep_times_{self.form.name}")
        function.attributes.add("noinline")  # or it would be compiled twice, since Numba wraps its caller
        function.attributes.alignstack = 64  # or the vectors that do not fit in registers would straddle cache lines
        b, (count, *arguments) = ir.IRBuilder(function.append_basic_block()), function.args
        rows, panel = Rows(*arguments[:3]), Panel(*arguments[3:])
        _for_each_size(b, count, partial(self._emit_one_tile, b, rows, panel))
        with b.if_then(b.icmp_signed(">", count, I64(INTEGER_ROWS))):
            self._emit_many_tiles(b, rows, panel, count)
        b.ret_void()
        return function

    @property
    def _step_groups(self) -> int:
        return STEP_WEIGHTS.get(self.form, self.form.weights) // INPUT_GROUP

    @property
    def _block_steps(self) -> int:
        return self.form.weights // INPUT_GROUP // self._step_groups

    @property
    def _step_bytes(self) -> int:
        return STRIP * self.form.size // self._block_steps

    @property
    def _stream_strips(self) -> int:
        """How many strips take turns in one stream of memory, a block at a time."""
        return STRIPS if self.is_one_stream else 1

    def _emit_one_tile(self, b: Any, rows: Rows, panel: Panel, count: int) -> None:
        with self._each_step(b, panel, ZERO, b.udiv(panel.depth, I64(INPUT_GROUP))) as step:
            sums = rows.tile_sums(b, ZERO, count, b.mul(step.strip, I64(STRIP)), STRIP)
            first_group = b.mul(step.index, I64(self._step_groups))
            for index, group in enumerate(self._prefetching(b, panel, step)):
                self._add_group(b, group, rows.tile_inputs(b, ZERO, count, b.add(first_group, I64(index))), sums)

    def _emit_many_tiles(self, b: Any, rows: Rows, panel: Panel, count: Any) -> None:
        unpacked, all_groups = Unpacked(b), b.udiv(panel.depth, I64(INPUT_GROUP))
        columns = self.dots.columns
        # Only a CPU with tiles of several strips has registers to spare for their sums.
        holding: Callable[[list[Any]], Any] = partial(_in_registers, b) if columns > STRIP else nullcontext
        tiles = b.mul(b.udiv(b.add(count, I64(INTEGER_ROWS - 1)), I64(INTEGER_ROWS)), I64(PANEL // columns))
        with cgutils.for_range_slice(b, ZERO, all_groups, I64(STRETCH)) as (first_group, _):
            groups = _smaller(b, b.sub(all_groups, first_group), I64(STRETCH))
            with self._each_step(b, panel, first_group, groups) as step:
                place = b.sub(b.mul(step.index, I64(self._step_groups)), first_group)
                for index, group in enumerate(step.groups):
                    unpacked.store(group, b.add(place, I64(index)), b.mul(step.strip, I64(STRIP)))
            prefetch_share = self._prefetcher(b, panel, b.add(first_group, groups), tiles)

            def emit_tiles(first_row: Any, size: int) -> None:
                with (
                    cgutils.for_range_slice(b, ZERO, I64(PANEL), I64(columns)) as (column, _),
                    holding(rows.tile_sums(b, first_row, size, column, columns)) as sums,
                    cgutils.for_range(b, groups) as place,
                ):
                    prefetch_share()
                    tokens = rows.tile_inputs(b, first_row, size, b.add(first_group, place.index))
                    self._add_group(b, unpacked.load(place.index, column, columns), tokens, sums)

            with cgutils.for_range_slice(b, ZERO, count, I64(INTEGER_ROWS)) as (first_row, _):
                size = _smaller(b, b.sub(count, first_row), I64(INTEGER_ROWS))
                _for_each_size(b, size, partial(emit_tiles, first_row))

    @contextmanager
    def _each_step(self, b: Any, panel: Panel, first_group: Any, groups: Any) -> Iterator[Step]:
        """Emit the loops over the steps and strips of these groups. The `with` statement's body is the loops' body."""
        first, count = (b.udiv(each, I64(self._step_groups)) for each in (first_group, groups))
        with (
            cgutils.for_range_slice(b, first, b.add(first, count), I64(1)) as (index, _),
            cgutils.for_range(b, I64(STRIPS)) as strip,
        ):
            block, step = b.udiv(index, I64(self._block_steps)), b.urem(index, I64(self._block_steps))
            start = b.add(panel.weights, b.mul(strip.index, panel.strip_stride))
            address = b.add(start, b.mul(block, I64(self._stream_strips * STRIP * self.form.size)))
            stored = UNPACKERS[self.form](Block(b, self.shuffle, self.form, address), step)
            operands = [group._replace(integers=self.dots.as_operands(b, group.integers)) for group in stored]
            yield Step(operands, index, strip.index)

    def _add_group(self, b: Any, group: Group, tokens: list[Inputs], sums: list[Any]) -> None:
        """Emit the product of one group of weights with each token's inputs, and add it to that token's sums."""
        totals, columns = self.dots.sums(b, group.integers, tokens), group.integers.columns
        scale, minimum = group.scale(), group.minimum and group.minimum()
        for inputs, total, out in zip(tokens, totals, sums, strict=True):
            before = b.load(out, align=4)
            if minimum:
                before = emit_fma(b, b.fneg(minimum), emit_splat(b, inputs.scaled_sum(), columns), before)
            b.store(emit_fma(b, total, b.fmul(scale, emit_splat(b, inputs.scale(), columns)), before), out, align=4)

    # To ask for many cache lines at once would stall the CPU, and then leave memory idle. So both ways through a panel
    # spread their prefetches evenly over their arithmetic.

    def _ahead_of(self, b: Any, panel: Panel, step: Any, strip: Any) -> Any:
        """Return the first address to prefetch at this step of this strip."""
        size, distance, strip_stride = self._step_bytes, STRIP_AHEAD_BYTES, panel.strip_stride
        if self.is_one_stream:  # a block's first step already reads from the last strip, so it needs a longer lead
            distance, strip_stride = ONE_STREAM_AHEAD_BYTES + (self._block_steps - 1) * (STRIPS - 1) * size, I64(size)
        offset = b.add(b.mul(step, I64(self._stream_strips * size)), b.mul(strip, strip_stride))
        return b.add(panel.weights, b.add(offset, I64(distance)))

    def _prefetching(self, b: Any, panel: Panel, step: Step) -> list[Group]:
        """Return the step's groups, with each quad made to prefetch an even share of a step's bytes."""
        address, size = self._ahead_of(b, panel, step.index, step.strip), self._step_bytes
        offsets, count = range(0, size, LINE), sum(len(group.integers.quads) for group in step.groups)
        shares = ([offset for offset in offsets if offset * count // size == quad] for quad in range(count))

        def with_prefetch(quad: Lazy, share: list[int]) -> Any:
            for offset in share:
                emit_prefetch(b, address, offset, into_l1=self.is_one_stream)
            return quad()

        groups = []
        for group in step.groups:
            quads = [partial(with_prefetch, quad, next(shares)) for quad in group.integers.quads]
            groups.append(group._replace(integers=group.integers._replace(quads=quads)))
        return groups

    def _prefetcher(self, b: Any, panel: Panel, first_group: Any, tiles: Any) -> Callable[[], None]:
        """Return what emits one tile's share of the prefetches of a group. The groups follow from `first_group` on."""
        cursor = cgutils.alloca_once(b, I64)
        b.store(self._ahead_of(b, panel, b.udiv(first_group, I64(self._step_groups)), ZERO), cursor)
        group_lines = -(-self._stream_strips * self._step_bytes // (self._step_groups * LINE))
        share = b.udiv(b.add(tiles, I64(group_lines - 1)), tiles)

        def emit_share() -> None:
            with cgutils.for_range(b, share):
                address = b.load(cursor)
                for stream in range(STRIPS // self._stream_strips):
                    emit_prefetch(b, address, b.mul(panel.strip_stride, I64(stream)), into_l1=self.is_one_stream)
                b.store(b.add(address, I64(LINE)), cursor)

        return emit_share


@contextmanager
def _in_registers(b: Any, sums: list[Any]) -> Iterator[list[Any]]:
    """Give pointers to copies of the sums, which LLVM may keep in registers. They are stored back afterwards."""
    copies = [cgutils.alloca_once(b, each.type.pointee) for each in sums]
    for each, copy in zip(sums, copies, strict=True):
        b.store(b.load(each, align=4), copy)
    yield copies
    for each, copy in zip(sums, copies, strict=True):
        b.store(b.load(copy), each, align=4)


def _for_each_size(b: Any, size: Any, emit: Callable[[int], None]) -> None:
    """Emit a branch for each number of rows that a tile can have. None is taken if `size` is larger."""
    for each in range(1, INTEGER_ROWS + 1):
        with b.if_then(b.icmp_signed("==", size, I64(each))):
            emit(each)


def _smaller(b: Any, left: Any, right: Any) -> Any:
    return call(b, "llvm.smin.i64", I64, left, right)
