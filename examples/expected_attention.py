"""Expected Attention (arXiv 2510.00636): keep what the coming queries are likely to attend to.

Queries are taken to be Gaussian, with the mean and covariance of the newest ones. The paper compresses a prompt once,
from all its queries. This evicts all the time, from the newest 64.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from kvkeep import Entries, ScoredPolicy


class ExpectedAttention(ScoredPolicy):
    """Keep the entries with the most expected attention, times their value's length."""

    name: Literal["expected-attention"] = "expected-attention"
    ahead: int = Field(512, ge=1, le=4096, description="The coming positions over which the rotation is averaged.")

    queries_kept = 64
    true_distances = True

    def score(self, entries: Entries) -> Tensor:
        channels = torch.eye(entries.queries.shape[-1], device=entries.queries.device)
        coming = entries.next_position + torch.arange(self.ahead)
        mean_rotation = entries.rotate(channels, coming[:, None]).mean(0)
        # The logits are linear in the query, so theirs are the mean and variance that its Gaussian implies.
        logits = entries.queries @ mean_rotation @ entries.keys[:, :, None].mT  # [layers, kv_heads, group, 64, entries]
        expected = logits.mean(-2) + logits.var(-2, correction=0) / 2
        return expected.softmax(-1).mean(2) * entries.value_norms
