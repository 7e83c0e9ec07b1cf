"""The sizes of a model that caches and backends need."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Rotary attention depends only on distances. So once a window is full, all its rotary positions are shifted back after
# every so many tokens, and a small table of rotations serves a stream of any length.
SHIFT_TOKENS = 2048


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
    """A model's sizes. Those of attention describe only the growing layers, whose K/V a policy governs.

    The growing layers are numbered apart from the others. A layer that uses an earlier one's K/V has no number.
    """

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    rotaries: tuple[Rotary, ...]  # for each layer; equal ones are the same object
    learned_positions: bool = False
    sliding_window: int | None = None  # growing layers have one only in a model that has no full attention
    sliding: "Shape | None" = None  # the same sizes for the sliding layers, whose K/V is part of the fixed state
    other_layers: tuple[int, ...] = ()  # the indexes, among all of the model's layers, of those that do not grow
    has_delta_layers: bool = False  # if so, its fixed state remembers text of any age

    def attention_sizes(self, is_sliding: bool) -> "Shape":
        return self.sliding if is_sliding and self.sliding else self

    @property
    def depth(self) -> int:
        """The number of layers of all kinds."""
        return self.layers + len(self.other_layers)

    @property
    def growing_layers(self) -> list[int]:
        """The growing layers' indexes among all of the model's layers."""
        return [layer for layer in range(self.depth) if layer not in self.other_layers]

    @property
    def longest_distance(self) -> int:
        """The furthest back that every growing layer was trained to attend."""
        return min(self.context, self.sliding_window or self.context)

    @property
    def cache_heads(self) -> int:
        """The KV heads of all growing layers. Caches number them layer by layer, and each keeps entries of its own."""
        return self.layers * self.kv_heads
