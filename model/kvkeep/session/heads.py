"""What each layer and head of a session's cache holds."""

import numpy as np
from pydantic import BaseModel, Field

from kvkeep.backends.shape import Shape
from kvkeep.cache.sizing import fixed_state_bytes
from kvkeep.engine.read_order import as_spans
from kvkeep.session.live import LiveSession
from kvkeep.session.results import unless_absent


class HeadReply(BaseModel):
    layer: int
    head: int
    entries: int = Field(description="Recalled tokens count here, and are in none of the ranges.")
    kept: list[tuple[int, int]] = Field(description="The [start, end) ranges of the stream that it holds.")


class FixedStateReply(BaseModel):
    """The layers that keep no entries of their own, such as sliding and recurrent ones. No policy governs them."""

    layers: int
    bytes: int = Field(description="Their part of `cache.bytes`.")
    reaches_any_age: bool = Field(description="Some of them keep a summary of all text, even of evicted text.")


class HeadsReply(BaseModel):
    """Every K/V head of the model, layer by layer."""

    layers: int
    kv_heads: int
    position: int = Field(description="The tokens in the session's stream.")
    heads: list[HeadReply]
    fixed_state: FixedStateReply | None = unless_absent("If the model has any.")


def list_heads(shape: Shape, session: LiveSession) -> HeadsReply:
    """List what each head holds. The session's cache must be in memory, unless its stream is empty."""
    counts, positions = np.zeros(shape.cache_heads, np.int64), np.empty(0, np.int64)
    fixed_state = None
    if session.cache and (loaded := session.cache.loaded):
        contents = loaded.cache.contents()
        counts, positions = contents.counts, loaded.order.positions(contents.all_read_indices())
        if size := fixed_state_bytes(loaded.cache.backend, loaded.cache.tokens_read):
            layers, reaches_any_age = len(shape.other_layers), shape.has_delta_layers
            fixed_state = FixedStateReply(layers=layers, bytes=size, reaches_any_age=reaches_any_age)
    heads = [
        HeadReply(layer=index // shape.kv_heads, head=index % shape.kv_heads, entries=len(own), kept=as_spans(own))
        for index, own in enumerate(np.split(positions, counts.cumsum()[:-1]))
    ]
    return HeadsReply(
        layers=shape.layers,
        kv_heads=shape.kv_heads,
        position=session.state.position,
        heads=heads,
        fixed_state=fixed_state,
    )
