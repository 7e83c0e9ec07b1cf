"""What each layer and head of a session's cache holds."""

from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field

from kvkeep.backends.base import Integers
from kvkeep.backends.shape import Shape
from kvkeep.engine.read_order import as_spans
from kvkeep.engine.reader import Reader


class HeadReply(BaseModel):
    layer: int
    head: int
    entries: int = Field(description="Recalled tokens count here, and are in none of the ranges.")
    kept: list[tuple[int, int]] = Field(description="The [start, end) ranges of the stream that it holds.")


class HeadsReply(BaseModel):
    """Every K/V head of the model, layer by layer."""

    layers: int
    kv_heads: int
    position: int = Field(description="The tokens in the session's stream.")
    heads: list[HeadReply]


class HeldPositions(NamedTuple):
    """A quick copy from a cache, so that the slow listing can be made while the session goes on."""

    counts: Integers  # [cache_heads]
    positions: Integers  # head by head

    @classmethod
    def of(cls, reader: Reader) -> Self:
        contents = reader.cache.contents()
        return cls(contents.counts, reader.order.positions(contents.all_read_indices()))


def list_heads(shape: Shape, position: int, held: HeldPositions | None) -> HeadsReply:
    counts, positions = held or (np.zeros(shape.cache_heads, np.int64), np.empty(0, np.int64))
    heads = [
        HeadReply(layer=index // shape.kv_heads, head=index % shape.kv_heads, entries=len(own), kept=as_spans(own))
        for index, own in enumerate(np.split(positions, counts.cumsum()[:-1]))
    ]
    return HeadsReply(layers=shape.layers, kv_heads=shape.kv_heads, position=position, heads=heads)
