"""Attention's innermost loops: queries times keys, and weights times values.

Keys are first laid out as a small panel of floats, which all queries share. So are values, unless there are at most
TILE_ROWS queries: those meet each value in registers, as it is read. Both ways add the same terms in the same order.

A score is four sums, each over every fourth channel, which are added at the end. So a *quad* is a vector with four
channels of each of four keys, which takes half the shuffles of one channel of 16 keys.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.cpu.memory import I64, INT, VOID, emit_prefetch, pointer, primitive
from kvkeep.backends.cpu.stored_rows import CODED, KINDS, RowReader, Source, listed
from kvkeep.backends.cpu.tiles import PANEL, TILE_ROWS, Tile, product, tile_width
from kvkeep.backends.cpu.vectors import (
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    LANES,
    emit_fma,
    emit_load,
    emit_rotate,
    emit_shuffle,
)

CHANNEL_BYTES = {FLOAT32: 4, FLOAT16: 2, INT8: 1.0625, CODED: 0.66}  # about what a stored channel takes
# Memory should be busy all the time, and a key takes longer than a value. So both loops prefetch whole entries, and the
# loop over the keys does this share of that.
KEYS_SHARE = 0.625


class Ahead(NamedTuple):
    """The next address to prefetch. It runs through a head's slots, and starts again at their end, as a ring does."""

    address: int
    end: int
    span: int  # the slots' size in bytes
    step: int  # the bytes to move on for each PANEL channels that are read


SOURCE, AHEAD = (types.NamedUniTuple(INT, len(each._fields), each) for each in (Source, Ahead))


