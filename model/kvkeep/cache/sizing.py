"""How much memory a cache takes."""

import numpy as np

from kvkeep.backends.base import Backend
from kvkeep.cache.scored import keeps_distances, scored_capacity, tally_count
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import Policy, ScoredPolicy, overrides

ENTRIES_A_STEP = 64  # sizes are rounded up to this, which covers the last page of each head
FEWEST_ALLOWED = 16
POSITIONAL_BOOKKEEPING = 24  # bytes for each entry


def allocated_bytes(backend: Backend, policy: Policy, entries: int) -> int:
    """The size of a cache that has held `entries` at most: its K/V, and the bookkeeping beside each entry."""
    shape = backend.shape
    if not isinstance(policy, ScoredPolicy) or entries < policy.plain_entries:
        rounded = max(entries + -entries % ENTRIES_A_STEP, ENTRIES_A_STEP)
        return min(rounded, policy.limit or shape.context) * (backend.entry_bytes + POSITIONAL_BOOKKEEPING)
    each_slot = 8 + tally_count(policy) * np.dtype(backend.tally_dtype).itemsize
    each_slot += 8 * keeps_distances(policy, shape) + 4 * overrides(policy, "merge_evicted")
    queries = 4 * shape.layers * shape.heads * policy.queries_kept * shape.head_dim
    return scored_capacity(policy, entries) * (backend.entry_bytes + shape.cache_heads * each_slot) + queries


def allowance_within(backend: Backend, cache_memory: int) -> int:
    """The most entries that `auto` may keep: half of the memory, since a checkpoint takes as much again."""
    context = backend.shape.context
    entry = allocated_bytes(backend, Auto().resolve(context), context) / context
    entries = int(cache_memory / 2 / entry)
    return min(context, max(entries - entries % ENTRIES_A_STEP, FEWEST_ALLOWED))
