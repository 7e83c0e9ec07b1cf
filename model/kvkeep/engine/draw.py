"""Draws a token from one row of logits. The random numbers depend only on the seed and the position."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from kvkeep.backends.base import Floats
from kvkeep.engine.nucleus import NEGLIGIBLE, at_least, draw_by_rank, reach, weights_of

GREEDY_BELOW = 1e-5
BLOCK = 256
LEAST_WEIGHT = math.exp(NEGLIGIBLE + 1)  # just above that of a banned token


@dataclass(frozen=True)
class Filters:
    """The settings for sampling a token. The temperature applies first, and then the filters in their fields' order."""

    temperature: float = 0.0
    top_n_sigma: float = 0.0  # 0 or less: no limit
    min_p: float = 0.0
    top_k: int = 0  # 0 or less: no limit
    top_p: float = 1.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int = 0


def likeliest(logits: Floats, count: int) -> list[int]:
    """Return the top `count` tokens, best first. Ties go to the lower token id, as in greedy sampling."""
    count, rows = min(count, len(logits)), len(logits) // BLOCK
    # The columns' largest logits are few, and the top `count` of those give a floor for the top `count` of all.
    peaks = logits[: rows * BLOCK].reshape(rows, BLOCK).max(0) if rows and count <= BLOCK else logits
    candidates = at_least(np.ascontiguousarray(logits, np.float32), float(np.partition(peaks, -count)[-count]))
    return candidates[np.argsort(-logits[candidates], kind="stable")][:count].tolist()


def draw(logits: Floats, filters: Filters, position: int) -> int:
    """Sample the token for this position. If the largest logit is not finite, return that logit's token."""
    best = int(logits.argmax())
    if filters.temperature < GREEDY_BELOW or not math.isfinite(peak := float(logits[best])):
        return best
    top = likeliest(logits, filters.top_k) if 0 < filters.top_k < len(logits) else None
    kept = np.ascontiguousarray(logits if top is None else logits[top], np.float32)
    weights = weights_of(kept, peak, 1 / filters.temperature)
    if filters.top_n_sigma > 0:
        weights *= kept >= peak - filters.top_n_sigma * float(logits[np.isfinite(logits)].std(dtype=np.float64))
    if filters.min_p > 0:
        weights *= weights >= filters.min_p
    index = _draw_index(weights, filters, position, by_rank=top is not None or filters.top_p < 1)
    return index if top is None else top[index]


def _draw_index(weights: Floats, filters: Filters, position: int, by_rank: bool) -> int:
    """Apply top_p, typical_p and XTC to the weights, and return the index of a token sampled from those left.

    With `by_rank`, the random number is mapped onto the tokens in order of weight, rather than of index.
    """
    uniform = _uniform(f"{filters.seed} {position}")
    excludes_top = filters.xtc_probability > 0 and _uniform(f"{filters.seed} {position} xtc") < filters.xtc_probability
    is_last_filter = filters.typical_p >= 1 and not excludes_top
    if by_rank:
        last, drawn = draw_by_rank(weights, filters.top_p, uniform)
        if is_last_filter:
            return int(drawn)
        _keep_up_to(last, weights, weights)
    if not is_last_filter:
        weights *= weights > LEAST_WEIGHT  # or a banned token could be all that these two leave
    if filters.typical_p < 1:
        _keep_typical(weights, filters.typical_p)
    if excludes_top:
        _exclude_top_choices(weights, filters.xtc_threshold)
    return _pick_by_blocks(weights, uniform)


def _keep_up_to(last: int, keys: Floats, weights: Floats) -> None:
    """Zero the weights of the tokens that come after `last` in the order of `reach`."""
    weights[:last] *= keys[:last] >= keys[last]
    weights[last + 1 :] *= keys[last + 1 :] > keys[last]


def _keep_typical(weights: Floats, mass: float) -> None:
    """Keep the tokens whose surprisal is nearest to the entropy, as many as make up `mass`. Zero the other weights."""
    logs, total = np.log(np.maximum(weights, LEAST_WEIGHT)), float(weights.sum())
    # A token's surprisal differs from the entropy by as much as its log-weight does from the expected one.
    nearness = 1 / (1 + np.abs(logs - float((weights * logs).sum()) / total))
    last, _ = reach(nearness, weights, at_least(weights, LEAST_WEIGHT), mass * total)
    _keep_up_to(last, nearness, weights)


def _exclude_top_choices(weights: Floats, threshold: float) -> None:
    """Apply XTC: drop every token with a probability of `threshold` or more, except the least likely of them."""
    likely = at_least(weights, max(threshold * float(weights.sum()), LEAST_WEIGHT))
    weights[likely[np.argsort(-weights[likely], kind="stable")][:-1]] = 0


def _uniform(key: str) -> float:
    """Return a number in [0, 1) that looks random, and depends only on the key."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / 2**48


def _pick_by_blocks(weights: Floats, uniform: float) -> int:
    """Return the index at which the weights' running sum passes the share `uniform` of their total.

    This finds the block first and then the index in it, since a running sum over a whole vocabulary is slow.
    """
    sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
    block = int(sums.searchsorted(uniform * sums[-1], "right"))
    before = sums[block - 1] if block else 0.0
    rest = (uniform * sums[-1] - before) / (sums[block] - before)
    return block * BLOCK + _pick(weights[block * BLOCK :][:BLOCK], rest)


def _pick(weights: Floats, uniform: float) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted(min(uniform, 1 - 1e-12) * sums[-1], "right"))
