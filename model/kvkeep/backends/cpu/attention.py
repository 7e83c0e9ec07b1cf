"""Attention from the stored K/V, for one K/V head and a few tokens at a time.

The tokens' pinned entries and then their windows are listed as columns, oldest first. Each query has a line of
scores over those columns. A column that it does not see gets a weight of exactly zero, which changes no sum.
"""

from typing import Any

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
def visible(op: Any, step: Any, chunk: Any, row: int) -> tuple[int, int, int, int]:
    """The token's pinned range and window, cut to the model's own sliding window."""
    token = row_at(step.rows, row)
    end = chunk.held + row - chunk.first_row + 1
    start = max(token.window_start, end - op.reach)
    return max(chunk.pin_start, token.pin_end - (op.reach - (end - start))), token.pin_end, start, end


@kernel
def list_entries(op: Any, step: Any, chunk: Any, head: int, start: int, end: int, entries: int, turns: int) -> None:
    """Write the addresses of the entries and of their rotations, repeating the last to fill a square."""
    entry_bytes, rotation_bytes = 2 * step.row_bytes, 4 * step.head_dim
    stored = chunk.kv + (op.layer * step.kv_heads + head) * chunk.capacity * entry_bytes
    fresh = step.fresh + head * step.row_count * entry_bytes
    held = max(0, min(end, chunk.held) - start)
    order, rotations = chunk.order, chunk.rotations
    for column in range(held):
        slot = get_int(order, start + column)
        set_int(entries, column, stored + slot * entry_bytes)
        set_int(turns, column, rotations + slot * rotation_bytes)
    for column in range(held, end - start):
        row = chunk.first_row + start + column - chunk.held
        set_int(entries, column, fresh + row * entry_bytes)
        set_int(turns, column, step.rotations + row * rotation_bytes)
    for column in range(end - start, end - start + (start - end) % SQUARE):
        set_int(entries, column, get_int(entries, column - 1))
        set_int(turns, column, get_int(turns, column - 1))


@kernel
def score(step: Any, queries: int, lines: int, entries: int, turns: int, count: int, panel: int, scores: int) -> None:
    size, stride, kind, entry_bytes = step.head_dim, step.score_stride, step.kv_kind, 2 * step.row_bytes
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
def tally(target: int, line: int, start: int, end: int, share: float) -> None:
    for at in range(start, end, LANES):
        lanes = min(LANES, end - at)
        if lanes == LANES:
            store(target, at, load(target, at) + load(line, at) * splat(share))
        else:
            for lane in range(at, end):
                set_float(target, lane, get_float(target, lane) + get_float(line, lane) * share)


@kernel
def add_values(step: Any, sums: int, lines: int, scores: int, entries: int, count: int) -> None:
    size, stride, kind = step.head_dim, step.score_stride, step.kv_kind
    sums_stride, scale_offset = 4 * whole_panels(size), step.row_bytes + size
    # In runs, so that every tile of lines finds the values in the L1 cache.
    for first in range(0, count, 2 * PANEL):
        run, depth = entries + 8 * first, min(2 * PANEL, count - first)
        for line in range(0, lines, TILE_ROWS):
            rows, left = min(TILE_ROWS, lines - line), scores + line * stride + 4 * first
            for channel in range(0, size, PANEL):
                out, value = sums + line * sums_stride + 4 * channel, step.row_bytes
                if kind == FLOAT16:
                    add_float16_values(rows, out, sums_stride, left, stride, run, depth, value + 2 * channel, 0)
                elif kind == INT8:
                    add_int8_values(rows, out, sums_stride, left, stride, run, depth, value + channel, scale_offset)
                else:
                    add_float32_values(rows, out, sums_stride, left, stride, run, depth, value + 4 * channel, 0)


@kernel
def attend_rows(op: Any, step: Any, head: int, begin: int, end: int, scratch: int) -> None:
    size, group, stride = step.head_dim, step.heads // step.kv_heads, step.score_stride
    lines, sums_stride = (end - begin) * group, 4 * whole_panels(size)
    sums = scratch + sums_stride * PANEL
    shares = sums + lines * sums_stride
    entries = shares + 64 * lines
    turns, scores = entries + 2 * stride, entries + 4 * stride

    chunk = chunk_at(step.chunks, row_at(step.rows, begin).chunk)
    pin_start, window_start = chunk.pin_start, visible(op, step, chunk, begin)[2]
    _, pin_end, _, window_end = visible(op, step, chunk, end - 1)
    pins, window = pin_end - pin_start, window_end - window_start
    gap = whole_panels(pins + LANES) if pins else 0  # the window's first column
    place = 4 * (head * step.row_count + begin) * group * size
    list_entries(op, step, chunk, head, pin_start, pin_end, entries, turns)
    list_entries(op, step, chunk, head, window_start, window_end, entries + 8 * gap, turns + 8 * gap)
    score(step, step.pin_queries + place, lines, entries, turns, pins, scratch, scores)
    score(step, step.queries + place, lines, entries + 8 * gap, turns + 8 * gap, window, scratch, scores + 4 * gap)

    for line in range(lines):
        row = begin + line // group
        a, b, c, d = visible(op, step, chunk, row)
        a, b, c, d = a - pin_start, b - pin_start, c - window_start, d - window_start
        pinned, recent = scores + line * stride, scores + line * stride + 4 * gap
        peak = max(highest(pinned, a, b), highest(recent, c, d))
        total = exponentiate(pinned, a, b, pins, peak) + exponentiate(recent, c, d, window, peak)
        set_float(shares, line, 1 / total)
        for index in range(row_at(step.rows, row).tally_count):
            target = chunk.tallies + 4 * ((index * step.layers + op.layer) * step.kv_heads + head) * chunk.tally_length
            tally(target + 4 * pin_start, pinned, a, b, 1 / (total * group))
            tally(target + 4 * window_start, recent, c, d, 1 / (total * group))

    zero_bytes(sums, lines * sums_stride)
    add_values(step, sums, lines, scores, entries, pins)
    add_values(step, sums, lines, scores + 4 * gap, entries + 8 * gap, window)
    for line in range(lines):
        target = op.target + (begin + line // group) * op.target_stride + 4 * (head * group + line % group) * size
        for at in range(0, size, LANES):
            store_before(target, at, load(sums + line * sums_stride, at) * splat(get_float(shares, line)), size)


@kernel
def attend_task(op: Any, step: Any, task: int, scratch: int) -> None:
    head, index = divmod(task, step.span_count)
    span = span_at(step.spans, index)
    for begin in range(span.begin, span.end, step.span_rows):
        attend_rows(op, step, head, begin, min(begin + step.span_rows, span.end), scratch)
