"""Norms and activations: as parts of other kernels, and as operations that take one row in each task."""

import math
from typing import Any

from kvkeep.backends.cpu.memory import kernel
from kvkeep.backends.cpu.records import BILINEAR, CLAMPED_SWIGLU, GEGLU, GELU, GLU, SOFTCAP, SWIGLU
from kvkeep.backends.cpu.vectors import LANES, exp, first_lanes, lane_sum, larger, load, splat, store_before
from kvkeep.backends.layers import CLAMPED_SWIGLU_SLOPE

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
def times_sigmoid(x: Any, logits: Any) -> Any:
    return x / (splat(1.0) + exp(splat(0.0) - logits))


@kernel
def gelu(x: Any) -> Any:
    return times_sigmoid(x, splat(GELU_GAIN) * (x + splat(0.044715) * x * x * x))


@kernel
def at_most(x: Any, limit: float) -> Any:
    return splat(0.0) - larger(splat(-limit), splat(0.0) - x)


@kernel
def activate(op: Any, x: Any, values: Any) -> Any:
    """Apply the operation's activation to a vector. Only a gate uses `values`."""
    if op.activation == SWIGLU:
        return times_sigmoid(x, x) * values
    if op.activation == GEGLU:
        return gelu(x) * values
    if op.activation == GLU:
        return times_sigmoid(values, x)
    if op.activation == BILINEAR:
        return x * values
    if op.activation == CLAMPED_SWIGLU:
        x, values = at_most(x, op.limit), at_most(larger(splat(-op.limit), values), op.limit)
        return times_sigmoid(x, splat(CLAMPED_SWIGLU_SLOPE) * x) * (values + splat(1.0))
    if op.activation == SOFTCAP:  # tanh(x) = 2 * sigmoid(2 * x) - 1
        return times_sigmoid(splat(2 * op.limit), x * splat(2 / op.limit)) - splat(op.limit)
    return gelu(x) if op.activation == GELU else x


@kernel
def gate_task(op: Any, row: int) -> None:
    gates, values = op.source + row * op.source_stride, op.other + row * op.other_stride
    for at in range(0, op.outputs, LANES):
        store_before(
            op.target + row * op.target_stride, at, activate(op, load(gates, at), load(values, at)), op.outputs
        )


@kernel
def normalise_task(op: Any, row: int, scratch: int) -> None:
    """Compute one row of `Backend.norm`. The norm has `op.depth` columns."""
    source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
    if op.norm:
        for first in range(0, op.outputs, op.depth):
            normalise(scratch + 4 * first, source + 4 * first, op.depth, op.norm, op.norm_bias, op.eps)
        source = scratch
    for at in range(0, op.outputs, LANES):
        x = load(source, at) + load(target, at) if op.accumulate else load(source, at)
        store_before(target, at, x * splat(op.scale), op.outputs)
