"""The `fade` policy. It uses only the hooks that any plug-in has."""

from typing import Literal, cast

import torch
from pydantic import Field
from torch import Tensor

from kvkeep.policies.base import Count, ScoredPolicy
from kvkeep.policies.entries import Entries

NEWEST_PART = 0.25  # of a head's entries. They stay whatever their attention, which has had no time to show.


def fade_scores(attention: Tensor, ages: Tensor, held: Tensor, half_life: float, counted: float = torch.inf) -> Tensor:
    """An entry's mean attention from the tokens since it, where recent tokens count most. The newest has the age 1.

    The faded sum alone would favour old entries, which more tokens have had the chance to attend to. Only the newest
    `counted` tokens have added to the sums.
    """
    chances = 1 - torch.exp2(ages.clamp(max=counted) * (-1 / half_life))
    return (attention / chances).masked_fill_(ages <= NEWEST_PART * held, torch.inf)


class Fade(ScoredPolicy):
    """Keep what was attended to lately, at its true distance, and more of it in the heads that need more."""

    name: Literal["fade"] = "fade"
    window: Count | None = Field(None, description="The newest entries, which no head evicts. Default: budget / 32.")
    half_life: float = Field(200, ge=1, le=1e6, description="After this many tokens, attention counts half.")
    spread: Literal["auto", "even"] = Field(
        "auto", description="auto: each head's budget follows the model's shares. even: all are equal."
    )

    attention_queries = "all"
    true_distances = True

    @property
    def attention_half_life(self) -> float:
        return self.half_life

    @property
    def wants_calibration(self) -> bool:
        return self.spread == "auto"

    def default_window(self, budget: int) -> int:
        return budget // 32  # small, because even the heads that need least must hold it

    @property
    def recall_window(self) -> int:
        """The heads that look far back hold many times the mean, so recall can count on what `sink` would hold."""
        return max(cast(int, self.window), self.question_room)

    def score(self, entries: Entries) -> Tensor:
        ages = (entries.positions[..., -1:] + 1 - entries.positions).float()
        counted = max(1, int(entries.positions[0, 0, -1]) + 1 - self.plain_entries)
        return fade_scores(entries.attention, ages, entries.held.sum(-1, keepdim=True), self.half_life, counted)

    def head_shares(self, entries: Entries, scores: Tensor) -> Tensor:
        return entries.calibrated_shares
