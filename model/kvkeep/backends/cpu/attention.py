"""Attention from the stored K/V, for one K/V head and a few tokens at a time.

The tokens' pinned entries and then their windows are listed as columns, oldest first. Each query has a line of
scores over those columns. A column that it does not see gets a weight of exactly zero, which changes no sum.
"""

import math
from typing import Any

from numba import float32

from kvkeep.backends.cpu.entries import rotary_position
from kvkeep.backends.cpu.memory import get_float, get_int, kernel, prefetch, set_float, set_int, zero_bytes
from kvkeep.backends.cpu.records import chunk_at, row_at, span_at
from kvkeep.backends.cpu.tiles import (
    PANEL,
    SQUARE,
    TILE_ROWS,
    add_float16_values,
    add_float32_values,
    add_int8_values,
    times_keys,
    transpose_float16,
    transpose_float32,
    transpose_int8,
)
from kvkeep.backends.cpu.vectors import (
    FLOAT16,
    INT8,
    LANES,
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    larger,
    load,
    splat,
    store,
    store_before,
)

PREFETCH_ENTRIES = 32
LOWEST = -3e38


def scratch_bytes(head_dim: int, lines: int, score_stride: int) -> int:
    """What `attend_task` lays out in a thread's scratch."""
    padded = 4 * (head_dim + -head_dim % PANEL)
    return padded * PANEL + lines * (padded + 64 + score_stride) + 4 * score_stride


@kernel
def whole_panels(count: int) -> int:
    return count + -count % PANEL


@kernel
def visible(op: Any, tables: Any, chunk: Any, held: int, row: int) -> tuple[int, int, int, int]:
    """The start and end of the token's pinned columns and of its window, cut to the model's own sliding window."""
    token = row_at(tables.rows, row)
    end = held + row - chunk.first_row + 1
    start = max(token.window_start, end - op.reach)
    return max(0, token.pin_end - (op.reach - (end - start))), token.pin_end, start, end


@kernel
def list_entries(
    op: Any, tables: Any, chunk: Any, cache_head: int, start: int, end: int, pinned: bool, entries: int, turns: int
) -> None:
    """List the addresses of columns [start, end) and of their rotations. The last is repeated to fill a square."""
    entry_bytes, rotation_bytes = 2 * tables.row_bytes, 4 * tables.head_dim
    held, order, rotations = (
        get_int(chunk.held, cache_head),
        chunk.order,
        tables.rotations + op.rotary * tables.rotary_bytes,
    )
    stored = chunk.slab + get_int(chunk.head_starts, cache_head) * entry_bytes
    fresh = tables.fresh + (cache_head * tables.row_count + chunk.first_row - held) * entry_bytes
    for column in range(start, min(end, held)):
        set_int(entries, column - start, stored + get_int(order, column) * entry_bytes)
    for column in range(max(start, held), end):
        set_int(entries, column - start, fresh + column * entry_bytes)
    if chunk.positions:
        for column in range(start, end):
            set_int(turns, column - start, rotations + rotary_position(chunk, cache_head, column) * rotation_bytes)
    else:
        offset = 0 if pinned else chunk.position_offset
        for column in range(start, end):
            set_int(turns, column - start, rotations + (offset + column) * rotation_bytes)
    for column in range(end - start, end - start + (start - end) % SQUARE):
        set_int(entries, column, get_int(entries, column - 1))
        set_int(turns, column, get_int(turns, column - 1))


@kernel
def score(tables: Any, queries: int, lines: int, entries: int, turns: int, count: int, panel: int, scores: int) -> None:
    size, stride, kind, entry_bytes = tables.head_dim, tables.score_stride, tables.kv_kind, 2 * tables.row_bytes
    fetched = 0
    for first in range(0, count, PANEL):
        for column in range(first, min(first + PANEL, count), SQUARE):
            while fetched < min(column + SQUARE + PREFETCH_ENTRIES, count):
                for offset in range(0, entry_bytes, 64):
                    prefetch(get_int(entries, fetched) + offset)
                fetched += 1
            target, keys, rotations = panel + 4 * (column - first), entries + 8 * column, turns + 8 * column
            for channel in range(0, size, SQUARE):
                if kind == FLOAT16:
                    transpose_float16(target, keys, rotations, channel, size)
                elif kind == INT8:
                    transpose_int8(target, keys, rotations, channel, size)
                else:
                    transpose_float32(target, keys, rotations, channel, size)
        for line in range(0, lines, TILE_ROWS):
            rows, out = min(TILE_ROWS, lines - line), scores + line * stride + 4 * first
            times_keys(rows, out, stride, queries + 4 * line * size, 4 * size, panel, size)


@kernel
def highest(line: int, start: int, end: int) -> float:
    peaks = splat(LOWEST)
    for at in range(start, end, LANES):
        peaks = larger(peaks, first_lanes(load(line, at), end - at, LOWEST))
    return lane_max(peaks)


@kernel
def exponentiate(line: int, start: int, end: int, count: int, peak: float) -> float:
    """Turn [start, end) into weights and the rest of [0, count) into zeros. Gives the weights' sum."""
    total = splat(0.0)
    for at in range(start, end, LANES):
        weights = first_lanes(exp(load(line, at) - splat(peak)), end - at, 0.0)
        store(line, at, weights)
        total = total + weights
    zero_bytes(line, 4 * start)
    zero_bytes(line + 4 * end, 4 * (count - end))
    return lane_sum(total)


