"""A fused linear layer: an optional norm, the matrix product, then bias, activation and residual.

One task computes one panel of output columns for one band of rows. In a layer of experts, each band has rows that chose
the same expert, and meets that expert's matrix.
"""

import math
from typing import Any

from kvkeep.backends.cpu.elementwise import activate, normalise
from kvkeep.backends.cpu.integer_tiles import INTEGER_ROWS
from kvkeep.backends.cpu.memory import copy_bytes, get_int, kernel, prefetch, zero_bytes
from kvkeep.backends.cpu.products import times_blocks
from kvkeep.backends.cpu.records import SWIGLU, band_at, matrix_at, token_at, token_count
from kvkeep.backends.cpu.rounding import ROUNDED_BYTES, group_stride, round_row
from kvkeep.backends.cpu.target import L1_BYTES
from kvkeep.backends.cpu.tiles import PANEL, TILE_ROWS, times_bfloat16, times_float16, times_float32
from kvkeep.backends.cpu.vectors import BFLOAT16, FLOAT16, LANES, load, store, store_before

SUMS_STRIDE = 4 * PANEL
WHOLE_TILES = math.lcm(TILE_ROWS, INTEGER_ROWS)
# The most rows in a task. The more there are, the better they repay reading and unpacking a panel, so long as their
# sums take only half of the L1 cache. That is 60 rows of 32 KiB, and 96 of 48 KiB or more.
BAND = min(max(L1_BYTES // 2 // SUMS_STRIDE // WHOLE_TILES, 4), 8) * WHOLE_TILES
SUMS_BYTES = BAND * SUMS_STRIDE


@kernel
def band_size(rows: int) -> int:
    """Return the size that cuts `rows` into the fewest bands, all about as large, with whole tiles."""
    even = -(-rows // max(1, -(-rows // BAND)))
    return max(even + -even % WHOLE_TILES, WHOLE_TILES)


@kernel
def band_count(op: Any, step: Any) -> int:
    return get_int(op.band_count, 0) if op.band_count else -(-token_count(op, step) // BAND)


@kernel
def band_rows(op: Any, step: Any, band: int) -> tuple[int, int, int]:
    """Return a band's matrix, the index of its first row, and its number of rows."""
    if op.band_count:
        listed = band_at(step.bands, band)
        return listed.matrix, listed.first, listed.rows
    size = band_size(token_count(op, step))
    return 0, band * size, min(size, token_count(op, step) - band * size)


@kernel
def target_row(op: Any, step: Any, index: int) -> int:
    return get_int(step.sorted_choices, index) if op.band_count else token_at(op, step, index)


@kernel
def finish_row(op: Any, bias: int, target: int, sums: int, panel: int) -> None:
    """Apply the bias, activation and residual to one row of a panel's sums, and store the result in `target`."""
    if bias:
        for at in range(0, PANEL, LANES):
            store(sums, at, load(sums, at) + load(bias, panel * PANEL + at))
    # In a gated panel, the first half of the columns are gates, and the second half are the matching values.
    width = PANEL // 2 if op.activation >= SWIGLU else PANEL
    for at in range(0, min(width, op.outputs - panel * width), LANES):
        x, column = load(sums, at), panel * width + at
        prefetch(target + 4 * (column + width))  # for the next panel, or its stores would wait for memory
        if op.activation:
            x = activate(op, x, load(sums, PANEL - width + at))
        store_before(target, column, x + load(target, column) if op.accumulate else x, op.outputs)


@kernel
def prepare_band(op: Any, step: Any, first: int, rows: int, scratch: int) -> None:
    """Put a band's rows into scratch as the product takes them: normalised, and for quantised weights rounded."""
    stride = op.source_stride
    for row in range(rows):
        values = op.source + target_row(op, step, first + row) * op.source_choices // op.choices * stride
        if op.norm:
            normalised = scratch if op.is_quantised else scratch + row * stride
            zero_bytes(normalised + 4 * op.inputs, stride - 4 * op.inputs)
            normalise(normalised, values, op.inputs, op.norm, op.norm_bias, op.eps)
            values = normalised
        if op.is_quantised:
            round_row(scratch + stride + row * ROUNDED_BYTES, group_stride(rows), values, op.depth)
        elif not op.norm:
            copy_bytes(scratch + row * stride, values, stride)


@kernel
def linear_task(op: Any, step: Any, task: int, scratch: int, prepared_band: int) -> int:
    """Compute one panel for one band of rows, and return the band's index.

    The thread passes that index back as `prepared_band`. If its next task has the same band, the rows in its scratch
    are reused.
    """
    band, panel = divmod(task, op.panels)
    index, first_row, rows = band_rows(op, step, band)
    matrix = matrix_at(op.matrices, index)
    source, stride, tile_rows = op.source + first_row * op.source_stride, op.source_stride, TILE_ROWS
    if op.norm or op.is_quantised or op.band_count or op.is_final:
        if band != prepared_band:
            prepare_band(op, step, first_row, rows, scratch + SUMS_BYTES)
        source = scratch + SUMS_BYTES
    if op.is_quantised:  # an integer product takes the whole band, and cuts it into tiles itself
        source, stride, tile_rows = source + stride, group_stride(rows), BAND
    weights, strip_stride = matrix.weights + panel * op.panel_stride, op.strip_stride
    for first in range(0, rows, tile_rows):
        count, left = min(tile_rows, rows - first), source + first * stride
        if op.is_quantised:
            zero_bytes(scratch, count * SUMS_STRIDE)
            times_blocks(op.kind, count, scratch, left, stride, weights, strip_stride, op.depth)
        elif op.kind == BFLOAT16:
            times_bfloat16(count, scratch, SUMS_STRIDE, left, stride, weights, strip_stride, op.depth)
        elif op.kind == FLOAT16:
            times_float16(count, scratch, SUMS_STRIDE, left, stride, weights, strip_stride, op.depth)
        else:
            times_float32(count, scratch, SUMS_STRIDE, left, stride, weights, strip_stride, op.depth)
        for row in range(count):
            target = op.target + target_row(op, step, first_row + first + row) * op.target_stride
            finish_row(op, matrix.bias, target, scratch + row * SUMS_STRIDE, panel)
    return band
