"""Ada-KV (arXiv 2407.11550): a layer's heads compete for its budget, so their shares are chosen as it runs.

The paper compresses a prompt once. This chooses anew at every eviction, and pools attention by the mean of 5
neighbours.
"""

from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kvkeep import Entries, ScoredPolicy


class AdaKV(ScoredPolicy):
    """Keep what the newest tokens attend to. A head keeps as many as it has among its layer's best."""

    name: Literal["ada-kv"] = "ada-kv"
    safeguard: float = Field(0.2, ge=0, le=1, description="The part of the budget that is spread evenly.")

    attention_queries = 32

    def default_window(self, budget: int) -> int:
        return min(self.attention_queries, budget // 2)

    def score(self, entries: Entries) -> Tensor:
        return F.avg_pool1d(entries.attention * entries.held, kernel_size=5, stride=1, padding=2)

    def head_shares(self, entries: Entries, scores: Tensor) -> Tensor:
        (_, kv_heads, width), mean = scores.shape, self.budget - self.stride
        best = scores.flatten(1).argsort(descending=True, stable=True)[:, : mean * kv_heads]
        won = F.one_hot(best // width, kv_heads).sum(1)
        return self.safeguard * mean + (1 - self.safeguard) * won
