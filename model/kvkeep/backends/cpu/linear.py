"""A fused linear layer: an optional norm, the matrix product, then bias, activation and residual.

One task computes one panel of output columns for one band of rows.
"""

import math
from typing import Any

from kvkeep.backends.cpu.memory import kernel
from kvkeep.backends.cpu.records import GELU, SWIGLU
from kvkeep.backends.cpu.tiles import PANEL, TILE_ROWS, times_bfloat16, times_float16, times_float32, times_int8
from kvkeep.backends.cpu.vectors import (
    BFLOAT16,
    FLOAT16,
    INT8,
    LANES,
    exp,
    first_lanes,
    lane_sum,
    load,
    splat,
    store,
    store_before,
)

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
    # In a SwiGLU panel, the first half of the columns are gates, and the second half are the matching values.
    width = PANEL // 2 if op.activation == SWIGLU else PANEL
    for at in range(0, width, LANES):
        x = load(sums, at)
        if op.activation == SWIGLU:
            x = x / (splat(1.0) + exp(splat(0.0) - x)) * load(sums, width + at)
        elif op.activation == GELU:
            x = x / (splat(1.0) + exp(splat(-GELU_GAIN) * (x + splat(0.044715) * x * x * x)))
        column = panel * width + at
        store(target, column, x + load(target, column) if op.accumulate else x)


@kernel
def linear_task(op: Any, step: Any, task: int, scratch: int, normalised_band: int) -> int:
    """Compute one panel for one band of rows, and return the band's index.

    The thread passes that index back as `normalised_band`. If its next task has the same band, the normalised rows in
    its scratch are reused.
    """
    band, panel = divmod(task, op.panels)
    rows = min(BAND, step.row_count - band * BAND)
    source, stride = op.source + band * BAND * op.source_stride, op.source_stride
    if op.norm:
        if band != normalised_band:
            for row in range(rows):
                normalised = scratch + SUMS_BYTES + row * stride
                for at in range(op.depth - PANEL, op.depth, LANES):
                    store(normalised, at, splat(0.0))
                normalise(normalised, source + row * stride, op.inputs, op.norm, op.norm_bias, op.eps)
        source = scratch + SUMS_BYTES
    weights, strip_stride = op.weights + panel * op.strip_bytes, op.panels * op.strip_bytes
    for first in range(0, rows, TILE_ROWS):
        count, left = min(TILE_ROWS, rows - first), source + first * stride
        if op.kind == INT8:
            times_int8(count, scratch, SUMS_STRIDE, left, stride, weights, strip_stride, op.depth)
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
