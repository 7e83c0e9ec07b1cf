"""Confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
Samples = NDArray[np.float64]


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Samples, weights: Samples | None = None) -> Self:
        """Student's interval for the mean. Give it paired differences, so that a text's own difficulty cancels."""
        mean = float(np.average(samples, weights=weights))
        margin = student_quantile(len(samples) - 1) * float(samples.std(ddof=1)) / len(samples) ** 0.5
        return cls(mean, mean - margin, mean + margin)

    @classmethod
    def of_scores(cls, groups: Sequence[Samples]) -> Self:
        """The interval for the mean of the groups' means, where each sample is a score from 0 to 1."""
        return cls._of_bounded(groups, [0, 0, 1, 1])

    @classmethod
    def of_score_gaps(cls, groups: Sequence[Samples]) -> Self:
        """The same, where each sample is the difference between two scores for one question."""
        return cls._of_bounded(groups, [-1, 1])

    @classmethod
    def _of_bounded(cls, groups: Sequence[Samples], extremes: Sequence[float]) -> Self:
        """A normal interval, after the groups have shared a few made-up samples at the `extremes` of the range.

        A few questions are often all right or all wrong, and Student's interval would then have no width.
        """
        means, variances = [], []
        for group in groups:
            samples = np.concatenate((group, extremes))
            weights = np.concatenate((np.ones(len(group)), np.full(len(extremes), 1 / len(groups))))
            means.append(np.average(samples, weights=weights))
            variances.append(np.average((samples - means[-1]) ** 2, weights=weights) / (weights.sum() - 1))
        mean, centre = float(np.mean([group.mean() for group in groups])), float(np.mean(means))
        margin = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * float(np.sum(variances)) ** 0.5 / len(groups)
        low, high = max(min(extremes), centre - margin), min(max(extremes), centre + margin)
        return cls(mean, min(mean, low), max(mean, high))

    def __str__(self) -> str:
        return f"{self.mean:+.4f} ± {self.high - self.mean:.4f}"


def student_quantile(freedom: int) -> float:
    """The t that |T| stays within. With T = sqrt(freedom) * tan(a), the density of a is cos(a) ** (freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    area = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * area[-1], area, edges[1:])))
