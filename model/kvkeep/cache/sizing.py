"""How much memory a cache and a fixed state take."""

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


def fixed_state_bytes(backend: Backend, tokens_read: int) -> int:
    """The size of the fixed state after so many tokens. A sliding layer takes only the part of its window in use."""
    if not (sliding := backend.shape.sliding):
        return backend.state_bytes
    unused_slots = sliding.cache_heads * max(0, sliding.longest_distance - tokens_read)
    return backend.state_bytes - unused_slots * backend.precision.slot_bytes(sliding.head_dim)


def occupied_bytes(backend: Backend, entries: int, tokens_read: int) -> int:
    """The size that replies and metrics give: the entries' K/V and the fixed state."""
    return entries * backend.entry_bytes + (fixed_state_bytes(backend, tokens_read) if tokens_read else 0)


def allowance_within(backend: Backend, cache_memory: int) -> int:
    """The most entries that `auto` may keep: half of the memory, since a checkpoint takes as much again."""
    context = backend.shape.context
    entry = allocated_bytes(backend, Auto().resolve(context), context) / context
    entries = int((cache_memory / 2 - backend.state_bytes) / entry)
    return min(context, max(entries - entries % ENTRIES_A_STEP, FEWEST_ALLOWED))
