"""From a policy's scores to the entries that stay. Written once, for every scored policy."""

from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.errors import PolicyError
from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.entries import Entries


def select(policy: ScoredPolicy, entries: Entries, pinned: NDArray[np.bool_], keep: int) -> NDArray[np.bool_]:
    """Choose the `keep` entries that stay in each head. `pinned` and the result are [layers, kv_heads, entries]."""
    protected = pinned.copy()
    protected[..., max(0, protected.shape[-1] - cast(int, policy.window)) :] = True
    ranks = _ranks(checked_scores(policy, entries, protected.shape).numpy(), protected)
    return ranks >= np.sort(ranks)[..., -keep, None] if keep else np.zeros_like(protected)


def _ranks(scores: NDArray[np.float32], protected: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Integers that order a head's entries: the protected first, then by score, and of equal scores the newer.

    Sorting one integer is many times faster than sorting by three keys.
    """
    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0 into +0
    rising = np.where(bits < 0, ~bits, bits + (1 << 31))
    return protected.astype(np.int64) << 62 | rising << 30 | np.arange(scores.shape[-1])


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
