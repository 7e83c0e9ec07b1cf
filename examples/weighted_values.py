"""A kvkeep plug-in.

kvkeep check examples/weighted_values.py
kvkeep serve --plugin examples/weighted_values.py --policy weighted-values:budget=256
"""

from typing import Literal

from pydantic import Field
from torch import Tensor

from kvkeep import Entries, ScoredPolicy


class WeightedValues(ScoredPolicy):
    """Keep the entries that added most to the newest tokens' outputs: attention times the value's length."""

    name: Literal["weighted-values"] = "weighted-values"
    power: float = Field(1.0, ge=0, le=4, description="How much the value's length counts. 0: attention alone.")

    attention_queries = 32

    def score(self, entries: Entries) -> Tensor:  # [layers, kv_heads, entries]
        return entries.attention * entries.values.norm(dim=-1) ** self.power
