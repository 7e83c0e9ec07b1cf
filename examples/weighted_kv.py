"""WeightedKV (arXiv 2503.01330): an evicted entry's key is dropped, and its value is merged into its neighbour's.

The paper merges one entry at a time. This merges all of an eviction's at once, each into the next entry that stays. The
bias is an addition: it lets a merged entry draw the attention of all that it stands for.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from kvkeep import Entries, ScoredPolicy


class WeightedKV(ScoredPolicy):
    """Keep the entries with the most attention on average, and merge the others' values into them."""

    name: Literal["weighted-kv"] = "weighted-kv"
    bias: float = Field(0, ge=0, le=1, description="1 adds the log of the attention merged in. 0 is the paper's.")

    attention_queries = "all"

    def score(self, entries: Entries) -> Tensor:
        return entries.attention / (entries.positions.max() + 1 - entries.positions) + 1e-12

    def merge_evicted(self, entries: Entries, kept: Tensor) -> tuple[Tensor, Tensor]:
        weights, last = self.score(entries) * entries.held, kept.shape[-1] - 1
        columns = torch.arange(last + 1, device=kept.device)
        targets = columns.where(kept, last).flip(-1).cummin(-1).values.flip(-1)  # the next kept entry, or itself
        totals = torch.zeros_like(weights).scatter_add(-1, targets, weights)
        parts = weights[..., None] * entries.values
        values = torch.zeros_like(parts).scatter_add(-2, targets[..., None].expand_as(parts), parts) / totals[..., None]
        return values, entries.biases + self.bias * (totals / weights).log()
