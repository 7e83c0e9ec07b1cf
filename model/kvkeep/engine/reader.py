"""Reads a log into a cache.

A new turn, a replay and a rebuild all work this way: the reader catches up with the log.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Floats, Integers
from kvkeep.backends.state import FixedState
from kvkeep.cache.base import Cache
from kvkeep.cache.kinds import new_cache
from kvkeep.cache.pinned import Pinned
from kvkeep.cache.scored import ScoredCache
from kvkeep.engine.log import Log, Recall, Switch
from kvkeep.engine.read_order import RECALLED, ReadOrder
from kvkeep.engine.snapshot import Loaded, Snapshot, Start, best_start
from kvkeep.engine.state_checkpoints import CheckpointRule, Choice, StateCheckpoint
from kvkeep.models.shares import Shares
from kvkeep.policies.base import Policy
from kvkeep.policies.entries import Entries


class Reader:
    """A cursor in a session's log, with the cache and the fixed state built from everything before it.

    Each engine step calls `prepare`, `take` and `accept`, in that order.
    """

    def __init__(self, backend: Backend, log: Log, start: Start | None = None, takes_cache: bool = False) -> None:
        """Begin at `start`, or else at the log's last rebuild.

        With `takes_cache`, the reader uses the snapshot's K/V in place instead of copying it, so that snapshot must not
        be used again.
        """
        start = start or best_start(log, 0, ())
        loaded = start.snapshot.loaded if start.snapshot else None
        self.backend, self.log = backend, log
        self.position = start.position  # the next token of the stream to read
        self.applied = start.applied  # the next event to apply
        self.order = loaded.order.copy() if loaded and not start.is_cut else ReadOrder()
        self.hidden = loaded.hidden if loaded and not start.is_cut else None
        self.restarts = 0  # how often a learned position table has run out since this reader was made
        # Two queues that must be read before the next token of the stream. `_recalled` holds recalled token ids.
        # `_to_reread` holds the read indices of the tokens to read again after a learned position table has run out.
        self._recalled: Sequence[int] = ()
        self._to_reread = np.empty(0, np.int64)
        self._switch = log.switch_before(self.applied)  # the one that holds now
        self._has_just_skimmed = False
        policy = self._switch.policy
        self.cache = self._cache_from(loaded.cache, start, takes_cache) if loaded else new_cache(backend, policy, False)
        self._set_pins(self.cache)

        states = start.snapshot.states if start.snapshot else {}
        self._state: FixedState | None = None  # made from `_saved` for the first chunk, if the model has fixed state
        self._saved = states.get(start.position)  # a copy of the fixed state as it is now, if there is one
        self._is_state_ahead = False  # true from staging a chunk until accepting it, since a step changes the state
        self.hidden = self._saved.hidden if self._saved else self.hidden
        self._checkpoints = {at: each for at, each in states.items() if each and at <= start.position}
        self._choose_checkpoints: Callable[[int, Collection[int]], Choice] | None = None
        self._checkpoint_due: int | None = None

    def _cache_from(self, source: Cache, start: Start, takes_cache: bool) -> Cache:
        policy = self._switch.policy
        if takes_cache and not start.is_cut:
            return source
        slab = source.slab if takes_cache and source.policy.limit == policy.limit else None
        cache = new_cache(self.backend, policy, isinstance(source, ScoredCache) and not start.is_cut, slab)
        cache.most_entries = source.most_entries if slab else 0
        cache.fill(source.contents().first(start.position) if start.is_cut else source.contents())
        return cache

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
        return not self.inserted and not self.cache.is_ahead and not self._is_state_ahead

    @property
    def backlog(self) -> int:
        """The number of tokens left to read, ignoring recalls and skims that have not been applied yet."""
        return len(self.log.tokens) - self.position + self.inserted

    @property
    def evicted(self) -> int:
        return self.cache.tokens_read - self.cache.entries - len(self._to_reread)

    @property
    def can_cut_back(self) -> bool:
        cache = self.cache
        return self.order.is_plain and cache.entries == cache.tokens_read == cache.table_row

    def snapshot(self) -> Snapshot:
        """Return a snapshot that shares the reader's K/V. It is valid only until the reader next moves."""
        assert self.at_rest
        own = {self.position: self._save_state()} if self.backend.state_bytes and self.hidden is not None else {}
        states = own | self._checkpoints if self.can_cut_back else own
        loaded = Loaded(self.cache, self.order, self.hidden)
        return Snapshot(self.log, self.position, self.applied, self.cache.entries, self.can_cut_back, loaded, states)

    def keep_checkpoints(self, rule: CheckpointRule, most: int) -> None:
        """From now on, take and drop state checkpoints as `rule` says, keeping at most `most` of them."""
        self._choose_checkpoints = partial(rule.choose, most=most)
        self._thin_checkpoints()

    def _thin_checkpoints(self) -> None:
        choose = self._choose_checkpoints if self.can_cut_back else None
        kept, self._checkpoint_due = choose(self.position, self._checkpoints) if choose else Choice([], None)
        self._checkpoints = {at: self._checkpoints[at] for at in kept}

    def _save_state(self) -> StateCheckpoint:
        if not self._saved:
            assert self._state and self.hidden is not None
            self._saved = StateCheckpoint(self._state.save(), self.hidden)
        return self._saved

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
        if wanted and not self.cache.room(wanted):  # `auto` begins to sum attention, in the same slab
            self._move_to(new_cache(self.backend, self.cache.policy, is_scoring=True, slab=self.cache.slab))
        return self.cache.room(self._state_room(wanted))

    def _state_room(self, wanted: int) -> int:
        """Return how many of `wanted` tokens the fixed state can take in one chunk.

        A chunk also ends where the next state checkpoint is due.
        """
        if not wanted or not self.backend.state_bytes:
            return wanted
        if not self._state:
            self._state = FixedState(self.backend)
            if self._saved:
                self._state.restore(self._saved.state)
        if not self.can_cut_back:
            self._thin_checkpoints()
        return self._state.room(min(wanted, self._checkpoint_due - self.position) if self._checkpoint_due else wanted)

    def take(self, count: int, drafts: Sequence[int] = ()) -> Chunk:
        """Stage the next chunk, of `count` tokens or fewer. `count` is at most what `prepare` returned.

        `drafts` are guesses at the tokens after the log's last. As many as there is room for join the chunk.
        """
        chunk = self._stage(self._state_room(count + len(drafts)), drafts)
        if self._state:
            self._state.stage(chunk, has_drafts=bool(drafts))
            self._saved, self._is_state_ahead = None, True
        return chunk

    def _stage(self, count: int, drafts: Sequence[int]) -> Chunk:
        cache, shape = self.cache, self.backend.shape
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
        """Add the chunk that the model has just read to the cache, and advance.

        `hidden` has a row for each token that is kept. Rejected drafts have none.
        """
        self.cache.accept(chunk, len(hidden))
        if self._state:
            self._state.accept(chunk, len(hidden))
            self._is_state_ahead = False
        count, self.hidden = len(hidden), hidden[-1].copy()
        if len(self._to_reread):
            self._to_reread = self._to_reread[count:]
        elif self._recalled:
            self._recalled = self._recalled[count:]
        else:
            self.position, self._has_just_skimmed = self.position + count, False
            if self.position == self._checkpoint_due:
                self._checkpoints[self.position] = self._save_state()
                self._thin_checkpoints()

    @property
    def shares(self) -> Shares | None:
        """The session's shares, or None if it has none that fit this model's heads.

        This property, `token_ids` and `roles` implement the `SessionFacts` protocol for the cache.
        """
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
        is_plain = earlier.entries == earlier.tokens_read <= policy.plain_entries
        self._move_to(new_cache(self.backend, policy, is_scoring=not is_plain))

    def _move_to(self, cache: Cache) -> None:
        self._set_pins(cache)
        cache.inherit(self.cache.contents(), self.cache.policy, self)
        self.cache = cache

    def _set_pins(self, cache: Cache) -> None:
        """Convert the pinned positions to read indices, which every recall and skim before them shifts."""
        order, by_policy = self.order, []
        for span in cache.policy.pinned:
            start = order.read_index(span[0])
            by_policy.append(range(start, start + sum(map(len, order.read_ranges(span)))))
        by_request = (indices for span in self._switch.all_pins for indices in order.read_ranges(span))
        cache.pinned = Pinned(by_policy, by_request)


def copy_of(snapshot: Snapshot) -> Snapshot:
    """Copy a snapshot together with its K/V. Its saved fixed state is immutable, so the copy shares that."""
    assert snapshot.loaded
    start = Start(snapshot.position, snapshot.applied, snapshot.entries, snapshot)
    return Reader(snapshot.loaded.cache.backend, snapshot.log, start).snapshot()
