"""What each layer and head of a session's cache holds."""

import numpy as np
from pydantic import BaseModel, Field

from kvkeep.backends.shape import Shape
from kvkeep.engine.read_order import as_spans
from kvkeep.session.live import LiveSession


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


def list_heads(shape: Shape, session: LiveSession) -> HeadsReply:
    """List what each head holds. The session's cache must be in memory, unless its stream is empty."""
    counts, positions = np.zeros(shape.cache_heads, np.int64), np.empty(0, np.int64)
    if session.cache and (loaded := session.cache.loaded):
        contents = loaded.cache.contents()
        counts, positions = contents.counts, loaded.order.positions(contents.all_read_indices())
    heads = [
        HeadReply(layer=index // shape.kv_heads, head=index % shape.kv_heads, entries=len(own), kept=as_spans(own))
        for index, own in enumerate(np.split(positions, counts.cumsum()[:-1]))
    ]
    return HeadsReply(layers=shape.layers, kv_heads=shape.kv_heads, position=session.state.position, heads=heads)
