"""A fused linear layer: an optional norm, the matrix product, then bias, activation and residual.

One task computes one panel of output columns for one band of rows.
"""

import math
from typing import Any

from kvkeep.backends.cpu.integer_tiles import INTEGER_ROWS, ROUNDED_BYTES, round_row, times_blocks
from kvkeep.backends.cpu.memory import kernel, zero_bytes
from kvkeep.backends.cpu.records import GEGLU, GELU, SWIGLU
from kvkeep.backends.cpu.tiles import PANEL, TILE_ROWS, times_bfloat16, times_float16, times_float32
from kvkeep.backends.cpu.vectors import (
    BFLOAT16,
    FLOAT16,
    LANES,
    exp,
    first_lanes,
    lane_sum,
    load,
    splat,
    store,
    store_before,
)
from kvkeep.backends.formats import INPUT_GROUP

BAND = 8 * TILE_ROWS  # rows per task: enough to amortise loading a panel, few enough to stay in the L2 cache
SUMS_STRIDE = 4 * PANEL
SUMS_BYTES = TILE_ROWS * SUMS_STRIDE
GELU_GAIN = 2 * math.sqrt(2 / math.pi)


@kernel
def normalise(target: int, source: int, count: int, weight: int, bias: int, eps: float) -> None:
    """Normalise one row: LayerNorm if there is a `bias`, and RMSNorm if its address is 0."""
    mean = splat(0.0)
    if bias:
        for at in range(0, count, LANES):
            mean = mean + first_lanes(load(source, at), count - at, 0.0)
        mean = splat(lane_sum(mean) / count)
    squares = splat(0.0)
    for at in range(0, count, LANES):
        centred = first_lanes(load(source, at) - mean, count - at, 0.0)
        squares = squares + centred * centred
    gain = splat(1 / math.sqrt(lane_sum(squares) / count + eps))
    for at in range(0, count, LANES):
        values = (load(source, at) - mean) * gain * load(weight, at)
        store_before(target, at, values + load(bias, at) if bias else values, count)


@kernel
def finish_row(op: Any, target: int, sums: int, panel: int) -> None:
    """Apply the bias, activation and residual to one row of a panel's sums, and store the result in `target`."""
    if op.bias:
        for at in range(0, PANEL, LANES):
            store(sums, at, load(sums, at) + load(op.bias, panel * PANEL + at))
    # In a gated panel, the first half of the columns are gates, and the second half are the matching values.
    is_gated = op.activation in (SWIGLU, GEGLU)
    width = PANEL // 2 if is_gated else PANEL
    for at in range(0, min(width, op.outputs - panel * width), LANES):
        x, column = load(sums, at), panel * width + at
        if op.activation == SWIGLU:
            x = x / (splat(1.0) + exp(splat(0.0) - x))
        elif op.activation in (GELU, GEGLU):
            x = x / (splat(1.0) + exp(splat(-GELU_GAIN) * (x + splat(0.044715) * x * x * x)))
        x = x * load(sums, width + at) if is_gated else x
        store_before(target, column, x + load(target, column) if op.accumulate else x, op.outputs)


@kernel
def prepare_band(op: Any, source: int, rows: int, scratch: int) -> None:
    """Put a band's rows into scratch as the product takes them: normalised, and for quantised weights rounded."""
    stride = op.source_stride
    for row in range(rows):
        values = source + row * stride
        if op.norm:
            normalised = scratch if op.is_quantised else scratch + row * stride
            zero_bytes(normalised + stride - 4 * PANEL, 4 * PANEL)
            normalise(normalised, values, op.inputs, op.norm, op.norm_bias, op.eps)
            values = normalised
        if op.is_quantised:
            round_row(scratch + stride + row * rounded_stride(op), values, op.depth)


@kernel
def rounded_stride(op: Any) -> int:
    return op.depth // INPUT_GROUP * ROUNDED_BYTES


@kernel
def linear_task(op: Any, step: Any, task: int, scratch: int, prepared_band: int) -> int:
    """Compute one panel for one band of rows, and return the band's index.

    The thread passes that index back as `prepared_band`. If its next task has the same band, the rows in its scratch
    are reused.
    """
    band, panel = divmod(task, op.panels)
    rows = min(BAND, step.row_count - band * BAND)
    source, stride, tile_rows = op.source + band * BAND * op.source_stride, op.source_stride, TILE_ROWS
    if op.norm or op.is_quantised:
        if band != prepared_band:
            prepare_band(op, source, rows, scratch + SUMS_BYTES)
        source = scratch + SUMS_BYTES
    if op.is_quantised:
        source, stride, tile_rows = source + stride, rounded_stride(op), INTEGER_ROWS
    weights, strip_stride = op.weights + panel * op.panel_stride, op.strip_stride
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
            target = op.target + (band * BAND + first + row) * op.target_stride
            finish_row(op, target, scratch + row * SUMS_STRIDE, panel)
    return band


@kernel
def add_normalised_task(op: Any, row: int) -> None:
    """Add one row of the source to the target, after a norm."""
    source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    normalise(source, source, op.inputs, op.norm, op.norm_bias, op.eps)
    for at in range(0, op.inputs, LANES):
        store(target, at, load(target, at) + load(source, at))
