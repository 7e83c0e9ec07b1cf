"""A linear layer, with its norm before it and its bias, activation and residual after it, as one task per panel."""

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

BAND = 8 * TILE_ROWS  # rows of one task: enough to pay for fetching a panel, few enough to stay in the L2 cache
SUMS_STRIDE = 4 * PANEL
SUMS_BYTES = TILE_ROWS * SUMS_STRIDE
GELU_GAIN = 2 * math.sqrt(2 / math.pi)


@kernel
def normalise(target: int, source: int, count: int, weight: int, bias: int, eps: float) -> None:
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
    if op.bias:
        for at in range(0, PANEL, LANES):
            store(sums, at, load(sums, at) + load(op.bias, panel * PANEL + at))
    # A swiglu panel holds the gates of its columns, and then their values.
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
    """Gives the band of rows that the thread's scratch now holds normalised, for its next task to reuse."""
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
    weights, apart = op.weights + panel * op.strip_bytes, op.panels * op.strip_bytes
    for first in range(0, rows, TILE_ROWS):
        count, left = min(TILE_ROWS, rows - first), source + first * stride
        if op.kind == INT8:
            times_int8(count, scratch, SUMS_STRIDE, left, stride, weights, apart, op.depth)
        elif op.kind == BFLOAT16:
            times_bfloat16(count, scratch, SUMS_STRIDE, left, stride, weights, apart, op.depth)
        elif op.kind == FLOAT16:
            times_float16(count, scratch, SUMS_STRIDE, left, stride, weights, apart, op.depth)
        else:
            times_float32(count, scratch, SUMS_STRIDE, left, stride, weights, apart, op.depth)
        for row in range(count):
            target = op.target + (band * BAND + first + row) * op.target_stride
            finish_row(op, target, scratch + row * SUMS_STRIDE, panel)
    return band
