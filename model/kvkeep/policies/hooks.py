"""Calls a scored policy's own code, and checks what it returns."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.errors import PolicyError
from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.entries import Entries

T = TypeVar("T")
AXES = "layers", "kv_heads", "entries", "head_dim"


def call_score(policy: ScoredPolicy, entries: Entries, shape: tuple[int, ...]) -> NDArray[np.float32]:
    scores = _checked(policy, "", _guarded(policy, lambda: policy.score(entries)), shape).numpy()
    if np.isnan(scores).any():
        raise PolicyError(f"policy {policy.name} returned NaN; every score must be a number", "policy")
    return scores


def call_head_shares(policy: ScoredPolicy, entries: Entries, scores: Tensor) -> NDArray[np.float32] | None:
    if (returned := _guarded(policy, lambda: policy.head_shares(entries, scores))) is None:
        return None
    shares = _checked(policy, " from head_shares", returned, scores.shape[:2]).numpy()
    if not (np.isfinite(shares).all() and (shares >= 0).all()):
        raise PolicyError(f"policy {policy.name} returned a share that is negative, infinite or NaN", "policy")
    return shares


def call_merge_evicted(
    policy: ScoredPolicy, entries: Entries, kept: Tensor, head_dim: int
) -> tuple[Tensor | None, Tensor | None]:
    """Return the values [kept entries, head_dim] and the biases [kept entries] that the policy gives."""
    returned = _guarded(policy, lambda: policy.merge_evicted(entries, kept.clone()))
    if not isinstance(returned, tuple) or len(returned) != 2:
        problem = f"must return (values, biases) from merge_evicted, but returned {type(returned).__name__}"
        raise PolicyError(f"policy {policy.name} {problem}", "policy")

    def of_the_kept(name: str, tensor: object, shape: tuple[int, ...]) -> Tensor | None:
        if tensor is None:
            return None
        rows = _checked(policy, f" as the {name} of merge_evicted", tensor, shape)[kept.cpu()]
        if not torch.isfinite(rows).all():
            raise PolicyError(f"policy {policy.name} gave a kept entry {name} that are infinite or NaN", "policy")
        return rows

    return of_the_kept("values", returned[0], (*kept.shape, head_dim)), of_the_kept("biases", returned[1], kept.shape)


def _guarded(policy: ScoredPolicy, call: Callable[[], T]) -> T:
    try:
        return call()
    except Exception as error:
        raise PolicyError(f"policy {policy.name} raised {type(error).__name__}: {error}", "policy") from error


def _checked(policy: ScoredPolicy, where: str, returned: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(returned, Tensor) or returned.shape != shape or returned.is_complex():
        found = f"{returned.dtype} {list(returned.shape)}" if isinstance(returned, Tensor) else type(returned).__name__
        wanted = f"a real tensor [{', '.join(AXES[: len(shape)])}] = {list(shape)}{where}"
        raise PolicyError(f"policy {policy.name} must return {wanted}, but returned {found}", "policy")
    return returned.detach().float().cpu()
