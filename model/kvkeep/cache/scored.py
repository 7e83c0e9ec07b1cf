"""The cache of scored policies. Entries lie oldest first, so an entry's slot is also its ordinal."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Integers
from kvkeep.cache.base import Cache, Contents, common_ticks
from kvkeep.policies.base import Policy, ScoredPolicy
from kvkeep.policies.entries import Entries
from kvkeep.policies.selection import select


def tally_count(policy: ScoredPolicy) -> int:
    """Evictions fall at known positions, so each one that the newest queries can count for gets a running sum."""
    queries = policy.attention_queries
    return 1 if queries == "all" else -(-queries // cast(int, policy.stride))


class ScoredCache(Cache):
    policy: ScoredPolicy

    def __init__(self, backend: Backend, policy: ScoredPolicy, capacity: int) -> None:
        super().__init__(backend, policy, capacity)
        self._stride, size = cast(int, policy.stride), (backend.shape.layers, backend.shape.kv_heads, capacity)
        self._slots = np.arange(capacity)
        self._ticks = np.zeros(size, np.int64)
        self._tallies = torch.zeros(tally_count(policy), *size, dtype=backend.tally_dtype, device=backend.device)

    def make_room(self, wanted: int) -> int:
        if self.entries == self.policy.budget:
            self._evict(self.contents())
        return min(wanted, self.policy.budget - self.entries)

    def _admit(self, tokens: Sequence[int], ticks: Integers) -> Chunk:
        held, end = self.entries, self.entries + len(tokens)
        if end > self.slab.capacity:
            raise RuntimeError(f"{end} entries do not fit the {self.slab.capacity} reserved")
        self._ticks[..., held:end], self.entries = ticks, end
        zeros, slots = np.zeros(len(tokens), np.int64), self._slots[held:end]
        chunk = Chunk(
            self.slab, self._slots[:held], self._slots[:end], tokens, self.place, zeros, 0, zeros, zeros, slots
        )
        if queries := self.policy.attention_queries:
            chunk.tallies = self._tallies
            if queries == "all":
                chunk.tally_counts = zeros + 1
            else:
                later = self.policy.budget - 1 - slots  # queries still to come before the next eviction
                chunk.tally_counts = np.maximum(0, -((later - queries) // self._stride))
        return chunk

    def held(self) -> Integers:
        return common_ticks(torch.from_numpy(self._ticks[..., : self.entries]))

    def contents(self) -> Contents:
        slots, ticks = torch.arange(self.entries), torch.tensor(self._ticks[..., : self.entries])
        tallies = self._tallies[..., : self.entries].clone()
        return Contents(self.slab.read(slots), ticks, slots, tallies, self.ticks_read, self.place)

    def fill(self, contents: Contents) -> None:
        self.entries, self.ticks_read, self.place = contents.rows.shape[2], contents.ticks_read, contents.place
        self.slab.write(contents.rows, self._slots[: self.entries])
        self._ticks[..., : self.entries] = contents.ticks.numpy()
        self._tallies.zero_()[: len(contents.tallies), ..., : self.entries] = contents.tallies

    def inherit(self, contents: Contents, earlier: Policy) -> None:
        # Only a sum over all queries means the same under another budget. Other attention is counted anew.
        lasting = self.policy.attention_queries == getattr(earlier, "attention_queries", 0) == "all"
        size = contents.rows.shape[:3]
        tallies = contents.tallies if lasting else self._tallies.new_zeros(len(self._tallies), *size)
        ticks = contents.ticks.expand(size)
        contents = Contents(contents.rows, ticks, contents.ordinals, tallies, contents.ticks_read, contents.place)
        if size[2] > self.policy.budget:
            self._evict(contents)
        else:
            self.fill(contents)

    def restart(self, most: int) -> Integers:
        held = self.held()
        newest = np.arange(max(len(self.pinned), self.ticks_read - most), self.ticks_read)
        self.entries = self.place = 0
        self._tallies.zero_()
        ticks = np.union1d(held[held < len(self.pinned)], newest)
        return self._pinned_and_newest(ticks, min(most, self.policy.budget - self._stride))

    def _evict(self, contents: Contents) -> None:
        rows, device = contents.rows, contents.rows.device
        attention = contents.tallies[0] if len(contents.tallies) else None
        entries = Entries(contents.ticks.to(device), attention, lambda: self._keys(rows), lambda: self._decode(rows, 1))
        kept = select(self.policy, entries, self.policy.budget - self._stride)
        flat = (
            (torch.arange(kept.shape[:2].numel()).view(*kept.shape[:2], 1) * rows.shape[2] + kept).flatten().to(device)
        )
        tallies = contents.tallies if self.policy.attention_queries == "all" else contents.tallies[1:]
        self.fill(
            Contents(
                rows.flatten(0, 2).index_select(0, flat).unflatten(0, kept.shape),
                contents.ticks.gather(2, kept),
                torch.arange(kept.shape[2]),
                tallies.flatten(1).index_select(1, flat).unflatten(1, kept.shape),
                contents.ticks_read,
                contents.place,
            )
        )

    def _decode(self, rows: Tensor, part: int) -> Tensor:
        values = self.backend.precision.decode(rows[..., part, :])
        return values.clone(memory_format=torch.contiguous_format) if rows.dtype == values.dtype else values

    def _keys(self, rows: Tensor) -> Tensor:
        keys = self._decode(rows, 0)
        turns = torch.from_numpy(self.backend.shape.rotations(np.arange(rows.shape[2])).astype(np.complex64))
        torch.view_as_complex(keys.unflatten(-1, (-1, 2))).mul_(turns.to(keys.device))
        return keys
