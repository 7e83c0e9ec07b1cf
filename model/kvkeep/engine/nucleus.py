"""Kernels for nucleus (top_p) sampling that take linear time, since they do not sort the tokens.

A weight is a probability scaled so that the largest is 1. The kernels have signatures, so that they are compiled on
import and never in the middle of a step.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from kvkeep.backends.base import Floats
from kvkeep.backends.cpu.memory import FLOAT, I64, INT, primitive
from kvkeep.backends.cpu.vectors import LANES, VECTOR, emit_splat, exp, lane_sum, load, splat, store

NEGLIGIBLE = -60.0  # the floor that `exp` gives to log-weights, since it is slow where its result is subnormal
RUN = 4 * LANES  # weights that are looked at together, with one bit of an integer for each
DIGIT_BITS = 10  # the bits of a float32 between 0 and 1 are three such digits
DIGITS = 1 << DIGIT_BITS


@primitive(INT, VECTOR, FLOAT)
def _lanes_at_least(b: Any, values: Any, floor: Any) -> Any:
    """Give a bit for each lane, which is set if the lane is at least `floor`."""
    return b.zext(b.bitcast(b.fcmp_ordered(">=", values, emit_splat(b, floor)), ir.IntType(LANES)), I64)


@primitive(INT, INT)
def _lowest_bit(b: Any, bits: Any) -> Any:
    return b.cttz(bits, ir.IntType(1)(1))


@numba.njit("float32[::1](float32[::1], float32, float32)", cache=True)
def weights_of(logits: Floats, peak: float, scale: float) -> Floats:
    """Return `exp((logits - peak) * scale)`, with the exponent clamped from below at NEGLIGIBLE."""
    count, whole = len(logits), len(logits) - len(logits) % LANES
    weights = np.empty(whole + LANES, np.float32)
    for token in range(whole, len(weights)):  # a last vector that is not whole cannot be loaded from the logits
        weights[token] = logits[min(token, count - 1)]
    for at in range(0, count, LANES):
        source = logits.ctypes.data if at < whole else weights.ctypes.data
        store(weights.ctypes.data, at, exp((load(source, at) - splat(peak)) * splat(scale)))
    return weights[:count]


@numba.njit("float64(float32[::1])", cache=True)
def total_of(weights: Floats) -> float:
    total, whole = 0.0, len(weights) - len(weights) % RUN
    for first in range(0, whole, RUN):
        part = splat(0.0)
        for at in range(first, first + RUN, LANES):
            part = part + load(weights.ctypes.data, at)
        total += lane_sum(part)
    for token in range(whole, len(weights)):
        total += weights[token]
    return total


@numba.njit("uint32[::1](float32[::1], float32)", cache=True)
def at_least(weights: Floats, floor: float) -> NDArray[np.uint32]:
    """Return the tokens whose weight is at least `floor`."""
    tokens, count, whole = np.empty(len(weights), np.uint32), 0, len(weights) - len(weights) % RUN
    for first in range(0, whole, RUN):
        bits = 0
        for at in range(0, RUN, LANES):
            bits |= _lanes_at_least(load(weights.ctypes.data, first + at), floor) << at
        while bits:
            tokens[np.uint64(count)] = first + _lowest_bit(bits)  # an unsigned index is not checked for a sign
            count, bits = count + 1, bits & (bits - 1)
    for token in range(whole, len(weights)):
        tokens[count] = token
        count += weights[token] >= floor
    return tokens[:count]


@numba.njit("Tuple((int64, float64))(float32[::1], float32[::1], uint32[::1], float64)", cache=True)
def reach(keys: Floats, weights: Floats, tokens: NDArray[np.uint32], target: float) -> tuple[int, float]:
    """Add up the tokens' weights, largest key first. Return the token at which that reaches `target`, and the sum.

    Keys are between 0 and 1. Ties go to the token that is listed first. If the sum never gets there, the token
    is the last that has any weight.

    This is a radix select. Positive floats sort as their bits do, so each round sums the weights by one digit of
    their keys' bits, and keeps only the tokens with the digit at which the target is reached.
    """
    bits, passed = keys.view(np.uint32), 0.0
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        sums = np.zeros(DIGITS)
        for token in tokens:
            sums[np.uint64((bits[token] >> shift) % DIGITS)] += weights[token]
        chosen = -1
        for digit in range(DIGITS - 1, -1, -1):
            if sums[digit] > 0:
                passed += sums[chosen] if chosen >= 0 else 0.0
                chosen = digit
                if passed + sums[digit] >= target:
                    break
        kept, count = np.empty_like(tokens), 0
        for token in tokens:
            if (bits[token] >> shift) % DIGITS == chosen:
                kept[count] = token
                count += 1
        tokens = kept[:count]
        if count == 1:
            break
    for token in tokens:  # their keys are all the same
        passed += weights[token]
        if passed >= target:
            break
    return token, passed


@numba.njit("UniTuple(int64, 2)(float32[::1], float64, float64)", cache=True)
def draw_by_rank(weights: Floats, top_p: float, uniform: float) -> tuple[int, int]:
    """Return the last token of the nucleus, and the token that lies the share `uniform` of the way through it."""
    total = total_of(weights)
    # The tokens below this floor cannot add up to the share that top_p cuts off.
    candidates = at_least(weights, min(1.0, (1 - top_p) * total / len(weights)))
    last, nucleus_total = reach(weights, weights, candidates, top_p * total)
    return last, reach(weights, weights, candidates, uniform * nucleus_total)[0]
