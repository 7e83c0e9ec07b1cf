"""The policies that choose by position alone. They are exact at every token."""

from typing import Literal, cast

from pydantic import Field

from kvkeep.policies.base import Count, First, Policy, PositionalPolicy


class Full(Policy):
    """Keep everything, up to the model's context length."""

    name: Literal["full"] = "full"


class Window(PositionalPolicy):
    """Keep the newest positions."""

    name: Literal["window"] = "window"


class Sink(PositionalPolicy):
    """Keep the first positions and the newest."""

    name: Literal["sink"] = "sink"
    first: First = "auto"

    @property
    def pinned(self) -> range:
        return range(cast(int, self.first))


class Block(PositionalPolicy):
    """Keep one block of positions and the newest."""

    name: Literal["block"] = "block"
    start: Count = Field(description="The block's first position.")
    size: Count = Field(description="The positions in the block.")

    @property
    def pinned(self) -> range:
        return range(self.start, self.start + self.size)
