"""PyramidKV (arXiv 2406.02069): the lower layers keep more entries than the upper ones.

The paper compresses a prompt once. This evicts all the time, and pools attention by the mean of 5 neighbours.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kvkeep import Entries, ScoredPolicy


class PyramidKV(ScoredPolicy):
    """Keep what the newest tokens attend to, with budgets that fall evenly from the first layer to the last."""

    name: Literal["pyramid-kv"] = "pyramid-kv"
    beta: float = Field(20, ge=1, le=1000, description="The last layer gets 1 / beta of the mean budget.")

    attention_queries = 32

    def default_window(self, budget: int) -> int:
        return min(self.attention_queries, budget // 2)

    def score(self, entries: Entries) -> Tensor:
        return F.avg_pool1d(entries.attention * entries.held, kernel_size=5, stride=1, padding=2)

    def head_shares(self, entries: Entries, scores: Tensor) -> Tensor:
        layers, kv_heads, _ = scores.shape
        return torch.linspace(2 - 1 / self.beta, 1 / self.beta, layers)[:, None].expand(layers, kv_heads)
