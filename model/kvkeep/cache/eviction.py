"""One eviction under a scored policy: show the policy the entries, and keep those that it chooses."""

from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Backend
from kvkeep.cache.contents import Contents
from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.entries import Entries
from kvkeep.policies.selection import select


def evict(backend: Backend, policy: ScoredPolicy, contents: Contents, pinned: NDArray[np.bool_]) -> Contents:
    """Return the contents that stay, with room for `stride` more entries. `pinned` is [total]."""
    shape, device = backend.shape, backend.device
    size = shape.layers, shape.kv_heads, contents.entries

    def decode(part: int) -> Tensor:
        rows = contents.slab.read(contents.all_slots().reshape(size))[..., part, :]
        return backend.precision.decode(rows.to(device)).contiguous()

    def keys() -> Tensor:
        rotations = torch.from_numpy(shape.rotations(np.arange(contents.entries))).to(device)
        return torch.view_as_real(torch.view_as_complex(decode(0).unflatten(-1, (-1, 2))) * rotations).flatten(-2)

    tallies = contents.extras["tallies"]
    attention = torch.from_numpy(tallies[0].reshape(size)).to(device) if len(tallies) else None
    positions = torch.from_numpy(contents.all_read_indices().reshape(size)).to(device)
    entries = Entries(positions, attention, keys, lambda: decode(1))
    kept = select(policy, entries, pinned.reshape(size), policy.budget - cast(int, policy.stride))
    return contents.only(kept.ravel())
