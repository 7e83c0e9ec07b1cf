"""What the two kinds of cache share.

A cache counts the tokens that it reads in ticks. They equal stream positions, unless text has been recalled.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Integers, Slab
from kvkeep.policies.base import Policy


@dataclass(frozen=True)
class Contents:
    """A cache's entries, oldest first, apart from any slab: what a copy, a switch and a snapshot carry."""

    rows: Tensor  # [layers, kv_heads, entries, 2, row]
    ticks: Tensor  # [entries], or [layers, kv_heads, entries] where heads keep different ones
    ordinals: Tensor  # [entries]
    tallies: Tensor  # [tallies, layers, kv_heads, entries]
    ticks_read: int
    place: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.rows, self.ticks, self.ordinals, self.tallies))

    def only(self, kept: Tensor) -> "Contents":
        """The entries where `kept`, shaped like `ticks`, is true: equally many in each head. Their gaps close."""
        layers, heads = self.rows.shape[:2]
        everywhere = kept.expand(layers, heads, -1).to(self.rows.device)
        count = int(everywhere[0, 0].sum())
        rows = self.rows[everywhere].view(layers, heads, count, *self.rows.shape[3:])
        tallies = self.tallies[:, everywhere].view(len(self.tallies), layers, heads, count)
        ticks = self.ticks[kept].view(*kept.shape[:-1], count)
        return Contents(rows, ticks, torch.arange(count), tallies, self.ticks_read, self.place)


def common_ticks(ticks: Tensor) -> Integers:
    """Those that every layer and head holds."""
    values, counts = np.unique(ticks.numpy(), return_counts=True)
    return values[counts == ticks.shape[:-1].numel()]


class Cache(ABC):
    def __init__(self, backend: Backend, policy: Policy, capacity: int) -> None:
        self.backend, self.policy = backend, policy
        self.slab: Slab = backend.slab(capacity)
        self.pinned = policy.pinned  # in ticks
        self.entries = 0
        self.ticks_read = 0
        self.place = 0  # the next row of a learned position table

    @abstractmethod
    def make_room(self, wanted: int) -> int:
        """Evict what is due. Gives how many of `wanted` tokens may now be read as one chunk."""

    def admit(self, tokens: Sequence[int], ticks: Integers | None = None) -> Chunk:
        """Take the tokens in. The chunk must be read before the cache is used again.

        With `ticks`, they are earlier tokens that are being read again after `restart`.
        """
        if ticks is None:
            ticks = np.arange(self.ticks_read, self.ticks_read + len(tokens))
            self.ticks_read += len(tokens)
        chunk = self._admit(tokens, ticks)
        self.place += len(tokens)
        return chunk

    @abstractmethod
    def _admit(self, tokens: Sequence[int], ticks: Integers) -> Chunk: ...

    @abstractmethod
    def held(self) -> Integers:
        """The ticks that every layer and head holds."""

    @abstractmethod
    def contents(self) -> Contents: ...

    @abstractmethod
    def fill(self, contents: Contents) -> None:
        """Take over the contents of a cache with the same policy."""

    @abstractmethod
    def inherit(self, contents: Contents, earlier: Policy) -> None:
        """Take over what this policy keeps of another's contents."""

    @abstractmethod
    def restart(self, most: int) -> Integers:
        """Drop every entry and go back to place 0. Gives the pinned and newest ticks to read again, `most` at most."""

    def _pinned_and_newest(self, ticks: Integers, most: int) -> Integers:
        pinned = (self.pinned.start <= ticks) & (ticks < self.pinned.stop)
        others = ticks[~pinned]
        return np.union1d(ticks[pinned], others[max(0, len(others) - (most - pinned.sum())) :])
