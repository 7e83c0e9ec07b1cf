"""Makes the kind of cache that a policy needs."""

from kvkeep.backends.base import Backend, Slab
from kvkeep.cache.base import Cache
from kvkeep.cache.positional import PositionalCache
from kvkeep.cache.scored import ScoredCache
from kvkeep.policies.base import Policy, ScoredPolicy


def new_cache(backend: Backend, policy: Policy, is_scoring: bool, slab: Slab | None = None) -> Cache:
    """Make an empty cache. `is_scoring` matters only for `auto`, which sums attention only from some point on."""
    if isinstance(policy, ScoredPolicy) and (is_scoring or not policy.plain_entries):
        return ScoredCache(backend, policy, slab)
    return PositionalCache(backend, policy, slab)
