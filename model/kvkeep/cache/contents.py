"""A cache's entries as a value: what a copy, a policy switch and a snapshot carry."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Integers, Slab
from kvkeep.backends.codec import VALUE, Codec

PIECE_SLOTS = 1024  # K/V is moved this many slots at a time, so that a move needs almost no memory of its own


@dataclass(frozen=True)
class Contents:
    """A cache's entries. Arrays of size `total` list them head by head, and within a head oldest first.

    The K/V stays in `slab`, and so is valid only until its cache next changes.
    """

    counts: Integers  # [cache_heads] the entries in each head
    read_indices: Integers  # [total], or just one head's if all heads hold the same tokens
    slab: Slab | None  # None for a stored snapshot's, whose K/V is written straight into the cache that it fills
    slots: Integers  # [total] where the entries lie in the slab
    tokens_read: int
    table_row: int
    rewritten_at: int = 0  # see `Cache.rewritten_at`
    # Other values that a cache keeps for each entry, by name, as [..., total].
    extras: dict[str, NDArray[np.floating]] = field(default_factory=dict)
    # Values that belong to the whole cache, by name. They are never changed in place.
    carried: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    @property
    def entries(self) -> int:
        """The mean over heads, which caches keep a whole number."""
        return self.total // len(self.counts)

    def all_read_indices(self) -> Integers:
        shared = len(self.read_indices) != self.total
        return np.tile(self.read_indices, len(self.counts)) if shared else self.read_indices

    def rows(self, indexes: Integers | slice = slice(None)) -> Tensor:
        """Copy out the stored K/V of some of the entries."""
        assert self.slab
        return self.slab.read(self.slots[indexes])

    def heads(self, piece: slice) -> Integers:
        """The cache head of each of these entries."""
        return self.counts.cumsum().searchsorted(np.arange(*piece.indices(self.total)), "right")

    def pieces(self) -> Iterator[slice]:
        """Cut the entries into runs whose K/V takes little memory."""
        return (slice(first, first + PIECE_SLOTS) for first in range(0, self.total, PIECE_SLOTS))

    def value_norms(self, codec: Codec) -> NDArray[np.float32]:
        """The length of each entry's value."""
        norms = []
        for piece in self.pieces():
            rows = self.rows(piece)[:, VALUE]
            norms.append(codec.decode(rows, VALUE, torch.from_numpy(self.heads(piece)).to(rows.device)).norm(dim=-1))
        return torch.cat(norms).cpu().numpy()

    def write_values(self, codec: Codec, values: Tensor) -> None:
        """Store new values [total, head_dim]. A row whose value has not changed is not rounded a second time."""
        assert self.slab
        for piece in self.pieces():
            rows = self.rows(piece)
            heads, new = torch.from_numpy(self.heads(piece)).to(rows.device), values[piece].to(rows.device)
            is_changed = (new != codec.decode(rows[:, VALUE], VALUE, heads)).any(-1)
            rows[is_changed, VALUE] = codec.encode(new[is_changed], VALUE, heads[is_changed])
            self.slab.write(self.slots[piece], rows)

    def in_every_head(self) -> Integers:
        """The read indices that all heads hold."""
        if len(self.read_indices) != self.total:
            return self.read_indices
        values, counts = np.unique(self.read_indices, return_counts=True)
        return values[counts == len(self.counts)]

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """Select the entries where `kept` [total] is true. No K/V is copied."""
        indexes = np.flatnonzero(kept)
        return replace(
            self,
            counts=np.diff(indexes.searchsorted(self.counts.cumsum()), prepend=0),
            read_indices=self.all_read_indices()[indexes],
            slots=self.slots[indexes],
            extras={name: extra.take(indexes, axis=-1) for name, extra in self.extras.items()},
        )

    def first(self, count: int) -> "Contents":
        """The contents after only `count` tokens had been read. Every head must still have all that it has read."""
        heads = len(self.counts)
        slots = self.slots.reshape(heads, -1)[:, :count].ravel()
        return Contents(np.full(heads, count), np.arange(count), self.slab, slots, count, count)

    def move_to(self, slab: Slab, targets: Integers) -> None:
        """Write the K/V into these slots. They may be in the same slab, if the entries keep their order."""
        if self.slab is None:
            return
        sources = self.slots
        if slab is self.slab:
            # In this order, no entry is overwritten before it has been moved.
            order = np.concatenate((np.flatnonzero(targets < sources), np.flatnonzero(targets > sources)[::-1]))
            sources, targets = sources[order], targets[order]
        for first in range(0, len(sources), PIECE_SLOTS):
            piece = slice(first, first + PIECE_SLOTS)
            slab.write(targets[piece], self.slab.read(sources[piece]))
