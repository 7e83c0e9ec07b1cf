"""The sizes of a model that caches and backends need."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    # [head_dim / 2] radians per position. All zero where positions are learned, so that rotating changes nothing.
    frequencies: NDArray[np.float64]
    learned_positions: bool = False

    def rotations(self, ordinals: NDArray[np.int64]) -> NDArray[np.complex128]:
        """[..., head_dim / 2] unit numbers. Angles are float64, which stays precise for billions of positions."""
        return np.exp(1j * (ordinals[..., None] * self.frequencies))
