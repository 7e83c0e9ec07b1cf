"""The seam between caches and the model on one side and the arithmetic on the other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.codebook import Codebook
from kvkeep.backends.codec import Codec, PlainCodec
from kvkeep.backends.layers import Attention, Convolution, DeltaRule, Gate, Linear, Norm, Routing
from kvkeep.backends.matrices import Part
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
# K/V as it is stored. The CPU backend's is numpy's, since calling torch would slow each of its steps.
StoredRows = Tensor | NDArray[Any]


class Slab(Protocol):
    """Storage for one cache: an array of slots, each with the key and value of one entry in one head.

    Only the slots that have been written take memory, so a cache can grow without being moved. The slab is freed when
    the last reference goes. Keys are stored unrotated and are rotated as they are read, so none is rounded twice.
    """

    def read(self, slots: Integers) -> Tensor:
        """Copy these slots out, as stored rows [*slots.shape, 2, row]."""

    def write(self, slots: Integers, rows: StoredRows) -> None: ...


@dataclass(slots=True)
class Tallies:
    """Running sums of the attention that each entry receives, averaged over its KV head's query heads."""

    sums: NDArray[np.floating]  # [tallies, size], contiguous. The forward pass adds to it.
    head_starts: Integers  # [cache_heads] where each head's columns begin in a tally
    counts: Integers  # [n] token i adds to the first counts[i] tallies
    decay: float = 1.0  # a token multiplies those tallies by this before it adds to them


@dataclass(slots=True)
class Chunk:
    """The n tokens that one session reads in a step, and what each of them attends to.

    A head's columns are its held entries, oldest first, followed by the chunk's own tokens. Token i attends to the
    pinned columns [0, pin_ends[i]) and to the window from column window_starts[i] up to itself.

    Column j has the rotary position `position_offset + j`. Pinned columns are rotated as if they stood directly before
    the window, which closes the gap that eviction left.

    Reading a chunk does not change the slab. The new K/V comes back in `fresh`, for the cache to accept or drop.
    """

    slab: Slab
    tokens: Sequence[int]
    table_row: int  # the first token's row in a learned position table
    head_starts: Integers  # [cache_heads] each head's first slot
    held: Integers  # [cache_heads] the entries that each head holds
    order: Integers  # [held.max()] held column j is in slot head_starts[head] + order[j]
    window_starts: Integers  # [n]
    pin_ends: Integers  # [n]
    position_offset: int = 0
    # These two have a value for every column, at index head_starts[head] + j.
    positions: Integers | None = None  # rotary positions that never fall, in place of position_offset + j
    biases: Floats | None = None  # added to the attention logits
    tallies: Tallies | None = None
    wants_queries: bool = False
    wants_all_hidden: bool = True  # if not, only the last token's hidden state need be right

    # `FixedState.stage` sets these, if the model has such layers.
    sliding: "Chunk | None" = None  # the same tokens, as the sliding layers see them
    recurrent: Tensor | None = None  # [recurrent_floats] the state of the convolutions and delta rules
    has_drafts: bool = False

    # The backend sets these. They are valid until its next step.
    fresh: StoredRows = field(init=False)  # [cache_heads, n, 2, row]
    queries: Tensor = field(init=False)  # if wanted: [layers, heads, n, head_dim], scaled and not rotated
    # The recurrent state after each of the last few tokens: after all n if the chunk has drafts. None if the backend
    # has updated `recurrent` in place.
    recurrent_after: Tensor | None = field(init=False, default=None)


class LinearLayer(Protocol):
    def __call__(self, x: Any, onto: Any = None) -> Any:
        """Apply the layer. With `onto`, the result is added to that."""


class Backend(ABC):
    """Turns weights into callable layers. Each backend chooses its own types for activations and for a batch.

    Activations are [tokens, width], and `x[:, start:stop]` gives some of their columns to any layer but a linear one.
    """

    name: str
    device = torch.device("cpu")
    tally_dtype: type[np.floating] = np.float32
    # How many prompt tokens one step reads: with no stream running, and with one that waits for its next token.
    step_tokens = (192, 14)

    def __init__(self, shape: Shape, precision: Precision) -> None:
        self.shape, self.precision = shape, precision
        self.codecs: Sequence[Codec] = [PlainCodec(precision.kv)] * 2  # of the growing layers, and of the sliding ones
        self.recurrent_floats = 0  # in one session's state; it grows as the recurrent layers are made

    def use_codebooks(self, codebooks: Sequence[Codebook]) -> None:
        """Store K/V in `int4` from now on. There is a second codebook if the model has sliding layers.

        Slabs from before can no longer be read.
        """
        self.precision = replace(self.precision, kv=torch.uint8)
        self.codecs = [codebook.to(self.device) for codebook in codebooks]

    @property
    def codec(self) -> Codec:
        """The codec of a cache's rows."""
        return self.codecs[0]

    @property
    def slot_bytes(self) -> int:
        return self.precision.slot_bytes(self.shape.head_dim)

    @property
    def entry_bytes(self) -> int:
        """The size of one token's K/V in all growing layers."""
        return self.shape.cache_heads * self.slot_bytes

    @property
    def state_bytes(self) -> int:
        """The size of one session's `FixedState`, or 0 if the model has none."""
        size = 4 * self.recurrent_floats
        if sliding := self.shape.sliding:
            size += sliding.cache_heads * sliding.longest_distance * self.precision.slot_bytes(sliding.head_dim)
        return size and size + 8  # it also counts its tokens

    def _reserve_state(self, floats: int) -> int:
        """Give a recurrent layer its part of every session's state. Returns the index at which that part begins."""
        self.recurrent_floats += floats
        return self.recurrent_floats - floats

    @abstractmethod
    def slab(self, slots: int, is_sliding: bool = False) -> Slab: ...

    @abstractmethod
    def recurrent_state(self) -> Tensor:
        """Allocate `recurrent_floats` zeros in float32."""

    @abstractmethod
    def embedding(self, tokens: Part, position_table: Tensor | None, gain: float) -> Callable[[Any], Any]:
        """A layer from the batch to [tokens, width]."""

    @abstractmethod
    def linear(self, linear: Linear) -> LinearLayer: ...

    @abstractmethod
    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        """A layer from (queries, keys and values; the batch) to [tokens, heads * head_dim]."""

    @abstractmethod
    def convolution(self, convolution: Convolution) -> Callable[[Any, Any], Any]:
        """A layer from (activations, the batch) to activations of the same width."""

    @abstractmethod
    def delta_rule(self, rule: DeltaRule) -> Callable[[Any, Any, Any], Any]:
        """A layer from (queries, keys and values; logits; the batch) to [tokens, value_heads * value_dim]."""

    @abstractmethod
    def experts(self, routing: Routing, ups: Sequence[Linear], downs: Sequence[Linear]) -> Callable[..., Any]:
        """A layer from (activations, the router's logits, `onto` or None) to the sum of the chosen experts' outputs."""

    @abstractmethod
    def gate(self, kind: Gate, limit: float = 0.0) -> Callable[[Any, Any], Any]:
        """A layer from (gates, values) to their product, after the gates' activation."""

    @abstractmethod
    def norm(self, norm: Norm | None, gain: float = 1.0) -> LinearLayer:
        """A layer that gives (onto + norm(x)) * gain. Each run of as many columns as the norm has is taken apart."""

    @abstractmethod
    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        """Make a function of the batch runnable on chunks. Its result holds until its next call."""

    @abstractmethod
    def projector(self, head: LinearLayer) -> Callable[[Floats], Floats]:
        """Make a layer runnable on [rows, width]. Its result holds until its next call."""
