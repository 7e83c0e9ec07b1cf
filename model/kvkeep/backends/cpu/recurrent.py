"""Short convolutions and the gated delta rule.

Each task takes one session's tokens in order, for some channels or for one head. The arithmetic for a token is the same
whatever chunk it is in, which it would not be in a chunked scan.
"""

import math
from typing import Any

from numba import float32

from kvkeep.backends.cpu.elementwise import times_sigmoid
from kvkeep.backends.cpu.memory import get_float, get_int, kernel, prefetch
from kvkeep.backends.cpu.records import span_at, states_at
from kvkeep.backends.cpu.vectors import LANES, first_lanes, lane_sum, load, multiply_add, splat, store, store_before
from kvkeep.backends.layers import DELTA_NORM_EPS

CHANNELS = 256  # of a convolution, in one task. Its weights are [tasks, taps, CHANNELS], and its state has a tap less.
COLUMNS = (
    2 * LANES
)  # of a delta rule's matrix, updated together. A head's state is [runs of COLUMNS, key_dim, COLUMNS].
PREFETCH_BYTES = 2048


@kernel
def convolution_tasks(op: Any) -> int:
    """The number of tasks for one session."""
    return -(-op.outputs // CHANNELS)


@kernel
def convolve_task(op: Any, step: Any, task: int) -> None:
    session, part = divmod(task, convolution_tasks(op))
    rows, first, earlier = span_at(step.chunk_rows, session), part * CHANNELS, op.taps - 1
    weights, offset = op.weights + 4 * first * op.taps, op.state + 4 * first * earlier
    for row in range(rows.begin, rows.end):
        states = states_at(step.states, row)
        source, target = op.source + row * op.source_stride, op.target + row * op.target_stride
        for at in range(0, min(CHANNELS, op.outputs - first), LANES):
            # Going from the newest input to the oldest, each takes the place of the one before it.
            newer = first_lanes(load(source, first + at), op.outputs - first - at, 0.0)
            total = newer * load(weights, earlier * CHANNELS + at)
            for tap in range(earlier - 1, -1, -1):
                older = load(states.before + offset, tap * CHANNELS + at)
                store(states.after + offset, tap * CHANNELS + at, newer)
                total, newer = multiply_add(older, load(weights, tap * CHANNELS + at), total), older
            total = total + load(op.bias, first + at) if op.bias else total
            store_before(target, first + at, times_sigmoid(total, total) if op.activation else total, op.outputs)


@kernel
def dot(left: int, right: int, count: int) -> float:
    total = splat(0.0)
    for at in range(0, count, LANES):
        total = total + first_lanes(load(left, at) * load(right, at), count - at, 0.0)
    return lane_sum(total)


@kernel
def scale_to_length(target: int, source: int, count: int, length: float) -> None:
    gain = splat(length / math.sqrt(dot(source, source, count) + DELTA_NORM_EPS))
    for at in range(0, count, LANES):
        store_before(target, at, load(source, at) * gain, count)


@kernel
def decay_and_strength(op: Any, logits: int, head: int) -> tuple[float, float]:
    logit = float(get_float(logits, op.heads + head) + get_float(op.bias, head))
    softplus = max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))
    strength = 1 / (1 + math.exp(-float(get_float(logits, head))))
    return float32(math.exp(-get_float(op.weights, head) * softplus)), float32(strength)


@kernel
def look_up(state: int, query: int, key: int, count: int) -> tuple[Any, Any, Any, Any]:
    """Return query @ state and key @ state for one run of columns, each as its two halves."""
    query_low = query_high = key_low = key_high = splat(0.0)
    for channel in range(count):
        prefetch(state + 4 * channel * COLUMNS + PREFETCH_BYTES)
        prefetch(state + 4 * channel * COLUMNS + PREFETCH_BYTES + 64)
        low, high = load(state, channel * COLUMNS), load(state, channel * COLUMNS + LANES)
        factor = splat(get_float(query, channel))
        query_low, query_high = multiply_add(low, factor, query_low), multiply_add(high, factor, query_high)
        factor = splat(get_float(key, channel))
        key_low, key_high = multiply_add(low, factor, key_low), multiply_add(high, factor, key_high)
    return query_low, query_high, key_low, key_high


@kernel
def update(after: int, before: int, decay: Any, key: int, count: int, low: Any, high: Any) -> None:
    """Decay one run of columns, and add the outer product of the key and the change, whose halves are given."""
    for channel in range(count):
        at, factor = channel * COLUMNS, splat(get_float(key, channel))
        store(after, at, multiply_add(low, factor, load(before, at) * decay))
        store(after, at + LANES, multiply_add(high, factor, load(before, at + LANES) * decay))


@kernel
def delta_rule_task(op: Any, step: Any, task: int, scratch: int) -> None:
    """Run one head. The state is read once: query @ new state is found from query @ old state and the change."""
    session, head = divmod(task, op.heads)
    rows, size, width = span_at(step.chunk_rows, session), op.key_dim, op.value_dim
    query, key, key_head = scratch, scratch + 4 * size, get_int(op.key_head_of, head)
    for row in range(rows.begin, rows.end):
        source, states = op.source + row * op.source_stride, states_at(step.states, row)
        scale_to_length(query, source + 4 * key_head * size, size, 1 / math.sqrt(size))
        scale_to_length(key, source + 4 * (op.key_heads + key_head) * size, size, 1.0)
        values = source + 4 * (2 * op.key_heads * size + head * width)
        target = op.target + row * op.target_stride + 4 * head * width
        rates = decay_and_strength(op, op.other + row * op.other_stride, head)
        decay, strength, overlap = splat(rates[0]), splat(rates[1]), splat(dot(query, key, size))
        for at in range(0, width, COLUMNS):
            offset = op.state + 4 * size * (head * (width + -width % COLUMNS) + at)
            query_low, query_high, key_low, key_high = look_up(states.before + offset, query, key, size)
            low = strength * (first_lanes(load(values, at), width - at, 0.0) - decay * key_low)
            high = strength * (first_lanes(load(values, at + LANES), width - at - LANES, 0.0) - decay * key_high)
            update(states.after + offset, states.before + offset, decay, key, size, low, high)
            store_before(target, at, multiply_add(overlap, low, decay * query_low), width)
            store_before(target, at + LANES, multiply_add(overlap, high, decay * query_high), width)