@kernel
def add_scaled(target: int, keep: float, source: int, share: float, start: int, end: int) -> None:
    """target = target * keep + source * share, over [start, end). It touches nothing beyond `end`."""
    whole = end - (end - start) % LANES
    for at in range(start, whole, LANES):
        store(target, at, load(target, at) * splat(keep) + load(source, at) * splat(share))
    for at in range(whole, end):
        set_float(target, at, get_float(target, at) * keep + get_float(source, at) * share)


@kernel
def add_values(tables: Any, sums: int, lines: int, scores: int, entries: int, count: int) -> None:
    size, stride, kind = tables.head_dim, tables.score_stride, tables.kv_kind
    sums_stride, scale_offset = 4 * whole_panels(size), tables.row_bytes + size
    # In runs, so that every tile of lines finds the values in the L1 cache.
    for first in range(0, count, 2 * PANEL):
        run, depth = entries + 8 * first, min(2 * PANEL, count - first)
        for line in range(0, lines, TILE_ROWS):
            rows, left = min(TILE_ROWS, lines - line), scores + line * stride + 4 * first
            for channel in range(0, size, PANEL):
                out, value = sums + line * sums_stride + 4 * channel, tables.row_bytes
                if kind == FLOAT16:
                    add_float16_values(rows, out, sums_stride, left, stride, run, depth, value + 2 * channel, 0)
                elif kind == INT8:
                    add_int8_values(rows, out, sums_stride, left, stride, run, depth, value + channel, scale_offset)
                else:
                    add_float32_values(rows, out, sums_stride, left, stride, run, depth, value + 4 * channel, 0)


@kernel
def attend_rows(op: Any, tables: Any, head: int, begin: int, end: int, scratch: int) -> None:
    size, group, stride = tables.head_dim, tables.heads // tables.kv_heads, tables.score_stride
    lines, sums_stride = (end - begin) * group, 4 * whole_panels(size)
    sums = scratch + sums_stride * PANEL
    shares = sums + lines * sums_stride
    entries = shares + 64 * lines
    turns, scores = entries + 2 * stride, entries + 4 * stride

    chunk, cache_head = chunk_at(tables.chunks, row_at(tables.rows, begin).chunk), op.layer * tables.kv_heads + head
    held = get_int(chunk.held, cache_head)
    window_start = visible(op, tables, chunk, held, begin)[2]
    _, pins, _, window_end = visible(op, tables, chunk, held, end - 1)
    window = window_end - window_start
    gap = whole_panels(pins + LANES) if pins else 0  # where the window begins in a line of scores
    offset = 4 * (head * tables.row_count + begin) * group * size
    list_entries(op, tables, chunk, cache_head, 0, pins, True, entries, turns)
    list_entries(op, tables, chunk, cache_head, window_start, window_end, False, entries + 8 * gap, turns + 8 * gap)
    score(tables, tables.pin_queries + offset, lines, entries, turns, pins, scratch, scores)
    score(tables, tables.queries + offset, lines, entries + 8 * gap, turns + 8 * gap, window, scratch, scores + 4 * gap)

    one, zero = float32(1), float32(0)
    for line in range(lines):
        row = begin + line // group
        pin_start, pin_end, start, stop = visible(op, tables, chunk, held, row)
        start, stop = start - window_start, stop - window_start
        pinned, recent = scores + line * stride, scores + line * stride + 4 * gap
        if chunk.biases:
            biases = chunk.biases + 4 * (get_int(chunk.head_starts, cache_head) + window_start)
            add_scaled(recent, one, biases, one, start, stop)
        peak = max(highest(pinned, pin_start, pin_end), highest(recent, start, stop))
        sink = get_float(op.sinks, head * group + line % group) if op.sinks else float32(LOWEST)
        peak = max(peak, sink)
        total = exponentiate(pinned, pin_start, pin_end, pins, peak) + exponentiate(recent, start, stop, window, peak)
        if op.sinks:
            total += math.exp(sink - peak)
        set_float(shares, line, 1 / total)
        for index in range(row_at(tables.rows, row).tally_count if op.has_kv else 0):
            tally = chunk.tallies + 4 * (index * chunk.tally_size + get_int(chunk.tally_starts, cache_head))
            share, decay = float32(1 / (total * group)), chunk.decay if line % group == 0 else one
            if decay != one:  # the columns that the model's own sliding window hides fade too
                add_scaled(tally, decay, tally, zero, 0, window_start + start)
            add_scaled(tally, one, pinned, share, pin_start, pin_end)
            add_scaled(tally + 4 * window_start, decay, recent, share, start, stop)

    zero_bytes(sums, lines * sums_stride)
    add_values(tables, sums, lines, scores, entries, pins)
    add_values(tables, sums, lines, scores + 4 * gap, entries + 8 * gap, window)
    for line in range(lines):
        target = op.target + (begin + line // group) * op.target_stride + 4 * (head * group + line % group) * size
        for at in range(0, size, LANES):
            store_before(target, at, load(sums + line * sums_stride, at) * splat(get_float(shares, line)), size)


@kernel
def span_count(op: Any, tables: Any) -> int:
    return tables.final_span_count if op.is_final else tables.span_count


@kernel
def attend_task(op: Any, tables: Any, task: int, scratch: int) -> None:
    head, index = divmod(task, span_count(op, tables))
    span = span_at(tables.final_spans if op.is_final else tables.spans, index)
    for begin in range(span.begin, span.end, tables.span_rows):
        attend_rows(op, tables, head, begin, min(begin + tables.span_rows, span.end), scratch)
