"""Reads a log into a cache.

A new turn, a replay and a rebuild all work this way: the reader catches up with the log.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Floats, Integers
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.cache.pinned import Pinned
from kvkeep.cache.positional import PositionalCache
from kvkeep.cache.scored import ScoredCache
from kvkeep.cache.sizing import allocated_bytes
from kvkeep.engine.log import Log, Recall, Switch
from kvkeep.engine.read_order import RECALLED, ReadOrder
from kvkeep.models.shares import Shares
from kvkeep.policies.base import Policy, ScoredPolicy
from kvkeep.policies.entries import Entries


@dataclass(frozen=True)
class Snapshot:
    """A reader's state. It is valid for any log that begins with the tokens and events that the reader had read."""

    position: int
    applied: int
    hidden: Floats | None
    contents: Contents


def follow_events(log: Log, applied: int) -> tuple[Switch, ReadOrder]:
    """The last switch and the read order of a reader that has applied this many of the log's events."""
    origin, order, switch = log.last_rebuild(until=applied), ReadOrder(), None
    for event in log.events[origin:applied]:
        if isinstance(event, Switch):
            switch = event
        else:
            order.add(event)
    assert switch is not None
    return switch, order


class Reader:
    """A cursor in a session's log, with the cache built from everything before it.

    Each engine step calls `prepare`, `take` and `accept`, in that order.
    """

    def __init__(self, backend: Backend, log: Log, snapshot: Snapshot | None = None) -> None:
        """Start at the snapshot, or else with an empty cache at the log's last rebuild."""
        self.backend, self.log = backend, log
        self.position = snapshot.position if snapshot else 0  # the next token of the stream to read
        self.applied = snapshot.applied if snapshot else (log.last_rebuild() or 0) + 1  # the next event to apply
        self.hidden = snapshot.hidden if snapshot else None  # the last token's final state, which predicts the next
        self.restarts = 0  # how often a learned position table has run out since this reader was made
        # Two queues that must be read before the next token of the stream. `_recalled` holds recalled token ids.
        # `_to_reread` holds the read indices of the tokens to read again after a learned position table has run out.
        self._recalled: Sequence[int] = ()
        self._to_reread = np.empty(0, np.int64)
        switch, self.order = follow_events(log, self.applied)
        self._switch = switch  # the one that holds now
        self._has_just_skimmed = False
        self.cache = self._new_cache(switch.policy, is_plain=not snapshot or "tallies" not in snapshot.contents.extras)
        if snapshot:
            self.cache.fill(snapshot.contents)

    @property
    def inserted(self) -> int:
        """The number of recalled and re-read tokens that must be read before the next token of the stream."""
        return len(self._recalled) + len(self._to_reread)

    @property
    def at_rest(self) -> bool:
        """True if replaying the log up to here would give exactly this cache, so it is safe to stop or take a snapshot.

        False in the middle of a recall or a restart, right after a skim, and after evicting for a token that has not
        been accepted yet.
        """
        return self._is_between_tokens and not self._has_just_skimmed

    @property
    def _is_between_tokens(self) -> bool:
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
        return allocated_bytes(self.backend, self.cache.policy, self.cache.most_entries)

    def view(self) -> Snapshot:
        """A snapshot that shares the cache's K/V. It is valid only until the reader next moves."""
        assert self.at_rest
        return Snapshot(self.position, self.applied, self.hidden, self.cache.contents())

    def snapshot(self) -> Snapshot:
        view = self.view()
        return replace(view, contents=view.contents.copy(self.backend))

    def prepare(self, stop: int | None = None, before_events: bool = False) -> int:
        """Apply the events that are due, and return the most tokens that the next chunk can have.

        Returns 0 once the whole log is read, or the reader has reached position `stop`. With `before_events`, the
        events at `stop` are left unapplied.
        """
        events = self.log.events
        while self._is_between_tokens and self.applied < len(events) and events[self.applied].at == self.position:
            if before_events and self.position == stop:
                break
            self._apply_next_event()
        end = events[self.applied].at if self.applied < len(events) else len(self.log.tokens)
        if stop is not None and stop >= self.position:
            end = min(end, stop)
        wanted = len(self._to_reread) or len(self._recalled) or end - self.position
        if wanted and not self.cache.room(wanted):
            self._begin_scoring()
        return self.cache.room(wanted)

    def take(self, count: int, drafts: Sequence[int] = ()) -> Chunk:
        """Stage the next chunk, of `count` tokens or fewer. `count` is at most what `prepare` returned.

        `drafts` are guesses at the tokens after the log's last. As many as there is room for join the chunk.
        """
        cache, shape, count = self.cache, self.backend.shape, count + len(drafts)
        if shape.learned_positions:
            if cache.table_row == shape.context:
                self._to_reread = cache.to_reread(shape.context // 2)
                cache.restart()
                self.restarts += 1
            count = min(count, shape.context - cache.table_row)
        cache.make_room(self)
        if len(self._to_reread):
            read_indices = self._to_reread[:count]
            return cache.stage(self.order.tokens(read_indices, self.log), read_indices)
        if drafts:
            return cache.stage([*self.log.tokens[self.position :], *drafts][:count], has_drafts=True)
        return cache.stage(self._recalled[:count] or self.log.tokens[self.position : self.position + count])

    def accept(self, chunk: Chunk, hidden: Floats) -> None:
        """Move past the chunk that the model has just read. `hidden` has a row for each token that is kept."""
        self.cache.accept(chunk, len(hidden))
        count, self.hidden = len(hidden), hidden[-1].copy()
        if len(self._to_reread):
            self._to_reread = self._to_reread[count:]
        elif self._recalled:
            self._recalled = self._recalled[count:]
        else:
            self.position, self._has_just_skimmed = self.position + count, False

    @property
    def shares(self) -> Shares | None:
        """This and the next two methods make the reader its cache's `Source`."""
        # A log can be replayed by any model with the same tokens, whose heads may be others.
        shares = self._switch.shares
        return shares if len(shares or ()) == self.backend.shape.cache_heads else None

    def token_ids(self, read_indices: Integers) -> Integers:
        return np.array(self.order.tokens(read_indices, self.log), np.int64)

    def roles(self, read_indices: Integers) -> Integers:
        positions, places = np.unique(self.order.positions(read_indices), return_inverse=True)
        names = ("recalled" if at == RECALLED else self.log.role_at(at) or "none" for at in positions.tolist())
        return np.array([Entries.ROLES.index(name) for name in names])[places]

    def _apply_next_event(self) -> None:
        event, earlier = self.log.events[self.applied], self._switch
        self.applied += 1
        if isinstance(event, Switch):
            try:
                self._switch = event
                self._change_policy(event.policy)
            except Exception:  # the cache is unchanged, so the next turn can try this event again
                self.applied, self._switch = self.applied - 1, earlier
                raise
            return
        self.order.add(event)
        if isinstance(event, Recall):
            self._recalled = event.tokens
        else:
            self.position, self._has_just_skimmed = event.end, True
        self._set_pins(self.cache)

    def _change_policy(self, policy: Policy) -> None:
        earlier = self.cache
        if policy.evicts_like(earlier.policy):
            self.cache.policy = policy
            self._set_pins(self.cache)
            self.cache.release_unpinned()
            return
        cache = self._new_cache(policy, is_plain=earlier.entries == earlier.tokens_read <= policy.plain_entries)
        cache.inherit(earlier.contents(), earlier.policy, self)
        self.cache = cache

    def _begin_scoring(self) -> None:
        """Hand the slab of `auto`'s plain cache to a scored one. No K/V is copied."""
        plain = self.cache
        assert isinstance(plain.policy, ScoredPolicy)
        scored = ScoredCache(self.backend, plain.policy, plain.slab)
        self._set_pins(scored)
        scored.inherit(plain.contents(), plain.policy, self)
        self.cache = scored

    def _new_cache(self, policy: Policy, is_plain: bool) -> Cache:
        """`is_plain` says that a policy which sums attention only from some point on has not come to that point."""
        is_scored = isinstance(policy, ScoredPolicy) and not (is_plain and policy.plain_entries)
        cache = (
            ScoredCache(self.backend, cast(ScoredPolicy, policy))
            if is_scored
            else PositionalCache(self.backend, policy)
        )
        self._set_pins(cache)
        return cache

    def _set_pins(self, cache: Cache) -> None:
        """Convert the pinned positions to read indices, which every recall and skim before them shifts."""
        order, by_policy = self.order, []
        for span in cache.policy.pinned:
            start = order.read_index(span[0])
            by_policy.append(range(start, start + sum(map(len, order.read_ranges(span)))))
        by_request = (indices for span in self._switch.all_pins for indices in order.read_ranges(span))
        cache.pinned = Pinned(by_policy, by_request)
