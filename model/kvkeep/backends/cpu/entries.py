"""The kernels around attention: rounding a token's K/V to the stored precision before it, and storing them after.

A step's `fresh` buffer is [kv_heads, rows, 2, row], and its `queries` are [kv_heads, rows, group, head_dim].
"""

from typing import Any

from kvkeep.backends.cpu.linear import normalise
from kvkeep.backends.cpu.memory import copy_bytes, kernel, set_float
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
def prepare_task(op: Any, step: Any, row: int) -> None:
    size, group = step.head_dim, step.heads // step.kv_heads
    head_bytes = 4 * size
    source = op.source + row * op.source_stride
    for head in range(step.heads):
        query = source + head * head_bytes
        if op.norm:
            normalise(query, query, size, op.norm, 0, op.eps)
        place = ((head // group * step.row_count + row) * group + head % group) * head_bytes
        for at in range(0, size, LANES):
            values = load(query, at) * splat(op.scale)
            store_before(step.queries + place, at, rotate(values, load(step.rotations, row * size + at)), size)
            store_before(step.pin_queries + place, at, rotate(values, load(step.pin_rotations, row * size + at)), size)
    for head in range(step.kv_heads):
        key = source + (step.heads + head) * head_bytes
        if op.key_norm:
            normalise(key, key, size, op.key_norm, 0, op.eps)
        entry = step.fresh + (head * step.row_count + row) * 2 * step.row_bytes
        encode(step.kv_kind, entry, key, size)
        encode(step.kv_kind, entry + step.row_bytes, key + step.kv_heads * head_bytes, size)


@kernel
def commit_task(op: Any, step: Any, row: int) -> None:
    token = row_at(step.rows, row)
    if token.slot < 0:
        return
    chunk = chunk_at(step.chunks, token.chunk)
    entry_bytes, rotation_bytes = 2 * step.row_bytes, 4 * step.head_dim
    for head in range(step.kv_heads):
        target = chunk.kv + ((op.layer * step.kv_heads + head) * chunk.capacity + token.slot) * entry_bytes
        copy_bytes(target, step.fresh + (head * step.row_count + row) * entry_bytes, entry_bytes)
    # All layers share the rotations, and until the last has attended they need that of the entry being replaced.
    if op.layer == step.layers - 1:
        copy_bytes(chunk.rotations + token.slot * rotation_bytes, step.rotations + row * rotation_bytes, rotation_bytes)
