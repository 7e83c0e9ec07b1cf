"""Kernels for nucleus (top_p) sampling that take linear time, since they do not sort the tokens.

A weight is a probability scaled so that the largest is 1. The kernels have signatures, so that they are compiled on
import and never in the middle of a step.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Floats

NEGLIGIBLE = -60.0  # the floor for log-weights, since exp is slow where its result is subnormal
DIGIT_BITS = 10  # the bits of a float32 between 0 and 1 are three such digits
DIGITS = 1 << DIGIT_BITS


@numba.njit("float32[::1](float32[::1], float32, float32)", cache=True)
def log_weights(logits: Floats, peak: float, scale: float) -> Floats:
    """Return `(logits - peak) * scale`, clamped from below at NEGLIGIBLE."""
    scaled = np.empty_like(logits)
    for token in range(len(logits)):
        scaled[token] = max((logits[token] - peak) * scale, np.float32(NEGLIGIBLE))
    return scaled


@numba.njit("uint32[::1](float32[::1], float32)", cache=True)
def at_least(weights: Floats, floor: float) -> NDArray[np.uint32]:
    """Return the tokens whose weight is at least `floor`."""
    tokens, count = np.empty(len(weights), np.uint32), 0
    for token in range(len(weights)):
        tokens[np.uint64(count)] = token  # an unsigned index is not checked for a sign, and there is no branch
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
    for token in tokens:  # their keys are all the same
        passed += weights[token]
        if passed >= target:
            break
    return token, passed
