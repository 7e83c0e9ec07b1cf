"""The default policy, `auto`."""

from typing import Literal

from pydantic import Field

from kvkeep.policies.base import DEFAULT_SIZE, Count, Size
from kvkeep.policies.fade import Fade

RECALL_TOKENS = 256
# Attention is summed over only this many tokens before the first eviction. That is five of the default half-lives,
# so earlier attention would hardly count.
LEAD_TOKENS = 1024


class Auto(Fade):
    """Keep everything that fits the allowance. Past that, go on under `fade` with recall."""

    name: Literal["auto"] = "auto"  # type: ignore[assignment]
    budget: Size = Field(
        DEFAULT_SIZE,
        description="The allowance. Default: the model's context, or less if memory requires.",
        json_schema_extra=lambda schema: schema.update(default=None),
    )
    recall: Count = Field(
        0,
        description="Tokens of evicted text to read again before a turn. Default: 256, or budget / 4 if less.",
        json_schema_extra=lambda schema: schema.update(default=None),
    )

    _UNSAID = ()

    @property
    def plain_entries(self) -> int:
        return max(self.limit // 2, self.limit - LEAD_TOKENS)

    def _default_size(self, context: int, allowance: int) -> int:
        return min(context, allowance)

    def _defaults_within(self, room: int) -> dict[str, int]:
        recall = self.recall if "recall" in self.model_fields_set else min(RECALL_TOKENS, room // 4)
        return super()._defaults_within(room) | {"recall": recall}
