"""Reads a log into a cache. A new turn, a replay and a rebuild are all this same catching up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Floats, Integers
from kvkeep.cache.base import Cache, Contents
from kvkeep.cache.sizing import allocated_bytes, capacity_for, new_cache
from kvkeep.engine.log import Detours, Event, Log, Recall, Span, Switch, spans_of
from kvkeep.policies.base import Policy


@dataclass(frozen=True)
class Snapshot:
    """A reader at rest. It is good for any log that begins with the tokens and events that it has read."""

    position: int
    applied: int
    pinned: range
    hidden: Floats | None
    contents: Contents


class Reader:
    def __init__(self, backend: Backend, log: Log, snapshot: Snapshot | None, horizon: int) -> None:
        """Starts at the snapshot, or else with an empty cache at the log's last rebuild. See `reserve`."""
        self.backend, self.log = backend, log
        self.position = snapshot.position if snapshot else 0  # stream tokens read
        self.hidden = snapshot.hidden if snapshot else None  # of the last token read: the next one's logits
        self.restarts = 0  # of a learned position table, since this reader was made
        self._detours = Detours()
        self._recalled: Sequence[int] = ()  # to be read before the stream goes on
        self._again = np.empty(0, np.int64)  # likewise: ticks to read again after a restart
        self._horizon = horizon

        done = Log(log.tokens, log.events[: snapshot.applied]) if snapshot else log
        origin, policy = done.last_rebuild(), done.policy
        assert origin is not None and policy is not None
        self.applied = snapshot.applied if snapshot else origin + 1  # events applied
        for event in log.events[origin : self.applied]:
            if isinstance(event, Recall):
                self._detours.add(event)
            else:
                policy = event.policy
        self.cache = self._new_cache(policy, snapshot.contents.rows.shape[2] if snapshot else 0)
        if snapshot:
            self.cache.pinned = snapshot.pinned
            self.cache.fill(snapshot.contents)

    @property
    def detour(self) -> int:
        """The tokens to read before the stream goes on."""
        return len(self._recalled) + len(self._again)

    @property
    def at_rest(self) -> bool:
        return not self.detour

    @property
    def backlog(self) -> int:
        """Roughly, the tokens known and not yet read."""
        return len(self.log.tokens) - self.position + self.detour

    @property
    def evicted(self) -> int:
        return self.cache.ticks_read - self.cache.entries - len(self._again)

    @property
    def allocated_bytes(self) -> int:
        return allocated_bytes(self.backend, self.cache.policy, self.cache.slab.capacity)

    def snapshot(self) -> Snapshot:
        assert self.at_rest
        return Snapshot(self.position, self.applied, self.cache.pinned, self.hidden, self.cache.contents())

    def kept(self) -> list[Span]:
        positions = self._detours.positions(self.cache.held())
        return spans_of(positions[positions >= 0])

    def reserve(self, horizon: int) -> None:
        """Make the cache large enough to read the stream up to position `horizon`."""
        self._horizon = horizon
        cache = self.cache
        if capacity_for(self.backend, cache.policy, cache.entries + self._ticks_ahead()) > cache.slab.capacity:
            self.cache = self._new_cache(cache.policy, cache.entries)
            self.cache.pinned = cache.pinned
            self.cache.fill(cache.contents())

    def prepare(self, pause: int | None = None) -> int:
        """Apply the events and evictions that are due. Gives how many tokens the next chunk may have.

        It is 0 when all is read, or at position `pause`, before the events there.
        """
        events = self.log.events
        while self.at_rest and self.position != pause and self.applied < len(events):
            if events[self.applied].at != self.position:
                break
            self.applied += 1
            self._apply(events[self.applied - 1])
        end = events[self.applied].at if self.applied < len(events) else len(self.log.tokens)
        if pause is not None and pause >= self.position:
            end = min(end, pause)
        wanted, shape = len(self._recalled) or end - self.position, self.backend.shape
        if not wanted:
            return 0
        if shape.learned_positions:
            if self.cache.place == shape.context:
                self._again = self.cache.restart(shape.context // 2)
                self.restarts += 1
            wanted = min(len(self._again) or wanted, shape.context - self.cache.place)
        return self.cache.make_room(wanted)

    def take(self, count: int) -> Chunk:
        """The next `count` tokens, no more than `prepare` allowed."""
        ticks: Integers | None = None
        tokens: Sequence[int]
        if len(self._again):
            ticks, self._again = self._again[:count], self._again[count:]
            tokens = self._detours.tokens(ticks, self.log)
        elif self._recalled:
            tokens, self._recalled = self._recalled[:count], self._recalled[count:]
        else:
            tokens = self.log.tokens[self.position : self.position + count]
            self.position += count
        return self.cache.admit(tokens, ticks)

    def _apply(self, event: Event) -> None:
        if isinstance(event, Switch):
            self._switch(event.policy)
            return
        pinned, count = self.cache.pinned, len(event.tokens)
        if pinned and self.cache.ticks_read <= pinned.start:
            self.cache.pinned = range(pinned.start + count, pinned.stop + count)
        self._detours.add(event)
        self._recalled = event.tokens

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
        cache = new_cache(self.backend, policy, capacity_for(self.backend, policy, entries + self._ticks_ahead()))
        start = self._detours.tick(policy.pinned.start)
        cache.pinned = range(start, start + len(policy.pinned))
        return cache

    def _ticks_ahead(self) -> int:
        """What the present cache has yet to read: all up to the next switch."""
        ticks = self.detour - self.position
        for index in range(self.applied, len(self.log.events)):
            if isinstance(event := self.log.events[index], Switch):
                return ticks + event.at
            ticks += len(event.tokens)
        return ticks + max(self._horizon, self.position)
