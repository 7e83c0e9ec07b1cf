"""From a policy's scores to the entries that stay. Written once, for every scored policy."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from kvkeep.errors import PolicyError
from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.entries import Entries


def select(policy: ScoredPolicy, entries: Entries, keep: int) -> Tensor:
    """The indexes [layers, kv_heads, keep] of the entries that stay, oldest first."""
    protected = (entries.positions < len(policy.pinned)).cpu().numpy()
    protected[..., max(0, protected.shape[-1] - cast(int, policy.window)) :] = True
    scores = checked_scores(policy, entries, protected.shape).numpy()
    # The sort is stable, so of equal scores the newer entry ranks higher.
    ranked = np.lexsort((scores, protected))
    return torch.from_numpy(np.sort(ranked[..., protected.shape[-1] - keep :]))


def checked_scores(policy: ScoredPolicy, entries: Entries, shape: tuple[int, ...]) -> Tensor:
    try:
        scores = policy.score(entries)
    except Exception as error:
        raise PolicyError(f"policy {policy.name} raised {type(error).__name__}: {error}", "policy") from error
    if not isinstance(scores, Tensor) or scores.shape != shape or scores.is_complex():
        found = f"{scores.dtype} {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        wanted = f"a real tensor [layers, kv_heads, entries] = {list(shape)}"
        raise PolicyError(f"policy {policy.name} must return {wanted}, but returned {found}", "policy")
    if scores.isnan().any():
        raise PolicyError(f"policy {policy.name} returned NaN; every score must be a number", "policy")
    return scores.detach().float().cpu()
