"""The seam between caches and the model on one side and the arithmetic on the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.layers import Attention, Linear
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]


class Slab(Protocol):
    """Room for one cache's entries, freed when the last reference goes.

    Keys are stored unrotated, and rotated as they are read, so a stored key is never rounded twice.
    """

    capacity: int

    def read(self, slots: Tensor) -> Tensor:
        """A copy of `slots`, [n] or [layers, kv_heads, n], as stored rows [layers, kv_heads, n, 2, row]."""

    def write(self, rows: Tensor, ordinals: Integers) -> None:
        """Put `rows` in slots 0 to n, with their keys to be rotated by `ordinals`."""


@dataclass(slots=True)
class Chunk:
    """The n tokens that one session reads in a step, and what each of them sees.

    Indexes count through the entries held and then the chunk's own tokens, oldest first. Token i sees
    [pin_start, pin_ends[i]) and [window_starts[i], held + i]. An ordinal is a rotary position.
    """

    slab: Slab
    order: Integers  # [held] the slot of each entry
    ordinals: Integers  # [held + n]
    tokens: Sequence[int]
    place: int  # the first token's row in a learned position table
    window_starts: Integers  # [n]
    pin_start: int
    pin_ends: Integers  # [n]
    pin_ordinals: Integers  # [n] where the query stands for the pinned keys, with the gap after them closed
    slots: Integers  # [n] where each token's K/V goes once all have attended; -1 if it is evicted already
    # Token i adds its attention, averaged over a K/V head's query heads, to the first tally_counts[i] tallies.
    tallies: Tensor | None = None  # [tallies, layers, kv_heads, at least held + n], contiguous
    tally_counts: Integers | None = None


class LinearLayer(Protocol):
    def __call__(self, x: Any, onto: Any = None) -> Any:
        """With `onto`, the result is added to it."""


class Backend(ABC):
    """Turns weights into layers. What flows between the layers, and what a batch is, is the backend's own affair."""

    name: str
    device = torch.device("cpu")
    tally_dtype = torch.float32
    # The prompt tokens of one step: when nothing waits for it, and beside a running stream.
    step_tokens = (192, 14)

    def __init__(self, shape: Shape, precision: Precision) -> None:
        self.shape, self.precision = shape, precision
        self.row_length = precision.row_length(shape.head_dim)
        self.entry_bytes = shape.layers * shape.kv_heads * 2 * self.row_length * precision.kv.itemsize
        self.slot_bytes = self.entry_bytes  # an entry, and whatever else a slab keeps for it

    @abstractmethod
    def slab(self, capacity: int) -> Slab: ...

    @abstractmethod
    def embedding(self, tokens: Tensor, places: Tensor | None) -> Callable[[Any], Any]:
        """A layer from the batch to [tokens, width]."""

    @abstractmethod
    def linear(self, linear: Linear) -> LinearLayer: ...

    @abstractmethod
    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        """A layer from (queries, keys and values; the batch) to [tokens, heads * head_dim]. It stores the K/V."""

    @abstractmethod
    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        """Make a function of the batch runnable on chunks. Its result holds until its next call."""

    @abstractmethod
    def projector(self, head: LinearLayer) -> Callable[[Floats], Floats]:
        """Make a layer runnable on [rows, width]. Its result holds until its next call."""
