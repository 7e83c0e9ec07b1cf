"""Describes a step's chunks to the attention kernels."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeep.backends.base import Chunk
from kvkeep.backends.codebook import Codebook
from kvkeep.backends.cpu.attention_segment import SEGMENT, partial_bytes, segment_scratch_bytes
from kvkeep.backends.cpu.buffers import Buffer, RotationTables
from kvkeep.backends.cpu.records import CHUNK, TABLES, Fields
from kvkeep.backends.cpu.stored_rows import KINDS, lay_out_books
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.cpu.vectors import LANES
from kvkeep.backends.host import HostSlab, numpy_type
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape

SPAN_LINES = 96  # queries that share one transposition of the keys
TASKS_A_THREAD = 4  # with fewer heads and spans than this for each thread, the threads share each one's segments
CHUNK_LAYOUT = struct.Struct(f"{CHUNK.itemsize // 8 - 1}qf4x")


class AttentionTables:
    """The tables and buffers of one kind of attention layer: the growing ones, or the sliding ones."""

    def __init__(self, shape: Shape, precision: Precision, threads: int) -> None:
        self.shape, self._threads = shape, threads
        self._fresh, self._queries, self._plain_queries = Buffer(), Buffer(), Buffer()
        self._books, self._shared_partials, self._finished_counts = Buffer(), Buffer(), Buffer()
        self.rotations, self.fields = RotationTables(shape), Fields(TABLES)
        self.fields.set(heads=shape.heads, kv_heads=shape.kv_heads, head_dim=shape.head_dim)
        self.fields.set(finished_counts=self._finished_counts.fit(64 * TASKS_A_THREAD * threads))
        self.set_format(precision)

    def set_format(self, precision: Precision, codebook: Codebook | None = None) -> None:
        self._kv, self._row_length = numpy_type(precision.kv), precision.row_length(self.shape.head_dim)
        self.fields.set(kv_kind=KINDS[precision.kv], row_bytes=self._row_length * self._kv.itemsize)
        if codebook:
            books = lay_out_books(codebook).numpy()
            self._books.fit(books.nbytes + books[0].nbytes * PANEL // LANES)  # kernels read whole panels of channels
            self._array(self._books, books.dtype, *books.shape)[:] = books
            self.fields.set(books=self._books.address)

    def describe(self, chunks: Sequence[Chunk], count: int) -> int:
        """Fill the tables, and tell each chunk where its results will be. Returns the scratch that a thread needs.

        This is mostly plain Python. The weights have just pushed all else out of the CPU's caches, which makes the
        first call of each numpy function slow.
        """
        shape, group = self.shape, self.shape.heads // self.shape.kv_heads
        span_rows = max(1, SPAN_LINES // group)
        fresh = self._array(self._fresh, self._kv, shape.cache_heads, count, 2, self._row_length)
        plain_queries = None
        if any(chunk.wants_queries for chunk in chunks):
            size = shape.layers, shape.heads, count, shape.head_dim
            plain_queries = torch.from_numpy(self._array(self._plain_queries, np.dtype(np.float32), *size))
        rows, spans, records, first, most_columns, most_positions = array("q"), array("q"), bytearray(), 0, 0, 0
        final_spans, longest_span, has_tallies = array("q"), 0, False
        for index, chunk in enumerate(chunks):
            length, end = len(chunk.tokens), first + len(chunk.tokens)
            tally_counts = chunk.tallies.counts.tolist() if chunk.tallies else [0] * length
            for row in zip(chunk.window_starts.tolist(), chunk.pin_ends.tolist(), tally_counts, strict=True):
                rows.extend((index, *row))  # in the order of `records.ROW`
            records += _chunk_record(chunk, first)
            # A tally is summed in stream order, so one thread must take all of the chunk's tokens.
            task_rows = count if chunk.tallies else span_rows
            longest_span, has_tallies = max(longest_span, min(length, task_rows)), has_tallies or bool(chunk.tallies)
            for begin in range(first, end, task_rows):
                spans.extend((begin, min(begin + task_rows, end)))
            for begin in range(first if chunk.wants_all_hidden else end - 1, end, span_rows):
                final_spans.extend((begin, min(begin + span_rows, end)))
            chunk.fresh = fresh[:, first:end]
            if plain_queries is not None:
                chunk.queries = plain_queries[:, :, first:end]
            # A column is listed twice if it is in the first token's window and among the last token's pins.
            twice = max(0, chunk.pin_ends.item(length - 1) - chunk.window_starts.item(0))
            most_columns = max(most_columns, len(chunk.order) + length + twice)
            first, most_positions = end, max(most_positions, _rotations_needed(chunk))
        self._tables = tables = rows, array("q", records), spans, final_spans
        self.fields.set(rows=rows.buffer_info()[0], chunks=tables[1].buffer_info()[0], spans=spans.buffer_info()[0])
        self.fields.set(span_count=len(spans) // 2, span_rows=span_rows)
        self.fields.set(final_spans=final_spans.buffer_info()[0], final_span_count=len(final_spans) // 2)
        self.rotations.fit(most_positions)
        self.fields.set(rotations=self.rotations.address, rotary_bytes=self.rotations.table_bytes)
        self.fields.set(queries=self._queries.fit(4 * count * shape.heads * shape.head_dim))
        self.fields.set(
            fresh=self._fresh.address, plain_queries=0 if plain_queries is None else self._plain_queries.address
        )
        self.fields.set(row_count=count)
        # Only one task may take a span that has to be read in several parts.
        units = shape.kv_heads * len(spans) // 2 if longest_span <= span_rows else None
        return self._place_partials(units, min(longest_span, span_rows) * group, most_columns, has_tallies)

    def _place_partials(self, units: int | None, lines: int, columns: int, has_tallies: bool) -> int:
        """Decide whether threads share the segments of the `units` heads and spans. Returns a thread's scratch."""
        offset = segment_scratch_bytes(self.shape.head_dim, lines)
        each, segments = partial_bytes(self.shape.head_dim, has_tallies), columns // SEGMENT
        size = (segments + 3) * lines * each  # the pins' last segment may be short, and so may both ends of a window
        are_few = units and units < TASKS_A_THREAD * self._threads
        splits = max(1, min(self._threads, segments)) if are_few else 1
        self.fields.set(partials_offset=offset, partial_bytes=each, splits=splits, shared_stride=size)
        if units and splits > 1:
            self.fields.set(shared_partials=self._shared_partials.fit(units * size))
        return offset + size

    def _array(self, buffer: Buffer, dtype: np.dtype[Any], *size: int) -> NDArray[Any]:
        buffer.fit(math.prod(size) * dtype.itemsize)
        return np.ndarray(size, dtype, buffer.bytes.data)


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
