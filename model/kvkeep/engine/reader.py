"""Reads a log into a cache.

A new turn, a replay and a rebuild all work this way: the reader catches up with the log.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Floats
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.cache.sizing import allocated_bytes, capacity_for, new_cache
from kvkeep.engine.log import Event, Log, Recall, Switch
from kvkeep.engine.read_order import ReadOrder
from kvkeep.policies.base import Policy


@dataclass(frozen=True)
class Snapshot:
    """A reader's state. It is valid for any log that begins with the tokens and events that the reader had read."""

    position: int
    applied: int
    hidden: Floats | None
    contents: Contents


def follow_events(log: Log, applied: int) -> tuple[Policy, ReadOrder]:
    """The policy and read order of a reader that has applied this many of the log's events."""
    origin, order, policy = log.last_rebuild(until=applied), ReadOrder(), None
    for event in log.events[origin:applied]:
        if isinstance(event, Switch):
            policy = event.policy
        else:
            order.add_recall(event)
    assert policy is not None
    return policy, order


class Reader:
    """Each step calls `prepare`, `take` and `accept`, in that order."""

    def __init__(self, backend: Backend, log: Log, snapshot: Snapshot | None, horizon: int) -> None:
        """Start at the snapshot, or else with an empty cache at the log's last rebuild.

        For `horizon`, see `reserve`.
        """
        self.backend, self.log = backend, log
        self.position = snapshot.position if snapshot else 0  # the next token of the stream to read
        self.applied = snapshot.applied if snapshot else (log.last_rebuild() or 0) + 1  # the next event to apply
        self.hidden = snapshot.hidden if snapshot else None  # the last token's final state, which predicts the next
        self.restarts = 0  # of a learned position table, since this reader was made
        # Tokens that come before the stream goes on: recalled ones, and after a restart those of these read indices.
        self._recalled: Sequence[int] = ()
        self._to_reread = np.empty(0, np.int64)
        self._horizon = horizon
        policy, self.order = follow_events(log, self.applied)
        self.cache = self._new_cache(policy, snapshot.contents.entries if snapshot else 0)
        if snapshot:
            self.cache.fill(snapshot.contents)

    @property
    def inserted(self) -> int:
        """The number of tokens to read before the stream goes on."""
        return len(self._recalled) + len(self._to_reread)

    @property
    def at_rest(self) -> bool:
        """True if a replay of the log up to here would give this very cache."""
        return not self.inserted and not self.cache.is_ahead

    @property
    def backlog(self) -> int:
        """The tokens left to read, not counting those of events that are still to come."""
        return len(self.log.tokens) - self.position + self.inserted

    @property
    def evicted(self) -> int:
        return self.cache.tokens_read - self.cache.entries - len(self._to_reread)

    @property
    def allocated_bytes(self) -> int:
        return allocated_bytes(self.backend, self.cache.policy, self.cache.capacity)

    def view(self) -> Snapshot:
        """A snapshot that shares the cache's K/V. It is valid only until the reader next moves."""
        assert self.at_rest
        return Snapshot(self.position, self.applied, self.hidden, self.cache.contents())

    def snapshot(self) -> Snapshot:
        view = self.view()
        return replace(view, contents=view.contents.copy(self.backend))

    def reserve(self, horizon: int) -> None:
        """Make the cache large enough to read the stream up to position `horizon`."""
        self._horizon = horizon
        cache = self.cache
        if capacity_for(self.backend, cache.policy, cache.entries + self._tokens_ahead()) > cache.capacity:
            larger = self._new_cache(cache.policy, cache.entries)
            larger.fill(cache.contents())
            self.cache = larger

    def prepare(self, stop: int | None = None, before_events: bool = False) -> int:
        """Apply the events that are due, and return the most tokens that the next chunk can have.

        It returns 0 when all is read, or at position `stop`. With `before_events`, those at `stop` are not applied.
        """
        events = self.log.events
        while self.at_rest and self.applied < len(events) and events[self.applied].at == self.position:
            if before_events and self.position == stop:
                break
            self.applied += 1
            self._apply(events[self.applied - 1])
        end = events[self.applied].at if self.applied < len(events) else len(self.log.tokens)
        if stop is not None and stop >= self.position:
            end = min(end, stop)
        wanted = len(self._to_reread) or len(self._recalled) or end - self.position
        return self.cache.room(wanted)

    def take(self, count: int) -> Chunk:
        """Stage the next chunk, of `count` tokens or fewer. `count` is at most what `prepare` returned."""
        cache, shape = self.cache, self.backend.shape
        if shape.learned_positions:
            if cache.table_row == shape.context:
                self._to_reread = cache.to_reread(shape.context // 2)
                cache.restart()
                self.restarts += 1
            count = min(count, shape.context - cache.table_row)
        if len(self._to_reread):
            read_indices = self._to_reread[:count]
            return cache.stage(self.order.tokens(read_indices, self.log), read_indices)
        return cache.stage(self._recalled[:count] or self.log.tokens[self.position : self.position + count])

    def accept(self, chunk: Chunk, hidden: Floats) -> None:
        """Move past the chunk that the model has just read. `hidden` has a row for each of its tokens."""
        self.cache.accept(chunk)
        count, self.hidden = len(hidden), hidden[-1].copy()
        if len(self._to_reread):
            self._to_reread = self._to_reread[count:]
        elif self._recalled:
            self._recalled = self._recalled[count:]
        else:
            self.position += count

    def _apply(self, event: Event) -> None:
        if isinstance(event, Switch):
            self._switch(event.policy)
        else:
            self.order.add_recall(event)
            self._recalled = event.tokens
            self._set_pins(self.cache)

    def _switch(self, policy: Policy) -> None:
        earlier = self.cache
        if policy.evicts_like(earlier.policy):
            earlier.policy = policy
            self.reserve(self._horizon)
            return
        cache = self._new_cache(policy, earlier.entries)
        cache.inherit(earlier.contents(), earlier.policy)
        self.cache = cache

    def _new_cache(self, policy: Policy, entries: int) -> Cache:
        cache = new_cache(self.backend, policy, capacity_for(self.backend, policy, entries + self._tokens_ahead()))
        self._set_pins(cache)
        return cache

    def _set_pins(self, cache: Cache) -> None:
        """Tell the cache what is pinned, in read indices. A recall shifts the pins that are still to come."""
        pinned = cache.policy.pinned
        start = self.order.read_index(pinned.start)
        cache.pinned = range(start, start + len(pinned))

    def _tokens_ahead(self) -> int:
        """The tokens that the present cache has yet to read: all up to the next switch, or else to the horizon."""
        tokens = self.inserted - self.position
        for index in range(self.applied, len(self.log.events)):
            event = self.log.events[index]
            if isinstance(event, Switch):
                return tokens + event.at
            if isinstance(event, Recall):
                tokens += len(event.tokens)
        return tokens + max(self._horizon, self.position)
