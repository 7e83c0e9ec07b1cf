"""Which cache a policy gets, and how large it is."""

from kvkeep.backends.base import Backend
from kvkeep.cache.base import Cache
from kvkeep.cache.positional import PositionalCache
from kvkeep.cache.scored import ScoredCache, tally_count
from kvkeep.policies.base import Policy, ScoredPolicy

GROWTH = 64  # slots are reserved in steps of this many, so that short turns seldom move a cache


def capacity_for(backend: Backend, policy: Policy, entries: int) -> int:
    """The slots for a cache that would hold `entries` if it evicted nothing."""
    return min(max(entries + -entries % GROWTH, GROWTH), policy.limit or backend.shape.context)


def allocated_bytes(backend: Backend, policy: Policy, capacity: int) -> int:
    """The K/V, and all that is kept beside it for each slot."""
    if not isinstance(policy, ScoredPolicy):
        return capacity * (backend.slot_bytes + 24)
    each_head = 8 + tally_count(policy) * backend.tally_dtype.itemsize
    return capacity * (backend.slot_bytes + 8 + backend.shape.layers * backend.shape.kv_heads * each_head)


def new_cache(backend: Backend, policy: Policy, capacity: int) -> Cache:
    if isinstance(policy, ScoredPolicy):
        return ScoredCache(backend, policy, capacity)
    return PositionalCache(backend, policy, capacity)
