"""Confidence intervals."""

from dataclasses import dataclass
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

    def __str__(self) -> str:
        return f"{self.mean:+.4f} ± {self.high - self.mean:.4f}"


def student_quantile(freedom: int) -> float:
    """The t that |T| stays within. With T = sqrt(freedom) * tan(a), the density of a is cos(a) ** (freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    area = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * area[-1], area, edges[1:])))
