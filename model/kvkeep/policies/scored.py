"""The built-in scored policies."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kvkeep.policies.base import Count, ScoredPolicy
from kvkeep.policies.entries import Entries


class HeavyHitters(ScoredPolicy):
    """Keep the entries that have received the most attention (arXiv 2306.14048)."""

    name: Literal["h2o"] = "h2o"
    attention_queries = "all"

    def score(self, entries: Entries) -> Tensor:
        return entries.attention


class Tova(ScoredPolicy):
    """Keep what the newest token attends to, over all heads of a layer (arXiv 2401.06104)."""

    name: Literal["tova"] = "tova"
    attention_queries = 1

    def score(self, entries: Entries) -> Tensor:
        return entries.attention.mean(1, keepdim=True).expand_as(entries.attention)


class SnapKV(ScoredPolicy):
    """Keep what the newest 32 tokens attend to, with its neighbours (arXiv 2404.14469)."""

    name: Literal["snapkv"] = "snapkv"
    attention_queries = 32

    def score(self, entries: Entries) -> Tensor:
        return F.avg_pool1d(entries.attention, kernel_size=5, stride=1, padding=2)


class KeyDiff(ScoredPolicy):
    """Keep the keys that are least like their head's average (arXiv 2504.15364)."""

    name: Literal["keydiff"] = "keydiff"

    def score(self, entries: Entries) -> Tensor:
        keys = entries.keys
        shrink = 1 / keys.norm(dim=-1).clamp(min=1e-12)
        average = F.normalize(shrink[..., None, :] @ keys, dim=-1)
        return -(average @ keys.mT)[..., 0, :] * shrink


class KeyNorm(ScoredPolicy):
    """Keep the shortest keys (arXiv 2406.11430)."""

    name: Literal["knorm"] = "knorm"

    def score(self, entries: Entries) -> Tensor:
        return -entries.keys.norm(dim=-1)


class Random(ScoredPolicy):
    """Keep entries at random: the control for the other scores."""

    name: Literal["random"] = "random"
    seed: Count = Field(0, description="The noise is a function of this and the position.")

    def score(self, entries: Entries) -> Tensor:
        noise = np.random.default_rng([self.seed, int(entries.positions.max())])
        return torch.from_numpy(noise.random(entries.positions.shape, np.float32))
