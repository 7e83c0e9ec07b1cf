"""The figures that describe a session's cache after a turn."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

from kvkeep.cache.sizing import occupied_bytes
from kvkeep.engine.log import Log
from kvkeep.engine.read_order import RECALLED
from kvkeep.engine.snapshot import Loaded
from kvkeep.policies.base import SavedPolicy
from kvkeep.spans import Position, Span, Spans, clipped


@dataclass(frozen=True)
class CacheState:
    """A session's cache statistics. They remain valid after its K/V has been freed."""

    policy: SavedPolicy
    position: Position
    entries: Position
    evicted: Annotated[int, Field(ge=0)]  # the entries freed since the last rebuild, those of recalled text included
    bytes: Annotated[int, Field(ge=0)]
    kept: Annotated[list[Span], Field(fail_fast=True)]  # the positions that every head holds
    context_used: Position  # the tokens of the model's context in use, counting those that are not read yet
    pins: Spans = ()
    question: Spans = ()
    # The stream's tokens that were evicted or skimmed, as a mean over the heads. An earlier release stored none.
    lost: Position | None = None

    @classmethod
    def of(cls, loaded: Loaded, log: Log, unread: int) -> Self:
        """Describe a cache that has read all of `log` but its last `unread` tokens."""
        cache, switch, position = loaded.cache, log.switch_before(len(log.events)), len(log.tokens)
        return cls(
            policy=cache.policy,
            position=position,
            entries=cache.entries,
            evicted=cache.tokens_read - cache.entries,
            bytes=occupied_bytes(cache.backend, cache.entries, cache.tokens_read),
            kept=loaded.order.spans(cache.held()),
            context_used=(cache.table_row if cache.backend.shape.learned_positions else cache.entries) + unread,
            pins=clipped(switch.all_pins if switch.lists_question else switch.pins, position),
            question=clipped(switch.question, position),
            lost=max(0, position - unread - _stream_entries(loaded)),
        )


def _stream_entries(loaded: Loaded) -> int:
    """Count the entries that are tokens of the stream, and not recalled copies, as a mean over the heads."""
    if loaded.order.is_plain or not loaded.cache.entries:
        return loaded.cache.entries
    positions = loaded.order.positions(loaded.cache.contents().read_indices)
    return round(loaded.cache.entries * int((positions != RECALLED).sum()) / len(positions))
