"""Attention from a few tokens to one segment of one K/V head's columns.

Each query is a *line*. It leaves a *partial*: its weighted sum of the segment's values, its highest score, and the sum
of its weights relative to that score. A column that it does not see gets a weight of zero, which changes no sum.

Rotary attention depends only on distances, so positions are counted from the segment's beginning. The keys of every
segment then use the same few rotations, which stay in the CPU's cache.
"""

from typing import Any, NamedTuple

from numba import float32

from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.cpu.attention_tiles import (
    KEYS_SHARE,
    Ahead,
    add_stored_values,
    add_value_panel,
    lay_out_keys,
    lay_out_values,
    score_panel,
)
from kvkeep.backends.cpu.entries import rank_of
from kvkeep.backends.cpu.memory import get_float, get_int, kernel, prefetch, set_float, set_int, zero_bytes
from kvkeep.backends.cpu.records import chunk_at, row_at
from kvkeep.backends.cpu.stored_rows import Source, book_of
from kvkeep.backends.cpu.tiles import PANEL, TILE_ROWS
from kvkeep.backends.cpu.vectors import LANES, exp, first_lanes, lane_max, lane_sum, larger, load, rotate, splat, store

SEGMENT = 512  # columns. Changing it changes the last bits of every result.
LOWEST = -3e38
# A partial begins with a cache line for these floats. Then come its sums, and last its weights if a tally needs them.
PEAK, TOTAL, FACTOR = range(3)
SUMS = 64
WEIGHTS_BYTES = 4 * (SEGMENT + LANES)
# Offsets into a thread's scratch. After the panel come the lines' rotated queries, and then their weights.
ENTRIES, TURNS, PANEL_AT = 0, 8 * SEGMENT, 16 * SEGMENT
LEAD = 32  # columns by which prefetching is ahead at the last key


class Lines(NamedTuple):
    """The queries of the rows [begin, end) that share one K/V head."""

    begin: int
    end: int
    total: int  # their number
    head: int  # within its layer
    cache_head: int
    chunk: int
    held: int
    first_slot: int


class Segment(NamedTuple):
    start: int  # [start, stop) are the columns that any line sees
    stop: int
    origin: int  # the rotary position from which its own are counted
    is_pinned: bool


@kernel
def whole_panels(count: int) -> int:
    return count + -count % PANEL


@kernel
def rotary_position(chunk: Any, lines: Lines, column: int) -> int:
    return get_int(chunk.positions, lines.first_slot + column) if chunk.positions else chunk.position_offset + column


@kernel
def visible(op: Any, tables: Any, lines: Lines, row: int, is_pinned: bool) -> tuple[int, int]:
    """The start and end of a token's pinned columns or of its window, cut to the model's own sliding window."""
    token = row_at(tables.rows, row)
    end = lines.held + row - chunk_at(tables.chunks, lines.chunk).first_row + 1
    start = max(token.window_start, end - op.reach)
    return (max(0, token.pin_end - (op.reach - (end - start))), token.pin_end) if is_pinned else (start, end)


@kernel
def visible_in(op: Any, tables: Any, lines: Lines, row: int, segment: Segment) -> tuple[int, int]:
    """The start and end of the columns that a token sees in a segment, counted from the segment's start."""
    start, end = visible(op, tables, lines, row, segment.is_pinned)
    start, end = max(start, segment.start) - segment.start, min(end, segment.stop) - segment.start
    return (start, end) if start < end else (0, 0)


@kernel
def start_prefetching(tables: Any, lines: Lines, segment: Segment, is_first: bool) -> int:
    """Return the address from which a segment's loops prefetch. For a first segment, prefetch all before it now."""
    chunk, entry_bytes = chunk_at(tables.chunks, lines.chunk), 2 * tables.row_bytes
    entry = stored = chunk.slab + lines.first_slot * entry_bytes
    last = min(segment.start + int((1 - KEYS_SHARE) * (segment.stop - segment.start)) + LEAD, lines.held - 1)
    for column in range(segment.start if is_first else max(0, last), last + 1):
        entry = stored + get_int(chunk.order, column) * entry_bytes
        for offset in range(0, entry_bytes, 64):
            prefetch(entry + offset)
    return entry