class Prefetcher:
    """Emits a few prefetches for each pass of a loop. A burst would stall the loop, and then leave memory idle."""

    def __init__(self, b: Any, ahead: Any) -> None:
        self.b, self.ahead = b, Ahead(*cgutils.unpack_tuple(b, ahead))
        self.address = cgutils.alloca_once_value(b, self.ahead.address)

    def advance(self, kind: int, share: float, channels: int = PANEL) -> None:
        b, address = self.b, self.b.load(self.address)
        for line in range(math.ceil(2 * share * channels * CHANNEL_BYTES[kind] / 64)):
            emit_prefetch(b, address, 64 * line, into_l1=True)
        address = b.add(address, b.udiv(self.ahead.step, I64(PANEL // channels)))
        b.store(
            b.select(b.icmp_signed("<", address, self.ahead.end), address, b.sub(address, self.ahead.span)),
            self.address,
        )


@contextmanager
def steps(b: Any, stop: Any, step: int) -> Iterator[Any]:
    """Emit a loop over range(0, stop, step)."""
    with cgutils.for_range_slice(b, I64(0), stop, I64(step)) as (index, _):
        yield index


def for_each(b: Any, value: Any, choices: Any) -> Iterator[int]:
    """Emit the caller's loop body once for each choice, to be run if `value` is that."""
    for choice in choices:
        with b.if_then(b.icmp_signed("==", value, I64(choice))):
            yield choice


def readers(b: Any, part: int, source: Any) -> Iterator[RowReader]:
    source = Source(*cgutils.unpack_tuple(b, source))
    return (RowReader(b, kind, part, source) for kind in for_each(b, source.kind, KINDS.values()))


def _quads(b: Any, keys: list[Any]) -> list[Any]:
    """Turn a vector of each of four keys into four quads."""
    unzips = [[8 * (lane // 4) + odd + lane % 4 for lane in range(LANES)] for odd in (0, 4)]
    for _ in range(2):
        keys = [emit_shuffle(b, keys[pair], keys[pair + 1], lanes) for lanes in unzips for pair in (0, 2)]
    return keys


def _in_panel(b: Any, panel: Any, channel: Any, key: Any) -> Any:
    """The address of a quad. A panel of 16 keys has a row of four quads for each four channels."""
    return b.add(panel, b.add(b.mul(channel, I64(4 * LANES)), b.mul(key, I64(4 * 4))))


@primitive(INT, SOURCE, AHEAD, INT)
def lay_out_keys(b: Any, source: Any, ahead: Any, panel: Any) -> Any:
    """Rotate 16 keys, and write them as a panel. Returns the next prefetch."""
    prefetcher = Prefetcher(b, ahead)
    for reader in readers(b, KEY, source):
        with steps(b, I64(LANES), 4) as first:
            indexes = [b.add(first, I64(key)) for key in range(4)]
            rows = [(reader.row(index), listed(b, reader.source.turns, index)) for index in indexes]
            with steps(b, reader.source.size, LANES) as channel:
                prefetcher.advance(reader.kind, KEYS_SHARE)
                load, offset = reader.channels(channel, LANES), b.mul(channel, I64(4))
                keys = [emit_rotate(b, load(row)[0], b.add(turn, offset)) for row, turn in rows]
                for number, quad in enumerate(_quads(b, keys)):
                    target = _in_panel(b, panel, b.add(channel, I64(4 * number)), first)
                    b.store(quad, pointer(b, target, FLOATS), align=4)
    return b.load(prefetcher.address)


def _scores(b: Any, sums: list[Any]) -> Any:
    """Add each key's four sums, in one, two or four vectors that lie end to end."""
    for _ in range(2):
        pairs = [(sums[at], sums[min(at + 1, len(sums) - 1)]) for at in range(0, len(sums), 2)]
        lanes = min(2, len(sums)) * sums[0].type.count
        sums = [b.fadd(*(emit_shuffle(b, *pair, list(range(odd, lanes, 2))) for odd in (0, 1))) for pair in pairs]
    return sums[0]


@primitive(VOID, *[INT] * 7)
def score_panel(b: Any, panel: Any, size: Any, lines: Any, *places: Any) -> None:
    """Score a panel of 16 keys for up to TILE_ROWS queries, which are padded with zeros to whole vectors.

    `places` are the scores, their stride, the queries and their stride.
    """
    out, out_stride, queries, query_stride = places
    for rows in for_each(b, lines, range(1, TILE_ROWS + 1)):
        width = tile_width(rows) // LANES  # in quads
        with steps(b, I64(LANES), 4 * width) as first:
            sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(width)] for _ in range(rows)]
            with steps(b, size, 4) as channel:
                start = _in_panel(b, panel, channel, first)
                quads = [emit_load(b, FLOAT32, start, 4 * LANES * number) for number in range(width)]
                for row, totals in enumerate(sums):
                    query = b.add(queries, b.mul(query_stride, I64(row)))
                    four = emit_load(b, FLOAT32, query, b.mul(channel, I64(4)), 4)
                    factor = emit_shuffle(b, four, four, [lane % 4 for lane in range(LANES)])
                    for quad, total in zip(quads, totals, strict=True):
                        b.store(emit_fma(b, quad, factor, b.load(total)), total)
            for row, totals in enumerate(sums):
                scores = _scores(b, [b.load(total) for total in totals])
                offset = b.add(b.mul(out_stride, I64(row)), b.mul(first, I64(4)))
                b.store(scores, pointer(b, out, scores.type, offset), align=4)


@primitive(INT, SOURCE, INT, AHEAD, *[INT] * 5)
def add_stored_values(b: Any, source: Any, count: Any, ahead: Any, lines: Any, *places: Any) -> Any:
    """Add `count` stored values to the sums of up to TILE_ROWS queries. Returns the next prefetch.

    `places` are the sums, their stride, the weights and their stride.
    """
    prefetcher = Prefetcher(b, ahead)
    for reader in readers(b, VALUE, source):
        for rows in for_each(b, lines, range(1, TILE_ROWS + 1)):
            with steps(b, reader.source.size, tile_width(rows)) as channel:
                tile = Tile(b, rows, channel, *places)
                load = reader.channels(channel, tile_width(rows))
                tile.move(tile.outs, tile.sums)
                with steps(b, count, 1) as index:
                    prefetcher.advance(reader.kind, 1 - KEYS_SHARE, tile_width(rows))
                    tile.add_term(index, load(reader.row(index)))
                tile.move(tile.sums, tile.outs)
    return b.load(prefetcher.address)


@primitive(INT, SOURCE, INT, AHEAD, INT, INT)
def lay_out_values(b: Any, source: Any, count: Any, ahead: Any, channel: Any, panel: Any) -> Any:
    """Write PANEL channels of `count` values as a panel, with a row for each value."""
    prefetcher = Prefetcher(b, ahead)
    for reader in readers(b, VALUE, source):
        load = reader.channels(channel, PANEL)
        with steps(b, count, 1) as index:
            prefetcher.advance(reader.kind, 1 - KEYS_SHARE)
            line = b.add(panel, b.mul(index, I64(4 * PANEL)))
            for number, vector in enumerate(load(reader.row(index))):
                b.store(vector, pointer(b, line, FLOATS, 4 * LANES * number), align=4)
    return b.load(prefetcher.address)


def value_terms(tile: Tile, panel: Any, count: Any) -> None:
    b = tile.b
    tile.move(tile.outs, tile.sums)
    with steps(b, count, 1) as index:
        tile.add_term(index, tile.load(FLOAT32, b.add(panel, b.mul(index, I64(4 * PANEL)))))
    tile.move(tile.sums, tile.outs)


add_value_panel = product(value_terms, 2)
