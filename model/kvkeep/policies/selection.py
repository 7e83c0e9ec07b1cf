"""Chooses the entries that stay, from a policy's scores and shares. Every scored policy uses this.

Arrays of size `total` list the entries head by head, and within a head oldest first.
"""

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers

Mask = NDArray[np.bool_]
SMALLEST_SHARE = 1e-9  # of the largest. A head with no share gets only what the others cannot hold.


def apportion(total: int, shares: NDArray[np.floating], fewest: Integers, most: Integers) -> Integers:
    """Divide `total` entries among the heads in proportion to `shares`, as far as each head's bounds allow.

    Each head gets `level * share`, clipped to its bounds, at the one level where that adds up to the total.
    """
    shares = np.maximum(shares.astype(np.float64) / (shares.max() or 1), SMALLEST_SHARE)
    # The sum is linear between the levels at which a head reaches a bound, so find the two around the total.
    levels = np.sort(np.concatenate((fewest / shares, most / shares)))
    low, high = 0, len(levels) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if np.clip(levels[middle] * shares, fewest, most).sum() < total else (low, middle)
    below, above = (np.clip(levels[index] * shares, fewest, most) for index in (low, high))
    exact = below + (above - below) * (total - below.sum()) / ((above - below).sum() or 1)
    counts = np.clip(exact.astype(np.int64), fewest, most)
    # The largest remainders are rounded up.
    order = np.argsort(np.where(counts < most, counts - exact, np.inf), kind="stable")
    counts[order[: total - counts.sum()]] += 1
    return counts


def select(scores: NDArray[np.float32], protected: Mask, held: Integers, keep: Integers) -> Mask:
    """Choose the best `keep[head]` of each head's `held[head]` entries. The other arrays are [total]."""
    ranks = _ranks(scores, protected)
    lowest_kept = [
        np.partition(ranks[end - count : end], -wanted)[-wanted] if wanted else np.iinfo(np.int64).max
        for end, count, wanted in zip(held.cumsum().tolist(), held.tolist(), keep.tolist(), strict=True)
    ]
    return ranks >= np.repeat(lowest_kept, held)


def _ranks(scores: NDArray[np.float32], protected: Mask) -> Integers:
    """Integers that order a head's entries: the protected first, then by score, and of equal scores the newer.

    Comparing one integer is many times faster than comparing three keys.
    """
    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0 into +0
    rising = np.where(bits < 0, ~bits, bits + (1 << 31))
    return protected.astype(np.int64) << 62 | rising << 30 | np.arange(len(scores))
