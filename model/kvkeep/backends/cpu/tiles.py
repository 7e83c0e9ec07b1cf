"""The innermost loops: float matrix products that accumulate in registers.

Each sum adds its terms in order, one fused multiply-add at a time, whatever the tile's shape. That is why a result does
not depend on the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.memory import F32, I64, INT, VOID, emit_prefetch, pointer, primitive
from kvkeep.backends.cpu.target import FEATURES, TRIPLE, is_arm
from kvkeep.backends.cpu.vectors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    ITEM_BYTES,
    emit_fma,
    emit_load,
    emit_splat,
)

PANEL = 64  # columns per product; a multiple of every CPU's tile widths, so one packing suits all CPUs
TILE_ROWS = 6
# Columns per strip. A panel's strips are stored far apart, because a core reads several memory streams faster than one.
STRIP = 16
PREFETCH_BYTES = 1024


def vector_registers(triple: str, features: str) -> tuple[int, int]:
    """Return the number of vector registers on the target CPU, and the number of floats in each."""
    if is_arm(triple):
        return 32, 4
    return (32, 16) if "+avx512f" in features else (16, 8)


REGISTERS, SQUARE = vector_registers(TRIPLE, FEATURES)


def tile_width(rows: int) -> int:
    """Return the widest tile whose sums fit in registers, along with a row of the right matrix and one broadcast."""
    live = rows + 1 if rows > 1 else 1
    return next(width for width in (64, 32, 16) if live * width // SQUARE < REGISTERS)


class Tile:
    """Emits LLVM IR for one tile of a matrix product: out[rows, width] = left[rows, :] @ right.

    The tile starts at `column`. Each vector holds one strip of columns. Strides are in bytes.
    """

    def __init__(self, b: Any, rows: int, column: Any, out: Any, out_stride: Any, left: Any, left_stride: Any) -> None:
        self.b, self.floats = b, ir.VectorType(F32, STRIP)
        self.columns = [b.add(column, I64(first)) for first in range(0, tile_width(rows), STRIP)]
        self.lefts = [b.add(left, b.mul(left_stride, I64(row))) for row in range(rows)]
        lines = [b.add(out, b.mul(out_stride, I64(row))) for row in range(rows)]
        self.outs = [pointer(b, line, self.floats, b.mul(at, I64(4))) for line in lines for at in self.columns]
        self.sums = [cgutils.alloca_once(b, self.floats) for _ in self.outs]

    def load(self, kind: int, line: Any) -> list[Any]:
        """Load this tile's columns from the row of the right matrix at address `line`."""
        return [emit_load(self.b, kind, line, self.b.mul(at, I64(ITEM_BYTES[kind])), STRIP) for at in self.columns]

    def strips(self, panel: Any, strip_stride: Any) -> list[Any]:
        """Return the address of each strip that this tile covers in a panel of weights."""
        b = self.b
        return [b.add(panel, b.mul(b.udiv(at, I64(STRIP)), strip_stride)) for at in self.columns]

    def clear(self, targets: list[Any]) -> None:
        for target in targets:
            self.b.store(self.floats(None), target, align=4)

    def move(self, sources: list[Any], targets: list[Any]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.b.store(self.b.load(source, align=4), target, align=4)

    def add_term(self, term: Any, right: list[Any]) -> None:
        """Accumulate the outer product of column `term` of the left matrix and the row `right`."""
        b, totals = self.b, iter(self.sums)
        for left in self.lefts:
            factor = emit_splat(b, b.load(pointer(b, left, F32, b.mul(term, I64(4)))), STRIP)
            for part, total in zip(right, totals, strict=False):
                b.store(emit_fma(b, part, factor, b.load(total)), total)

    def add_weight_terms(self, kind: int, strips: list[Any], count: Any) -> None:
        """Accumulate `count` terms, whose weights begin at the addresses `strips`.

        Each iteration of the loop consumes one cache line of each strip.
        """
        b, size = self.b, STRIP * ITEM_BYTES[kind]
        with cgutils.for_range(b, b.udiv(count, I64(64 // size))) as line:
            lines = [b.add(strip, b.mul(line.index, I64(64))) for strip in strips]
            for each in lines:
                emit_prefetch(b, each, PREFETCH_BYTES)
            for step in range(64 // size):
                term = b.add(b.mul(line.index, I64(64 // size)), I64(step))
                self.add_term(term, [emit_load(b, kind, each, step * size, STRIP) for each in lines])


def weight_terms(kind: int, tile: Tile, panel: Any, strip_stride: Any, depth: Any) -> None:
    tile.clear(tile.sums)
    tile.add_weight_terms(kind, tile.strips(panel, strip_stride), depth)
    tile.move(tile.sums, tile.outs)


def product(terms: Callable[..., None], extra: int) -> Any:
    """Make a matrix-product built-in for 1 to TILE_ROWS rows of PANEL columns.

    Its arguments are `(rows, out, out_stride, left, left_stride)`, followed by `extra` more that are passed to `terms`.
    """

    def multiply_tile(b: Any, count: Any, *arguments: Any) -> None:
        for rows in range(1, TILE_ROWS + 1):
            width = tile_width(rows)
            with b.if_then(b.icmp_signed("==", count, I64(rows))), cgutils.for_range(b, I64(PANEL // width)) as part:
                terms(Tile(b, rows, b.mul(part.index, I64(width)), *arguments[:4]), *arguments[4:])

    return primitive(VOID, *[INT] * (5 + extra))(multiply_tile)


times_float32, times_float16, times_bfloat16 = (
    product(partial(weight_terms, kind), 3) for kind in (FLOAT32, FLOAT16, BFLOAT16)
)
