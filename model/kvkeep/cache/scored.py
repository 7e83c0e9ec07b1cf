"""The cache of scored policies. Each head chooses its own entries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Integers, Tallies
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.cache.eviction import evict
from kvkeep.policies.base import Policy, ScoredPolicy


def tally_count(policy: ScoredPolicy) -> int:
    """How many running sums of attention the policy needs.

    A sum over the newest queries needs one for each coming eviction that a query could still count for.
    """
    queries = policy.attention_queries
    return 1 if queries == "all" else -(-queries // cast(int, policy.stride))


class ScoredCache(Cache):
    """The heads lie end to end in the slab.

    Each has its entries, oldest first, and then the same number of free slots.
    """

    policy: ScoredPolicy

    def __init__(self, backend: Backend, policy: ScoredPolicy, capacity: int) -> None:
        super().__init__(backend, policy, capacity)
        heads = backend.shape.cache_heads
        self._stride = cast(int, policy.stride)
        self._counts, self._head_starts = np.zeros(heads, np.int64), np.arange(heads) * capacity
        # By slot.
        self._read_indices = np.zeros(heads * capacity, np.int64)
        self._tallies = np.zeros((tally_count(policy), heads * capacity), backend.tally_dtype)

    def room(self, wanted: int) -> int:
        return min(wanted, self.policy.budget - self.entries or self._stride)

    def _stage(self, tokens: Sequence[int], read_indices: Integers) -> Chunk:
        if self.entries == self.policy.budget:
            kept = self._survivors(self.contents())
            self.is_ahead = True
            self.fill(kept)
        count = self.room(len(tokens))
        if self.entries + count > self.capacity:
            raise RuntimeError(f"{self.entries + count} entries do not fit the {self.capacity} reserved")
        zeros = np.zeros(count, np.int64)
        return Chunk(
            slab=self.slab,
            tokens=tokens[:count],
            table_row=self.table_row,
            head_starts=self._head_starts,
            held=self._counts,
            order=np.arange(self._counts.max()),
            window_starts=zeros,
            pin_ends=zeros,
            tallies=self._staged_tallies(count),
        )

    def _staged_tallies(self, count: int) -> Tallies | None:
        """A copy of the tallies, for the next `count` tokens to add to."""
        queries = self.policy.attention_queries
        if not queries:
            return None
        if queries == "all":
            return Tallies(self._tallies.copy(), self._head_starts, np.ones(count, np.int64))
        before_eviction = self.policy.budget - 1 - self.entries - np.arange(count)  # tokens to come after each
        counts = np.maximum(0, -((before_eviction - queries) // self._stride))
        return Tallies(self._tallies.copy(), self._head_starts, counts)

    def _accept(self, chunk: Chunk, count: int) -> None:
        slots = (self._head_starts + self._counts)[:, None] + np.arange(count)
        self.slab.write(slots, chunk.fresh)
        self._read_indices[slots] = self._staged_indices[:count]
        self._counts, self.entries = self._counts + count, self.entries + count
        if chunk.tallies:
            self._tallies = chunk.tallies.sums

    def contents(self) -> Contents:
        slots = self._slots()
        return Contents(
            self._counts,
            self._read_indices[slots],
            self.slab,
            slots,
            self.tokens_read,
            self.table_row,
            self.rewritten_at,
            {"tallies": self._tallies[:, slots]},
        )

    def _fill(self, contents: Contents) -> None:
        sizes = contents.counts + (self.capacity - self.entries)
        self._counts, self._head_starts = contents.counts, np.cumsum(sizes) - sizes
        slots, tallies = self._slots(), contents.extras["tallies"]
        contents.move_to(self.slab, slots)
        self._read_indices[slots] = contents.all_read_indices()
        self._tallies[:] = 0
        self._tallies[: len(tallies), slots] = tallies

    def inherit(self, contents: Contents, earlier: Policy) -> None:
        # Only a sum over all queries means the same under another budget. Other attention is counted anew.
        if not self.policy.attention_queries == getattr(earlier, "attention_queries", 0) == "all":
            tallies = np.zeros((len(self._tallies), contents.total), self._tallies.dtype)
            contents = replace(contents, extras=contents.extras | {"tallies": tallies})
        self.fill(self._survivors(contents) if contents.entries > self.policy.budget else contents)

    def to_reread(self, most: int) -> Integers:
        held = self.held()
        newest = np.arange(max(len(self.pinned), self.tokens_read - most), self.tokens_read)
        candidates = np.union1d(held[self.is_pinned(held)], newest)
        return self._pinned_and_newest(candidates, min(most, self.policy.budget - self._stride))

    def _survivors(self, contents: Contents) -> Contents:
        kept = evict(self.backend, self.policy, contents, self.is_pinned(contents.all_read_indices()))
        if self.policy.attention_queries == "all":
            return kept
        # The first tally was this eviction's.
        return replace(kept, extras=kept.extras | {"tallies": kept.extras["tallies"][1:]})

    def _slots(self) -> Integers:
        firsts = np.cumsum(self._counts) - self._counts
        return np.repeat(self._head_starts - firsts, self._counts) + np.arange(self._counts.sum())
