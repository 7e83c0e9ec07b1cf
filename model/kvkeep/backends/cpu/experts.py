"""Routes tokens to experts, and sums the experts' outputs. The products between the two are `linear.py`'s.

Token t's choices are numbered from t * op.choices on, best first. Each has a row of its own in the experts' outputs.
"""

import math
from typing import Any

from kvkeep.backends.cpu.linear import band_size
from kvkeep.backends.cpu.memory import get_float, get_int, kernel, set_float, set_int, zero_bytes
from kvkeep.backends.cpu.records import band_at, choice_at, choice_row, token_count
from kvkeep.backends.cpu.vectors import LANES, load, multiply_add, splat, store_before


@kernel
def score_experts(op: Any, logits: int, scores: int) -> None:
    peak, total = -math.inf, 0.0
    for expert in range(op.inputs):
        peak = max(peak, get_float(logits, expert))
    for expert in range(op.inputs):
        logit = float(get_float(logits, expert))
        score = 1 / (1 + math.exp(-logit)) if op.is_sigmoid else math.exp(logit - peak)
        set_float(scores, expert, score)
        total += score
    if not op.is_sigmoid:
        for expert in range(op.inputs):
            set_float(scores, expert, get_float(scores, expert) / total)


@kernel
def choose_task(op: Any, step: Any, token: int, scratch: int) -> None:
    """Choose one token's experts from its `op.inputs` logits. Of equal ones, the first is chosen."""
    scores, ranks, total = scratch, scratch + 4 * op.inputs, 1e-30
    score_experts(op, op.source + token * op.source_stride, scores)
    for expert in range(op.inputs):
        set_float(ranks, expert, get_float(scores, expert) + (get_float(op.bias, expert) if op.bias else 0))
    choices = range(token * op.choices, (token + 1) * op.choices)
    for index in choices:
        best = 0
        for expert in range(op.inputs):
            if get_float(ranks, expert) > get_float(ranks, best):
                best = expert
        set_float(ranks, best, -math.inf)
        choice_at(step.choices, index).expert = best
        total += get_float(scores, best)
    for index in choices:
        choice = choice_at(step.choices, index)
        gain = get_float(op.gains, choice.expert) if op.gains else 1.0
        choice.share = gain * get_float(scores, choice.expert) / (total if op.is_normalised else 1.0)


@kernel
def sort_task(op: Any, step: Any, scratch: int) -> None:
    """Sort all choices by expert, with a counting sort, and cut each expert's into bands."""
    choices, places, first, bands = token_count(op, step) * op.choices, scratch, 0, 0
    zero_bytes(places, 8 * op.inputs)
    for index in range(choices):
        expert = choice_at(step.choices, choice_row(op, step, index)).expert
        set_int(places, expert, get_int(places, expert) + 1)
    for expert in range(op.inputs):
        end = first + get_int(places, expert)
        set_int(places, expert, first)
        size = band_size(end - first)
        for start in range(first, end, size):
            band = band_at(step.bands, bands)
            band.matrix, band.first, band.rows = expert, start, min(size, end - start)
            bands += 1
        first = end
    for index in range(choices):
        row = choice_row(op, step, index)
        expert = choice_at(step.choices, row).expert
        set_int(step.sorted_choices, get_int(places, expert), row)
        set_int(places, expert, get_int(places, expert) + 1)
    set_int(op.band_count, 0, bands)


@kernel
def combine_task(op: Any, step: Any, token: int) -> None:
    """Sum one token's experts in the order of its choices, which no batch changes."""
    target = op.target + token * op.target_stride
    for at in range(0, op.outputs, LANES):
        total = splat(0.0)
        for index in range(token * op.choices, (token + 1) * op.choices):
            share = splat(choice_at(step.choices, index).share)
            total = multiply_add(load(op.source + index * op.source_stride, at), share, total)
        store_before(target, at, total + load(target, at) if op.accumulate else total, op.outputs)
