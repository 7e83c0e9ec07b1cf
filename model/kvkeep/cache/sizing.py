"""Which cache a policy gets, and how large it is."""

import numpy as np

from kvkeep.backends.base import Backend
from kvkeep.cache.base import Cache
from kvkeep.cache.positional import PositionalCache
from kvkeep.cache.scored import ScoredCache, keeps_distances, tally_count
from kvkeep.policies.base import Policy, ScoredPolicy, overrides

GROWTH = 64  # room is reserved in steps of this many entries, so that short turns seldom move a cache


def capacity_for(backend: Backend, policy: Policy, entries: int) -> int:
    """The capacity of a cache that would hold `entries` if it evicted nothing."""
    return min(max(entries + -entries % GROWTH, GROWTH), policy.limit or backend.shape.context)


def allocated_bytes(backend: Backend, policy: Policy, capacity: int) -> int:
    """The size of a cache: its K/V, and the bookkeeping beside each entry."""
    if not isinstance(policy, ScoredPolicy):
        return capacity * (backend.entry_bytes + 24)
    shape = backend.shape
    each_slot = 8 + tally_count(policy) * np.dtype(backend.tally_dtype).itemsize
    each_slot += 8 * keeps_distances(policy, shape) + 4 * overrides(policy, "merge_evicted")
    queries = 4 * shape.layers * shape.heads * policy.queries_kept * shape.head_dim
    return capacity * (backend.entry_bytes + shape.cache_heads * each_slot) + queries


def new_cache(backend: Backend, policy: Policy, capacity: int) -> Cache:
    if isinstance(policy, ScoredPolicy):
        return ScoredCache(backend, policy, capacity)
    return PositionalCache(backend, policy, capacity)
