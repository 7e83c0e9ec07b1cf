"""Short convolutions and the gated delta rule.

Each task takes one session's tokens in order, for some channels or for one head. The arithmetic for a token is the same
whatever chunk it is in, which it would not be in a chunked scan.
"""

import math
from typing import Any

from numba import float32

from kvkeep.backends.cpu.elementwise import times_sigmoid
from kvkeep.backends.cpu.memory import get_float, get_int, kernel, prefetch, set_float
from kvkeep.backends.cpu.records import span_at, states_at
from kvkeep.backends.cpu.vectors import LANES, first_lanes, lane_sum, load, multiply_add, splat, store, store_before
from kvkeep.backends.layers import DELTA_NORM_EPS

CHANNELS = 256  # of a convolution, in one task. Its weights are [tasks, taps, CHANNELS], and its state has a tap less.
# A delta rule updates this many columns of its matrix together. A head's state is [runs of COLUMNS, key_dim, COLUMNS].
COLUMNS = 2 * LANES
TOKENS = 16  # that pass over one run of columns before the next, while that run stays in the L1 cache
# A token is prepared as its query, its key, and then these three numbers.
DECAY, STRENGTH, OVERLAP = range(3)
PREFETCH_BYTES, PREFETCH_ROWS = 2048, 3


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
            prefetch(source + PREFETCH_ROWS * op.source_stride + 4 * (first + at))
            prefetch(target + PREFETCH_ROWS * op.target_stride + 4 * (first + at))
            # Going from the newest input to the oldest, each takes the place of the one before it.
            newer = first_lanes(load(source, first + at), op.outputs - first - at, 0.0)
            total = newer * load(weights, earlier * CHANNELS + at)
            for tap in range(earlier - 1, -1, -1):
                prefetch(states.before + offset + 4 * ((earlier + tap) * CHANNELS + at))  # the next task's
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
def update_and_look_up(
    after: int, before: int, token: int, following: int, count: int, low: Any, high: Any
) -> tuple[Any, Any, Any, Any]:
    """Decay one run of columns, and add the outer product of a token's key and its change, whose halves are given.

    Returns what `look_up` would give for the `following` token, so that each token passes over the state only once.
    """
    query_low = query_high = key_low = key_high = splat(0.0)
    decay = splat(get_float(token, 2 * count + DECAY))
    for channel in range(count):
        at, factor = channel * COLUMNS, splat(get_float(token, count + channel))
        prefetch(before + 4 * (count * COLUMNS + at // 2) + PREFETCH_BYTES)  # half of the next run
        new_low = multiply_add(low, factor, load(before, at) * decay)
        new_high = multiply_add(high, factor, load(before, at + LANES) * decay)
        store(after, at, new_low)
        store(after, at + LANES, new_high)
        factor = splat(get_float(following, channel))
        query_low, query_high = multiply_add(new_low, factor, query_low), multiply_add(new_high, factor, query_high)
        factor = splat(get_float(following, count + channel))
        key_low, key_high = multiply_add(new_low, factor, key_low), multiply_add(new_high, factor, key_high)
    return query_low, query_high, key_low, key_high


@kernel
def prepared_at(op: Any, scratch: int, index: int) -> int:
    return scratch + 4 * index * (2 * op.key_dim + LANES)


@kernel
def prepare_token(op: Any, row: int, head: int, token: int) -> None:
    source, size, key_head = op.source + row * op.source_stride, op.key_dim, get_int(op.key_head_of, head)
    query, key = source + 4 * key_head * size, source + 4 * (op.key_heads + key_head) * size
    for at in range(0, 4 * size, 64):
        prefetch(query + PREFETCH_ROWS * op.source_stride + at)
        prefetch(key + PREFETCH_ROWS * op.source_stride + at)
    scale_to_length(token, query, size, 1 / math.sqrt(size))
    scale_to_length(token + 4 * size, key, size, 1.0)
    decay, strength = decay_and_strength(op, op.other + row * op.other_stride, head)
    set_float(token, 2 * size + DECAY, decay)
    set_float(token, 2 * size + STRENGTH, strength)
    set_float(token, 2 * size + OVERLAP, dot(token, token + 4 * size, size))


@kernel
def scan_columns(op: Any, step: Any, first: int, count: int, head: int, at: int, scratch: int) -> None:
    """Take `count` prepared tokens from row `first` on through the head's run of columns that begins at `at`.

    A token's output, query @ new state, is found from query @ old state and the change.
    """
    size, width = op.key_dim, op.value_dim
    offset = op.state + 4 * size * (head * (width + -width % COLUMNS) + at)
    found = look_up(states_at(step.states, first).before + offset, scratch, scratch + 4 * size, size)
    for index in range(count):
        row, token, (query_low, query_high, key_low, key_high) = first + index, prepared_at(op, scratch, index), found
        values = op.source + row * op.source_stride + 4 * (2 * op.key_heads * size + head * width)
        target, states = op.target + row * op.target_stride + 4 * head * width, states_at(step.states, row)
        for ahead in (values + op.source_stride, target + op.target_stride):
            prefetch(ahead + 4 * at)
            prefetch(ahead + 4 * (at + LANES))
        decay, strength = splat(get_float(token, 2 * size + DECAY)), splat(get_float(token, 2 * size + STRENGTH))
        overlap = splat(get_float(token, 2 * size + OVERLAP))
        low = strength * (first_lanes(load(values, at), width - at, 0.0) - decay * key_low)
        high = strength * (first_lanes(load(values, at + LANES), width - at - LANES, 0.0) - decay * key_high)
        store_before(target, at, multiply_add(overlap, low, decay * query_low), width)
        store_before(target, at + LANES, multiply_add(overlap, high, decay * query_high), width)
        following = prepared_at(op, scratch, min(index + 1, count - 1))  # the last token's look-up is not used
        found = update_and_look_up(states.after + offset, states.before + offset, token, following, size, low, high)


@kernel
def delta_rule_task(op: Any, step: Any, task: int, scratch: int) -> None:
    """Run one head over one session's tokens."""
    session, head = divmod(task, op.heads)
    rows = span_at(step.chunk_rows, session)
    for first in range(rows.begin, rows.end, TOKENS):
        count = min(TOKENS, rows.end - first)
        for index in range(count):
            prepare_token(op, first + index, head, prepared_at(op, scratch, index))
        for at in range(0, op.value_dim, COLUMNS):
            scan_columns(op, step, first, count, head, at, scratch)