@kernel
def ahead_of(tables: Any, lines: Lines, address: int, share: float, channels: int) -> Ahead:
    """`channels` is how many a loop reads of each row, and `share` is its share of the prefetching."""
    entry_bytes = 2 * tables.row_bytes
    end = chunk_at(tables.chunks, lines.chunk).slab + (lines.first_slot + lines.held) * entry_bytes
    return Ahead(address, end, lines.held * entry_bytes, int(share * entry_bytes * PANEL / channels + 1))


@kernel
def source_of(tables: Any, lines: Lines, part: int, first: int, scratch: int) -> Source:
    """The keys or values of the listed columns, from the `first` on."""
    book, lists = book_of(tables, lines.cache_head, part), scratch + 8 * first
    size, row_bytes = tables.head_dim, tables.row_bytes
    return Source(tables.kv_kind, size, row_bytes, book, lists + ENTRIES, lists + TURNS)


@kernel
def list_columns(op: Any, tables: Any, lines: Lines, segment: Segment, scratch: int) -> None:
    """List the addresses of the segment's entries, and of their rotations. The last is repeated to fill a vector."""
    chunk, (start, stop), held = chunk_at(tables.chunks, lines.chunk), segment[:2], lines.held
    entry_bytes, rotation_bytes, order = 2 * tables.row_bytes, 4 * tables.head_dim, chunk.order
    stored = chunk.slab + lines.first_slot * entry_bytes
    fresh = tables.fresh + (lines.cache_head * tables.row_count + chunk.first_row - held) * entry_bytes
    for column in range(start, min(stop, held)):
        set_int(scratch + ENTRIES, column - start, stored + get_int(order, column) * entry_bytes)
    for column in range(max(start, held), stop):
        set_int(scratch + ENTRIES, column - start, fresh + column * entry_bytes)
    rotations = tables.rotations + op.rotary * tables.rotary_bytes - segment.origin * rotation_bytes
    positions, offset = chunk.positions, 0 if segment.is_pinned else chunk.position_offset
    for column in range(start, stop):
        position = get_int(positions, lines.first_slot + column) if positions else offset + column
        set_int(scratch + TURNS, column - start, rotations + position * rotation_bytes)
    for index in range(stop - start, stop - start + (start - stop) % LANES):
        set_int(scratch + ENTRIES, index, get_int(scratch + ENTRIES, index - 1))
        set_int(scratch + TURNS, index, get_int(scratch + TURNS, index - 1))


@kernel
def rotate_queries(op: Any, tables: Any, lines: Lines, segment: Segment, target: int) -> None:
    chunk, size, group = chunk_at(tables.chunks, lines.chunk), tables.head_dim, tables.heads // tables.kv_heads
    source = tables.queries + 4 * (lines.head * tables.row_count + lines.begin) * group * size
    for row in range(lines.begin, lines.end):
        if segment.is_pinned:  # pinned keys stand directly before the token's window
            position = rank_of(tables, chunk, lines.held, row)
        else:
            position = rotary_position(chunk, lines, lines.held + row - chunk.first_row)
        rotation = tables.rotations + op.rotary * tables.rotary_bytes + 4 * size * max(0, position - segment.origin)
        for _ in range(group):
            for at in range(0, size, LANES):
                store(target, at, first_lanes(rotate(load(source, at), rotation + 4 * at), size - at, 0.0))
            source, target = source + 4 * size, target + 4 * whole_panels(size)


@kernel
def score(
    tables: Any, lines: Lines, count: int, address: int, queries: int, out: int, stride: int, scratch: int
) -> int:
    """Write each line's scores for the `count` listed columns. Prefetches from `address` on, and returns how far."""
    size, query_stride, panel = tables.head_dim, 4 * whole_panels(tables.head_dim), scratch + PANEL_AT
    ahead = ahead_of(tables, lines, address, KEYS_SHARE, size + -size % LANES)
    for first in range(0, count, LANES):
        address = lay_out_keys(source_of(tables, lines, KEY, first, scratch), moved(ahead, address), panel)
        for line in range(0, lines.total, TILE_ROWS):
            rows, scores = min(TILE_ROWS, lines.total - line), out + line * stride + 4 * first
            score_panel(panel, size, rows, scores, stride, queries + line * query_stride, query_stride)
    return address


@kernel
def moved(ahead: Ahead, address: int) -> Ahead:
    return Ahead(address, ahead.end, ahead.span, ahead.step)


@kernel
def highest(line: int, start: int, end: int) -> float:
    peaks, whole = splat(LOWEST), end - (end - start) % LANES
    for at in range(start, whole, LANES):
        peaks = larger(peaks, load(line, at))
    return lane_max(larger(peaks, first_lanes(load(line, whole), end - whole, LOWEST)))


