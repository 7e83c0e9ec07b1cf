"""The kernel before attention: it scales a token's queries, and rounds its K/V to the stored precision.

A step's `fresh` buffer is [cache_heads, rows, 2, row]. Its `queries` are [kv_heads, rows, group, head_dim], and its
`plain_queries` [layers, heads, rows, head_dim].
"""

import math
from typing import Any

from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.cpu.elementwise import normalise
from kvkeep.backends.cpu.memory import copy_bytes, get_int, kernel
from kvkeep.backends.cpu.records import chunk_at, row_at
from kvkeep.backends.cpu.stored_rows import encode
from kvkeep.backends.cpu.vectors import LANES, load, splat, store_before


@kernel
def rank_of(tables: Any, chunk: Any, held: int, row: int) -> int:
    """The number of entries before a token that it attends to."""
    token = row_at(tables.rows, row)
    return token.pin_end + held + row - chunk.first_row - token.window_start


@kernel
def prepare_task(op: Any, tables: Any, row: int, kv_head: int, scratch: int) -> None:
    """Prepare one token's key and value in one K/V head, and the queries that share that head."""
    size, group, cache_head = tables.head_dim, tables.heads // tables.kv_heads, op.layer * tables.kv_heads + kv_head
    source, head_bytes = op.source + row * op.source_stride, 4 * size
    chunk = chunk_at(tables.chunks, row_at(tables.rows, row).chunk)
    rank = rank_of(tables, chunk, get_int(chunk.held, cache_head), row)
    scale = op.scale * (1 + op.growth * math.log(1 + rank // op.growth_period)) if op.growth else op.scale
    for member in range(group):
        head = kv_head * group + member
        query = source + head * head_bytes
        if op.norm:
            normalise(query, query, size, op.norm, 0, op.eps)
        target = tables.queries + ((kv_head * tables.row_count + row) * group + member) * head_bytes
        for at in range(0, size, LANES):
            store_before(target, at, load(query, at) * splat(scale), size)
        if tables.plain_queries and op.has_kv:
            plain = tables.plain_queries + ((op.layer * tables.heads + head) * tables.row_count + row) * head_bytes
            copy_bytes(plain, target, head_bytes)
    if not op.has_kv:
        return
    key = source + (tables.heads + kv_head) * head_bytes
    value = key + tables.kv_heads * head_bytes
    if op.key_norm:
        normalise(key, key, size, op.key_norm, 0, op.eps)
    if op.value_norm:
        normalise(value, value, size, op.value_norm, 0, op.eps)
    entry = tables.fresh + (cache_head * tables.row_count + row) * 2 * tables.row_bytes
    encode(tables, cache_head, KEY, entry, key, scratch)
    encode(tables, cache_head, VALUE, entry + tables.row_bytes, value, scratch)
