"""The kernel before attention: it rotates a token's queries, and rounds its K/V to the stored precision.

A step's `fresh` buffer is [cache_heads, rows, 2, row]. Its `queries` are [kv_heads, rows, group, head_dim], and its
`plain_queries` [layers, heads, rows, head_dim].
"""

import math
from typing import Any

from kvkeep.backends.cpu.elementwise import normalise
from kvkeep.backends.cpu.memory import copy_bytes, get_int, kernel, set_float
from kvkeep.backends.cpu.records import chunk_at, row_at
from kvkeep.backends.cpu.vectors import (
    FLOAT16,
    INT8,
    LANES,
    first_lanes,
    lane_max,
    larger,
    load,
    rotate,
    splat,
    store_before,
    store_float16_before,
    store_int8_before,
)


@kernel
def encode(kind: int, target: int, source: int, count: int) -> None:
    """The kernel's side of `Precision.encode`."""
    if kind == INT8:
        peaks = splat(0.0)
        for at in range(0, count, LANES):
            values = first_lanes(load(source, at), count - at, 0.0)
            peaks = larger(peaks, larger(values, splat(0.0) - values))
        scale = max(lane_max(peaks) / 127, 1e-30)
        for at in range(0, count, LANES):
            store_int8_before(target, at, first_lanes(load(source, at), count - at, 0.0) / splat(scale), count)
        set_float(target + count, 0, scale)
    elif kind == FLOAT16:
        for at in range(0, count, LANES):
            store_float16_before(target, at, load(source, at), count)
    else:
        copy_bytes(target, source, 4 * count)


@kernel
def rotary_position(chunk: Any, cache_head: int, column: int) -> int:
    if chunk.positions:
        return get_int(chunk.positions, get_int(chunk.head_starts, cache_head) + column)
    return chunk.position_offset + column


@kernel
def prepare_task(op: Any, tables: Any, row: int) -> None:
    size, group = tables.head_dim, tables.heads // tables.kv_heads
    head_bytes = 4 * size
    source = op.source + row * op.source_stride
    token, rotations = row_at(tables.rows, row), tables.rotations + op.rotary * tables.rotary_bytes
    chunk = chunk_at(tables.chunks, token.chunk)
    for head in range(tables.heads):
        query = source + head * head_bytes
        if op.norm:
            normalise(query, query, size, op.norm, 0, op.eps)
        cache_head = op.layer * tables.kv_heads + head // group
        column = get_int(chunk.held, cache_head) + row - chunk.first_row
        rotation = rotations + rotary_position(chunk, cache_head, column) * head_bytes
        # For the pinned keys, the query's position is its rank among the columns that it attends to.
        rank = token.pin_end + column - token.window_start
        pin_rotation = rotations + rank * head_bytes
        scale = op.scale * (1 + op.growth * math.log(1 + rank // op.growth_period)) if op.growth else op.scale
        offset = ((head // group * tables.row_count + row) * group + head % group) * head_bytes
        for at in range(0, size, LANES):
            values = load(query, at) * splat(scale)
            store_before(tables.queries + offset, at, rotate(values, load(rotation, at)), size)
            if token.pin_end:
                store_before(tables.pin_queries + offset, at, rotate(values, load(pin_rotation, at)), size)
            if tables.plain_queries and op.has_kv:
                plain = tables.plain_queries + ((op.layer * tables.heads + head) * tables.row_count + row) * head_bytes
                store_before(plain, at, values, size)
    for head in range(tables.kv_heads if op.has_kv else 0):
        key = source + (tables.heads + head) * head_bytes
        value = key + tables.kv_heads * head_bytes
        if op.key_norm:
            normalise(key, key, size, op.key_norm, 0, op.eps)
        if op.value_norm:
            normalise(value, value, size, op.value_norm, 0, op.eps)
        entry = tables.fresh + ((op.layer * tables.kv_heads + head) * tables.row_count + row) * 2 * tables.row_bytes
        encode(tables.kv_kind, entry, key, size)
        encode(tables.kv_kind, entry + tables.row_bytes, value, size)
