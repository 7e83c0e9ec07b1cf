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
    sliding_window: int | None = None  # the model's own, if any of its layers has one

    @property
    def longest_distance(self) -> int:
        """The furthest back that every layer was trained to attend."""
        return min(self.context, self.sliding_window or self.context)

    @property
    def cache_heads(self) -> int:
        """The KV heads of all layers. Caches number them layer by layer, and each keeps entries of its own."""
        return self.layers * self.kv_heads

    def rotations(self, positions: NDArray[np.int64]) -> NDArray[np.complex64]:
        """The complex factors [..., head_dim / 2] that rotate a key or query to each rotary position."""
        return np.exp(1j * (positions[..., None] * self.frequencies)).astype(np.complex64)
