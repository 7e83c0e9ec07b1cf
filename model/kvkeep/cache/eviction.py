"""One eviction under a scored policy: show the policy the entries, and keep those that it chooses."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Floats, Integers
from kvkeep.cache.contents import Contents
from kvkeep.cache.entry_tensors import EntryTensors, SessionFacts
from kvkeep.policies.base import ScoredPolicy, overrides
from kvkeep.policies.entries import Entries
from kvkeep.policies.hooks import call_head_shares, call_merge_evicted, call_score
from kvkeep.policies.selection import Mask, apportion, select


class Survivors(NamedTuple):
    contents: Contents
    values: Tensor | None = None  # [total, head_dim] in place of those in the slab, if the policy has merged


def evict(backend: Backend, policy: ScoredPolicy, contents: Contents, pinned: Mask, session: SessionFacts) -> Survivors:
    """Choose what stays, with room for `stride` more entries. `pinned` is [total]. Nothing is changed."""
    tensors, held = EntryTensors(backend, policy, contents, session), contents.counts
    entries = tensors.entries()
    scores = tensors.unpadded(call_score(policy, entries, tensors.size))
    newer_entries = np.repeat(held.cumsum() - 1, held) - np.arange(contents.total)
    # The window gives way to a long question, which may be pinned in all the room that an eviction leaves.
    room = policy.limit - cast(int, policy.stride) - int(np.add.reduceat(pinned, held.cumsum() - held, dtype=int).max())
    protected = pinned | (newer_entries < min(cast(int, policy.window), room))
    kept = select(scores, protected, held, _entries_to_keep(tensors, entries, scores, protected))
    survivors = contents.only(kept)
    if not overrides(policy, "merge_evicted"):
        return Survivors(survivors)
    values, biases = call_merge_evicted(policy, entries, tensors.padded(kept) & tensors.held(), backend.shape.head_dim)
    if biases is not None:
        survivors = replace(survivors, extras=survivors.extras | {"biases": biases.numpy()})
    if values is not None:
        survivors = replace(survivors, rewritten_at=contents.tokens_read)
    return Survivors(survivors, values)


def _entries_to_keep(tensors: EntryTensors, entries: Entries, scores: Floats, protected: Mask) -> Integers:
    """Return how many entries each head keeps. Their mean is `limit - stride`."""
    policy, held, shares = tensors.policy, tensors.contents.counts, None
    stride = cast(int, policy.stride)
    if overrides(policy, "head_shares"):
        ranked = np.full(tensors.size, -np.inf, np.float32)
        ranked[tensors.is_held] = np.where(protected, np.inf, scores)
        shares = call_head_shares(policy, entries, torch.from_numpy(ranked).to(tensors.backend.device))
    if shares is None and tensors.is_even:
        return np.full(len(held), policy.limit - stride)
    # Every head keeps an entry if there is room for that, since an empty head could not be shown to a policy.
    fewest = np.maximum(np.add.reduceat(protected, held.cumsum() - held, dtype=np.int64), policy.limit > stride)
    most = np.minimum(held, tensors.backend.shape.context - stride)
    weights = np.ones(len(held)) if shares is None else shares.ravel()
    return apportion((policy.limit - stride) * len(held), weights, fewest, most)
