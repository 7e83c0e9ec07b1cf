"""The policies that choose by position alone. They are exact at every token."""

from typing import Literal

from pydantic import Field

from kvkeep.policies.base import Count, First, Policy, PositionalPolicy, System
from kvkeep.spans import Span, merged


class Full(Policy):
    """Keep everything, up to the model's context length."""

    name: Literal["full"] = "full"


class Window(PositionalPolicy):
    """Keep the newest positions."""

    name: Literal["window"] = "window"
    system: System = 0


class Sink(PositionalPolicy):
    """Keep the first positions and the newest."""

    name: Literal["sink"] = "sink"
    first: First = "auto"


class Block(PositionalPolicy):
    """Keep one block of positions and the newest."""

    name: Literal["block"] = "block"
    start: Count = Field(description="The block's first position.")
    size: Count = Field(description="The positions in the block.")
    system: System = 0

    @property
    def pinned(self) -> list[Span]:
        return merged([*super().pinned, (self.start, self.start + self.size)])