@kernel
def exponentiate(line: int, start: int, end: int, count: int, peak: float) -> float:
    """Turn [start, end) into weights and the rest of [0, count) into zeros. Returns the weights' sum."""
    total, whole = splat(0.0), end - (end - start) % LANES
    for at in range(start, whole, LANES):
        weights = exp(load(line, at) - splat(peak))
        store(line, at, weights)
        total = total + weights
    weights = first_lanes(exp(load(line, whole) - splat(peak)), end - whole, 0.0)
    store(line, whole, weights)
    zero_bytes(line, 4 * start)
    zero_bytes(line + 4 * end, 4 * (count - end))
    return lane_sum(total + weights)


@kernel
def add_scaled(target: int, keep: float, source: int, share: float, start: int, end: int) -> None:
    """target = target * keep + source * share, over [start, end). It touches nothing beyond `end`."""
    whole = end - (end - start) % LANES
    for at in range(start, whole, LANES):
        store(target, at, load(target, at) * splat(keep) + load(source, at) * splat(share))
    for at in range(whole, end):
        set_float(target, at, get_float(target, at) * keep + get_float(source, at) * share)


@kernel
def add_values(
    tables: Any, lines: Lines, count: int, address: int, weights: int, stride: int, sums: int, scratch: int
) -> None:
    panel, sums_stride = scratch + PANEL_AT, tables.partial_bytes
    ahead = ahead_of(tables, lines, address, 1 - KEYS_SHARE, whole_panels(tables.head_dim))
    for first in range(0, count, PANEL):
        values, run = source_of(tables, lines, VALUE, first, scratch), min(PANEL, count - first)
        if lines.total <= TILE_ROWS:
            own = weights + 4 * first
            address = add_stored_values(values, run, moved(ahead, address), lines.total, sums, sums_stride, own, stride)
            continue
        for channel in range(0, tables.head_dim, PANEL):
            address = lay_out_values(values, run, moved(ahead, address), channel, panel)
            for line in range(0, lines.total, TILE_ROWS):
                rows, out = min(TILE_ROWS, lines.total - line), sums + line * sums_stride + 4 * channel
                add_value_panel(rows, out, sums_stride, weights + line * stride + 4 * first, stride, panel, run)


@kernel
def attend_segment(
    op: Any, tables: Any, lines: Lines, segment: Segment, is_first: bool, partials: int, scratch: int
) -> None:
    """Write each line's partial. `is_first` says that this thread has not just read the segment before."""
    address, count = start_prefetching(tables, lines, segment, is_first), segment.stop - segment.start
    chunk, group = chunk_at(tables.chunks, lines.chunk), tables.heads // tables.kv_heads
    sums_bytes, one = 4 * whole_panels(tables.head_dim), float32(1)
    queries = scratch + PANEL_AT + PANEL * sums_bytes
    weights, stride = queries + lines.total * sums_bytes + 64, WEIGHTS_BYTES
    if chunk.tallies:
        weights, stride = partials + SUMS + sums_bytes, tables.partial_bytes
    list_columns(op, tables, lines, segment, scratch)
    rotate_queries(op, tables, lines, segment, queries)
    address = score(tables, lines, count, address, queries, weights, stride, scratch)
    for line in range(lines.total):
        start, end = visible_in(op, tables, lines, lines.begin + line // group, segment)
        scores, partial = weights + line * stride, partials + line * tables.partial_bytes
        if chunk.biases and not segment.is_pinned:
            add_scaled(scores, one, chunk.biases + 4 * (lines.first_slot + segment.start), one, start, end)
        peak = highest(scores, start, end)
        set_float(partial, PEAK, peak)
        set_float(partial, TOTAL, exponentiate(scores, start, end, count, peak))
        zero_bytes(partial + SUMS, sums_bytes)
    add_values(tables, lines, count, address, weights, stride, partials + SUMS, scratch)


def segment_scratch_bytes(head_dim: int, line_count: int) -> int:
    """The scratch that `attend_segment` uses."""
    sums_bytes = 4 * (head_dim + -head_dim % PANEL)
    return PANEL_AT + PANEL * sums_bytes + line_count * (sums_bytes + WEIGHTS_BYTES) + 64


def partial_bytes(head_dim: int, has_tallies: bool) -> int:
    return SUMS + 4 * (head_dim + -head_dim % PANEL) + has_tallies * WEIGHTS_BYTES
