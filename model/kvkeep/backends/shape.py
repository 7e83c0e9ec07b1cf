"""The sizes of a model that caches and backends need."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Rotary:
    """How a layer rotates its queries and keys. A pair of channels with the frequency 0 is not rotated."""

    frequencies: NDArray[np.float64]  # [head_dim / 2] radians per position
    gains: NDArray[np.float64] | None = None  # [head_dim / 2] if the rotation also scales each pair

    def rotations(self, positions: NDArray[np.int64]) -> NDArray[np.complex64]:
        """The complex factors [..., head_dim / 2] that rotate a key or query to each rotary position."""
        turns = np.exp(1j * (positions[..., None] * self.frequencies))
        return (turns if self.gains is None else turns * self.gains).astype(np.complex64)


@dataclass(frozen=True, eq=False)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    rotaries: tuple[Rotary, ...]  # for each layer; equal ones are the same object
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
