"""A forward pass, recorded once as a list of operations and then run natively for each step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from kvkeep.backends.base import Chunk, Floats
from kvkeep.backends.cpu import attention
from kvkeep.backends.cpu.buffers import Buffer, CpuSlab, allocate
from kvkeep.backends.cpu.linear import BAND, SUMS_BYTES
from kvkeep.backends.cpu.records import OP, STEP
from kvkeep.backends.cpu.threads import LINE, Team
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.shape import Shape

SPAN_LINES = 96  # queries that share one transposition of the keys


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
    def __init__(self, team: Team, shape: Shape, kv_kind: int, row_bytes: int) -> None:
        self._team, self._shape, self._row_bytes = team, shape, row_bytes
        self._recorded: list[tuple[Rows, Rows, dict[str, Any]]] = []
        self._rows: dict[tuple[str, int], Rows] = {}
        self._capacity = 0
        self._scratch, self._counters, self._fresh, self._queries, self._rotations = (Buffer() for _ in range(5))
        self._record = np.zeros(1, STEP)
        self._step, self._address = self._record[0], self._record.ctypes.data
        self._set(layers=shape.layers, heads=shape.heads, kv_heads=shape.kv_heads, head_dim=shape.head_dim)
        self._set(threads=team.size, kv_kind=kv_kind, row_bytes=row_bytes)

    def rows(self, role: str, width: int) -> Rows:
        """The same rows serve one role in every layer."""
        return self._rows.setdefault((role, width), Rows(self, width))

    def record(self, source: Rows, target: Rows, fields: dict[str, Any]) -> None:
        self._recorded.append((source, target, fields))

    def fit(self, count: int) -> None:
        """Make room for `count` tokens. Call it before filling the input."""
        self._set(row_count=count)
        if count <= self._capacity:
            return
        self._capacity = count + -count % 64
        for rows in self._rows.values():
            rows.values = allocate(self._capacity * rows.stride).view(np.float32).reshape(self._capacity, -1)
        self._ops = np.zeros(len(self._recorded), OP)
        for op, (source, target, fields) in zip(self._ops, self._recorded, strict=True):
            op["source"], op["source_stride"] = source.values.ctypes.data, source.stride
            op["target"], op["target_stride"] = target.values.ctypes.data, target.stride
            for name, value in fields.items():
                op[name] = value
        counters = self._counters.fit(len(self._ops) * (self._team.size + 1) * LINE)
        self._set(program=self._ops.ctypes.data, ops=len(self._ops), counters=counters)
        self._fit_scratch(SUMS_BYTES + BAND * max(source.stride for source, _, _ in self._recorded))

    def describe(self, chunks: Sequence[Chunk], count: int) -> None:
        """Tell attention about the step's chunks."""
        shape, group = self._shape, self._shape.heads // self._shape.kv_heads
        span_rows = max(1, SPAN_LINES // group)
        rows, ordinals = np.zeros((count, 5), np.int64), np.empty((2, count), np.int64)
        records, spans, first, longest = [], [], 0, 0
        for index, chunk in enumerate(chunks):
            slab, held, end = cast(CpuSlab, chunk.slab), len(chunk.order), first + len(chunk.tokens)
            own = rows[first:end]
            own[:, 0], own[:, 1], own[:, 2], own[:, 3] = index, chunk.window_starts, chunk.pin_ends, chunk.slots
            ordinals[0, first:end], ordinals[1, first:end] = chunk.ordinals[held:], chunk.pin_ordinals
            tallies, rows_a_task = (0, 0), span_rows
            if chunk.tallies is not None and chunk.tally_counts is not None:
                # A tally is summed in stream order, so one thread must take all its tokens.
                own[:, 4], rows_a_task = chunk.tally_counts, count
                tallies = chunk.tallies.data_ptr(), chunk.tallies.shape[-1]
            stored = slab.address, slab.capacity, slab.rotations_address
            records.append((*stored, chunk.order.ctypes.data, held, first, chunk.pin_start, *tallies))
            spans += [(begin, min(begin + rows_a_task, end)) for begin in range(first, end, rows_a_task)]
            first, longest = end, max(longest, len(chunk.ordinals))
        self._tables = tables = rows, np.array(records, np.int64), np.array(spans, np.int64)
        # Pins and windows overlap by a span at most. The odd 64 bytes keep lines from sharing cache sets.
        columns = longest + span_rows + 4 * PANEL
        score_stride = 4 * (columns - columns % PANEL) + 64
        self._fit_scratch(attention.scratch_bytes(shape.head_dim, min(count, span_rows) * group, score_stride))
        head_bytes = 4 * shape.head_dim
        rotations = self._rotations.hold(shape.rotations(ordinals).astype(np.complex64))
        queries = self._queries.fit(2 * count * shape.heads * head_bytes)
        self._set(rows=tables[0].ctypes.data, chunks=tables[1].ctypes.data, spans=tables[2].ctypes.data)
        self._set(span_count=len(spans), span_rows=span_rows, score_stride=score_stride)
        self._set(rotations=rotations, pin_rotations=rotations + count * head_bytes)
        self._set(queries=queries, pin_queries=queries + count * shape.heads * head_bytes)
        self._set(fresh=self._fresh.fit(count * shape.kv_heads * 2 * self._row_bytes))

    def run(self) -> None:
        self._team.run(self._address)

    def _fit_scratch(self, size: int) -> None:
        if size > self._step["scratch_bytes"]:
            size += -size % 4096 + 4096
            self._set(scratch=self._scratch.fit(self._team.size * size), scratch_bytes=size)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._step[name] = value
