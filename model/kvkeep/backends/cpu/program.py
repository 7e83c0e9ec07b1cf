"""A forward pass, recorded once as a list of operations and then run natively for each step."""

import math
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeep.backends.base import Chunk, Floats
from kvkeep.backends.cpu import attention
from kvkeep.backends.cpu.buffers import Buffer, RotationTables
from kvkeep.backends.cpu.linear import BAND, SUMS_BYTES
from kvkeep.backends.cpu.records import CHUNK, OP, STEP
from kvkeep.backends.cpu.threads import LINE, Team
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.host import HostSlab, allocate, numpy_type
from kvkeep.backends.shape import Shape

SPAN_LINES = 96  # queries that share one transposition of the keys
STEP_FIELDS = {name: index for index, name in enumerate(STEP.names or ())}
CHUNK_LAYOUT = struct.Struct(f"{CHUNK.itemsize // 8 - 1}qf4x")


@dataclass(eq=False)
class Rows:
    """Activations [tokens, width] of a program. Columns past `width` stay zero, as the weights that they meet are."""

    program: "Program"
    width: int
    values: Floats = field(init=False)

    @property
    def stride(self) -> int:
        return 4 * (self.width + -self.width % PANEL)


class Program:
    def __init__(self, team: Team, shape: Shape, kv: torch.dtype, kv_kind: int, row_length: int) -> None:
        self._team, self._shape, self._kv, self._row_length = team, shape, numpy_type(kv), row_length
        self._recorded: list[tuple[Rows, Rows, int, dict[str, Any]]] = []
        self._rows: dict[tuple[str, int], Rows] = {}
        self._capacity = 0
        self._scratch, self._counters, self._fresh, self._queries, self._plain_queries = (Buffer() for _ in range(5))
        self.rotations = RotationTables(shape)
        self._record = np.zeros(1, STEP)
        self._step, self._address = self._record.view(np.int64).data, self._record.ctypes.data
        self._set(layers=shape.layers, heads=shape.heads, kv_heads=shape.kv_heads, head_dim=shape.head_dim)
        self._set(threads=team.size, kv_kind=kv_kind, row_bytes=row_length * kv.itemsize)

    def rows(self, role: str, width: int) -> Rows:
        """Return the buffer for one role, which every layer shares."""
        return self._rows.setdefault((role, width), Rows(self, width))

    def record(self, source: Rows, target: Rows, fields: dict[str, Any], first_column: int = 0) -> None:
        self._recorded.append((source, target, first_column, fields))

    def fit(self, count: int) -> None:
        """Make room for `count` tokens. Call it before filling the input."""
        self._set(row_count=count)
        if count <= self._capacity:
            return
        self._capacity = count + -count % 64
        for rows in self._rows.values():
            rows.values = allocate(self._capacity * rows.stride).view(np.float32).reshape(self._capacity, -1)
        self._ops = np.zeros(len(self._recorded), OP)
        for op, (source, target, first_column, fields) in zip(self._ops, self._recorded, strict=True):
            op["source"], op["source_stride"] = source.values.ctypes.data, source.stride
            op["target"], op["target_stride"] = target.values.ctypes.data + 4 * first_column, target.stride
            for name, value in fields.items():
                op[name] = value
        counters = self._counters.fit(len(self._ops) * (self._team.size + 1) * LINE)
        self._set(program=self._ops.ctypes.data, ops=len(self._ops), counters=counters)
        self._fit_scratch(SUMS_BYTES + BAND * max(source.stride for source, *_ in self._recorded))

    def describe(self, chunks: Sequence[Chunk], count: int) -> None:
        """Describe the step's chunks to the attention kernels, and tell each chunk where its results will be.

        This is mostly plain Python. The weights have just pushed all else out of the CPU's caches, which makes the
        first call of each numpy function slow.
        """
        shape, group = self._shape, self._shape.heads // self._shape.kv_heads
        span_rows = max(1, SPAN_LINES // group)
        fresh = self._array(self._fresh, self._kv, shape.cache_heads, count, 2, self._row_length)
        plain_queries = None
        if any(chunk.wants_queries for chunk in chunks):
            size = shape.layers, shape.heads, count, shape.head_dim
            plain_queries = torch.from_numpy(self._array(self._plain_queries, np.dtype(np.float32), *size))
        rows, spans, records, first, most_columns, most_positions = array("q"), array("q"), bytearray(), 0, 0, 0
        for index, chunk in enumerate(chunks):
            length, end = len(chunk.tokens), first + len(chunk.tokens)
            tally_counts = chunk.tallies.counts.tolist() if chunk.tallies else [0] * length
            for row in zip(chunk.window_starts.tolist(), chunk.pin_ends.tolist(), tally_counts, strict=True):
                rows.extend((index, *row))  # in the order of `records.ROW`
            records += _chunk_record(chunk, first)
            # A tally is summed in stream order, so one thread must take all of the chunk's tokens.
            task_rows = count if chunk.tallies else span_rows
            for begin in range(first, end, task_rows):
                spans.extend((begin, min(begin + task_rows, end)))
            chunk.fresh = fresh[:, first:end]
            if plain_queries is not None:
                chunk.queries = plain_queries[:, :, first:end]
            # A column is listed twice if it is in the first token's window and among the last token's pins.
            twice = max(0, chunk.pin_ends.item(length - 1) - chunk.window_starts.item(0))
            most_columns = max(most_columns, len(chunk.order) + length + twice)
            first, most_positions = end, max(most_positions, _rotations_needed(chunk))
        self._tables = tables = rows, array("q", records), spans
        columns = most_columns + 4 * PANEL
        score_stride = 4 * (columns - columns % PANEL) + 64  # the odd 64 bytes keep lines from sharing cache sets
        self._fit_scratch(attention.scratch_bytes(shape.head_dim, min(count, span_rows) * group, score_stride))
        query_bytes = 4 * count * shape.heads * shape.head_dim
        queries = self._queries.fit(2 * query_bytes)
        self._set(rows=rows.buffer_info()[0], chunks=tables[1].buffer_info()[0], spans=spans.buffer_info()[0])
        self._set(span_count=len(spans) // 2, span_rows=span_rows, score_stride=score_stride)
        self.rotations.fit(most_positions)
        self._set(rotations=self.rotations.address, rotary_bytes=self.rotations.table_bytes)
        self._set(queries=queries, pin_queries=queries + query_bytes)
        self._set(fresh=self._fresh.address, plain_queries=0 if plain_queries is None else self._plain_queries.address)

    def _array(self, buffer: Buffer, dtype: np.dtype[Any], *size: int) -> NDArray[Any]:
        buffer.fit(math.prod(size) * dtype.itemsize)
        return np.ndarray(size, dtype, buffer.bytes.data)

    def run(self) -> None:
        self._team.run(self._address)

    def _fit_scratch(self, size: int) -> None:
        if size > self._step[STEP_FIELDS["scratch_bytes"]]:
            size += -size % 4096 + 4096
            self._set(scratch=self._scratch.fit(self._team.size * size), scratch_bytes=size)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._step[STEP_FIELDS[name]] = value


def _rotations_needed(chunk: Chunk) -> int:
    """One more than the highest rotary position, which is that of the chunk's last token."""
    if chunk.positions is None:
        return chunk.position_offset + len(chunk.order) + len(chunk.tokens)
    return chunk.positions.item(chunk.head_starts.item(0) + chunk.held.item(0) + len(chunk.tokens) - 1) + 1


def _chunk_record(chunk: Chunk, first_row: int) -> bytes:
    """The chunk's fields, in the order of `records.CHUNK`."""
    tallies: tuple[float, ...] = 0, 0, 0, 1.0
    if own := chunk.tallies:
        tallies = own.sums.ctypes.data, own.head_starts.ctypes.data, own.sums.shape[-1], own.decay
    return CHUNK_LAYOUT.pack(
        cast(HostSlab, chunk.slab).address,
        first_row,
        chunk.head_starts.ctypes.data,
        chunk.held.ctypes.data,
        chunk.order.ctypes.data,
        chunk.position_offset,
        0 if chunk.positions is None else chunk.positions.ctypes.data,
        0 if chunk.biases is None else chunk.biases.ctypes.data,
        *tallies,
    )
