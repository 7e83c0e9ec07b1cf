"""Samples a token from one row of logits. The random draw depends only on the seed and the position."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvkeep.backends.base import Floats

GREEDY_BELOW = 1e-5
BLOCK = 256
NEGLIGIBLE = -60.0  # the floor for log-weights, since exp is slow where its result is subnormal


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 or less: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


def log_normaliser(logits: Floats) -> float:
    """Return the log-sum-exp of the logits. A token's logprob is its logit minus this."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(np.maximum(logits - peak, NEGLIGIBLE)).sum()))


def likeliest(logits: Floats, count: int) -> list[int]:
    """Return the top `count` tokens, best first. Ties go to the lower token id, as in greedy sampling."""
    count = min(count, len(logits))
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return candidates[np.argsort(-logits[candidates], kind="stable")][:count].tolist()


class Sampler:
    """Samples the tokens of one turn.

    As at OpenAI, the presence and frequency penalties count only this turn's tokens. As in transformers, the repetition
    penalty counts the stream before them too: here its newest `limit` tokens, so that it does not grow for ever.
    """

    def __init__(self, sampling: Sampling, stream: Sequence[int] = (), limit: int | None = None) -> None:
        self._settings, self._counts = sampling, Counter[int]()
        self._penalises = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        earlier = stream[-(limit or 0) :] if sampling.repetition_penalty != 1 else ()
        self._earlier = np.unique(np.asarray(earlier, np.int64))

    def sample(self, logits: Floats, position: int) -> int:
        settings = self._settings
        if self._penalises or settings.logit_bias:
            logits = self._adjusted(logits)
        token = int(logits.argmax())
        if settings.temperature >= GREEDY_BELOW:
            with np.errstate(over="ignore"):
                weights = (logits - logits[token]) * np.float32(1 / settings.temperature)
            np.exp(np.maximum(weights, NEGLIGIBLE, out=weights), out=weights)
            digest = hashlib.blake2b(f"{settings.seed} {position}".encode(), digest_size=6).digest()
            token = self._draw(logits, weights, int.from_bytes(digest) / 2**48)
        if self._penalises:
            self._counts[token] += 1
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        """Return a copy of the logits with the logit bias and the penalties applied."""
        settings, logits = self._settings, logits.copy()
        logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
        tokens, counts = np.array(list(self._counts), np.int64), np.array(list(self._counts.values()))
        repeated = np.concatenate((self._earlier[self._earlier < len(logits)], tokens))
        ratio = settings.repetition_penalty
        logits[repeated] = np.where(logits[repeated] > 0, logits[repeated] / ratio, logits[repeated] * ratio)
        logits[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts
        return logits

    def _draw(self, logits: Floats, weights: Floats, uniform: float) -> int:
        """Filter the tokens, and draw one with the random number `uniform`, which is in [0, 1).

        `weights` are probabilities scaled so that the largest is 1. As in vLLM, min_p applies first, then top_k, then
        top_p.
        """
        settings = self._settings
        if settings.min_p > 0:
            weights[weights < settings.min_p] = 0
        if 0 < settings.top_k < len(weights):
            tokens = np.array(likeliest(logits, settings.top_k))
            total = weights[tokens].sum()
        elif settings.top_p < 1:
            # The tokens below this floor cannot add up to the share that top_p cuts off, so they need no sorting.
            total = weights.sum()
            tokens = np.flatnonzero(weights >= min(1, (1 - settings.top_p) * total / len(weights)))
            tokens = tokens[np.argsort(-weights[tokens])]
        else:
            sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
            block = int(sums.searchsorted(uniform * sums[-1], "right"))
            before = sums[block - 1] if block else 0.0
            rest = (uniform * sums[-1] - before) / (sums[block] - before)
            return block * BLOCK + _pick(weights[block * BLOCK :][:BLOCK], rest)
        enough = weights[tokens].cumsum(dtype=np.float64).searchsorted(settings.top_p * float(total)) + 1
        return int(tokens[_pick(weights[tokens[:enough]], uniform)])


def _pick(weights: Floats, uniform: float) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted(min(uniform, 1 - 1e-12) * sums[-1], "right"))
