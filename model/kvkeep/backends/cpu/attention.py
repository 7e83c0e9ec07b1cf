"""Attention from the stored K/V, for one K/V head and a few tokens at a time.

The tokens' pinned columns and their windows are cut into segments, at multiples of SEGMENT in rotary position, or in a
scored cache in column. Each segment is attended to by itself, and the partials are then merged, oldest first. The cuts
do not depend on the chunk, and several threads can share a head's segments, so neither changes a result.
"""

from typing import Any

from numba import float32

from kvkeep.backends.cpu.attention_segment import (
    FACTOR,
    LOWEST,
    PEAK,
    SEGMENT,
    SUMS,
    TOTAL,
    Lines,
    Segment,
    add_scaled,
    attend_segment,
    rotary_position,
    visible,
    visible_in,
    whole_panels,
)
from kvkeep.backends.cpu.memory import atomic_add, get_float, get_int, kernel, set_float, set_int
from kvkeep.backends.cpu.records import chunk_at, row_at, span_at
from kvkeep.backends.cpu.stored_rows import CODED, mixed
from kvkeep.backends.cpu.vectors import LANES, exp, lane_max, load, multiply_add, splat, store_before


@kernel
def lines_of(op: Any, tables: Any, head: int, begin: int, end: int) -> Lines:
    index, cache_head = row_at(tables.rows, begin).chunk, op.layer * tables.kv_heads + head
    chunk, total = chunk_at(tables.chunks, index), (end - begin) * (tables.heads // tables.kv_heads)
    held, first_slot = get_int(chunk.held, cache_head), get_int(chunk.head_starts, cache_head)
    return Lines(begin, end, total, head, cache_head, index, held, first_slot)


@kernel
def columns_seen(op: Any, tables: Any, lines: Lines) -> tuple[int, int, int]:
    """The end of the pinned columns that any line sees, and the start and end of their windows."""
    start, end = visible(op, tables, lines, lines.begin, False)[0], visible(op, tables, lines, lines.end - 1, False)[1]
    return row_at(tables.rows, lines.end - 1).pin_end, start, end


@kernel
def segment_count(op: Any, tables: Any, lines: Lines) -> int:
    (pins, start, end), offset = columns_seen(op, tables, lines), chunk_at(tables.chunks, lines.chunk).position_offset
    return -(-pins // SEGMENT) + (offset + end - 1) // SEGMENT - (offset + start) // SEGMENT + 1


@kernel
def segment_at(op: Any, tables: Any, lines: Lines, index: int) -> Segment:
    (pins, start, end), chunk = columns_seen(op, tables, lines), chunk_at(tables.chunks, lines.chunk)
    if index * SEGMENT < pins:
        return Segment(index * SEGMENT, min(pins, (index + 1) * SEGMENT), index * SEGMENT, True)
    first = start - (chunk.position_offset + start) % SEGMENT + (index + -pins // SEGMENT) * SEGMENT
    return Segment(max(start, first), min(end, first + SEGMENT), rotary_position(chunk, lines, first), False)


@kernel
def scalar_exp(value: float) -> float:
    return lane_max(exp(splat(value)))


@kernel
def weigh_partials(partials: int, stride: int, count: int, sink: float) -> float:
    """Give each of a line's partials the factor that makes it relative to the highest score. Returns the weights' sum.

    `sink` is a score that has no value, or else LOWEST.
    """
    peak = sink
    for index in range(count):
        peak = max(peak, get_float(partials + index * stride, PEAK))
    total = scalar_exp(sink - peak)
    for index in range(count):
        partial = partials + index * stride
        set_float(partial, FACTOR, scalar_exp(get_float(partial, PEAK) - peak))
        total += get_float(partial, FACTOR) * get_float(partial, TOTAL)
    return total


@kernel
def add_to_tallies(op: Any, tables: Any, lines: Lines, line: int, partials: int, count: int, total: float) -> None:
    chunk, group = chunk_at(tables.chunks, lines.chunk), tables.heads // tables.kv_heads
    row, one = lines.begin + line // group, float32(1)
    decay = chunk.decay if line % group == 0 else one
    for number in range(row_at(tables.rows, row).tally_count):
        tally = chunk.tallies + 4 * (number * chunk.tally_size + get_int(chunk.tally_starts, lines.cache_head))
        if decay != one:  # the columns that the model's own sliding window hides fade too
            add_scaled(tally, decay, tally, float32(0), 0, visible(op, tables, lines, row, False)[0])
        for index in range(count):
            segment, partial = (
                segment_at(op, tables, lines, index),
                partials + index * lines.total * tables.partial_bytes,
            )
            weights, keep = partial + SUMS + 4 * whole_panels(tables.head_dim), one if segment.is_pinned else decay
            start, end = visible_in(op, tables, lines, row, segment)
            share = float32(get_float(partial, FACTOR) / (total * group))
            add_scaled(tally + 4 * segment.start, keep, weights, share, start, end)


@kernel
def merge(op: Any, tables: Any, lines: Lines, partials: int, count: int) -> None:
    """Write each line's output, from its partials in [count, lines], and add its weights to the tallies."""
    size, group, stride = tables.head_dim, tables.heads // tables.kv_heads, lines.total * tables.partial_bytes
    for line in range(lines.total):
        own, head = partials + line * tables.partial_bytes, lines.head * group + line % group
        total = weigh_partials(own, stride, count, get_float(op.sinks, head) if op.sinks else float32(LOWEST))
        target = op.target + (lines.begin + line // group) * op.target_stride + 4 * head * size
        for at in range(0, size, LANES):
            sums = splat(0.0)
            for index in range(count):
                partial = own + index * stride
                sums = multiply_add(load(partial + SUMS, at), splat(get_float(partial, FACTOR)), sums)
            store_before(target, at, (mixed(sums) if tables.kv_kind == CODED else sums) * splat(1 / total), size)
        if op.has_kv:
            add_to_tallies(op, tables, lines, line, own, count, total)


@kernel
def span_count(op: Any, tables: Any) -> int:
    return tables.final_span_count if op.is_final else tables.span_count


@kernel
def attention_tasks(op: Any, tables: Any) -> int:
    return tables.kv_heads * span_count(op, tables) * tables.splits


@kernel
def attend_task(op: Any, tables: Any, task: int, scratch: int) -> None:
    """Attend to some of the segments of one head and span. The task that finishes them last merges them all."""
    unit, split = divmod(task, tables.splits)
    head, index = divmod(unit, span_count(op, tables))
    span, is_shared = span_at(tables.final_spans if op.is_final else tables.spans, index), tables.splits > 1
    partials = tables.shared_partials + unit * tables.shared_stride if is_shared else scratch + tables.partials_offset
    for begin in range(span.begin, span.end, tables.span_rows):  # only once, if it is shared
        lines = lines_of(op, tables, head, begin, min(begin + tables.span_rows, span.end))
        count = segment_count(op, tables, lines)
        first = count * split // tables.splits
        for number in range(first, count * (split + 1) // tables.splits):
            segment, own = segment_at(op, tables, lines, number), partials + number * lines.total * tables.partial_bytes
            attend_segment(op, tables, lines, segment, number == first, own, scratch)
        if is_shared:
            if atomic_add(tables.finished_counts + 64 * unit, 1) < tables.splits - 1:
                return
            set_int(tables.finished_counts + 64 * unit, 0, 0)
        merge(op, tables, lines, partials, count)
