"""Keeps caches that were just read, so that a prompt which begins in the same way is not read again."""

import time
from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from kvkeep.cache.sizing import allocated_bytes, fixed_state_bytes
from kvkeep.engine.log import Log
from kvkeep.engine.snapshot import SHARED_BLOCK, Snapshot, best_start
from kvkeep.engine.turn import Turn
from kvkeep.recall.index import Index
from kvkeep.spans import common_start
from kvkeep_server.store.base import Key

FEWEST_SAVED = 64  # a prefix is kept or used only if it saves reading this many tokens
MOST_PREFIXES = 256
KEEP_SECONDS = 600  # after its last use
MEMORY_SHARE = 0.25  # of --cache-memory, at most


class Use(NamedTuple):
    source: Key  # the session that left the prefix. The id is empty for a request without a session.
    nbytes: int
    time: float


class Prefixes:
    """Snapshots that turns have left behind. Any turn under the same API key may start from one.

    The recall index of a request that left no session behind is kept in the same way, and within the same limits.
    """

    def __init__(self, cache_memory: int, is_on: bool) -> None:
        self.capacity = int(cache_memory * MEMORY_SHARE) if is_on else 0
        self.nbytes = 0
        self._kept = OrderedDict[Snapshot | Index, Use]()  # least recently used first

    @property
    def oldest_use(self) -> float | None:
        return next(iter(self._kept.values())).time if self._kept else None

    def like(self, owner: str, log: Log) -> list[Snapshot]:
        """Return the owner's prefixes that begin with the same FEWEST_SAVED tokens as the log."""
        start = log.tokens[:FEWEST_SAVED]
        own = (each for each, use in self._kept.items() if use.source.owner == owner and isinstance(each, Snapshot))
        return [each for each in own if each.log.tokens[:FEWEST_SAVED] == start]

    def plan_copies(self, owner: str, turn: Turn, start: int, first: int, skips_plain: bool) -> tuple[set[int], int]:
        """Choose the positions at which to copy a turn's cache as prefixes. Returns them, and the bytes to reserve.

        They are positions from which another turn is likely to start. The turn reads from `start`, and its system
        message ends at `first`. With `skips_plain`, no copy is made where the session's own cache can be cut back
        instead.
        """
        log, policy, end = turn.log, turn.plan.policy, turn.plan.read_end - 1
        alike = (min(common_start(each.log.tokens, log.tokens), each.position) for each in self.like(owner, log))
        parting = max(alike, default=0) // SHARED_BLOCK * SHARED_BLOCK
        wanted = {min(each, end) for each in (max(log.plain_end(), first), parting, end)}
        positions, last = set(), start
        for position in sorted(wanted):
            # A chat keeps its checkpoint anyway, and so does not need another copy from just after it.
            follows_checkpoint = last and 0 < position - (turn.checkpoint_at or position) < FEWEST_SAVED
            is_served = skips_plain and position <= log.plain_end()
            if position - last >= FEWEST_SAVED and not follows_checkpoint and not is_served:
                positions.add(last := position)
        backend = turn.model.backend
        size = sum(
            allocated_bytes(backend, policy, at) + fixed_state_bytes(backend, at) + log.nbytes for at in positions
        )
        # Each copy also has the turn's state checkpoints, as far as the prefixes' memory goes.
        return positions, max(size, min(size + len(positions) * turn.wanted_for_states(), self.capacity))

    def add(self, source: Key, prefix: Snapshot) -> bool:
        """Keep a prefix, dropping any that it makes redundant, and return whether it was kept.

        If it was, its K/V must never be changed again.
        """
        prefix = prefix.within(self.capacity - prefix.log.nbytes)
        if (size := prefix.nbytes + prefix.log.nbytes) > self.capacity or prefix.position < FEWEST_SAVED:
            return False
        # It takes over the cuts of those that it replaces. If they were lost, that would confirm a guess at its text.
        cuts = set[int]()
        for kept in self.like(source.owner, prefix.log):
            if best_start(kept.log, kept.position + 1, [replace(prefix, shared_cuts=None)]).position == kept.position:
                cuts.update(kept.shared_cuts or ())
                self.drop(kept)
        self._keep(prefix.shared(cuts), Use(source, size, time.time()))
        return True

    def indexes(self, source: Key, of_others: bool) -> list[Index]:
        """Return the indexes that were left for this session, and with `of_others` all those of its owner."""
        own = (
            each
            for each, use in self._kept.items()
            if use.source == source or (of_others and use.source.owner == source.owner)
        )
        return [each for each in own if isinstance(each, Index)]

    def add_index(self, source: Key, index: Index) -> None:
        if index.nbytes <= self.capacity:
            self._keep(index, Use(source, index.nbytes, time.time()))

    def drop(self, kept: Snapshot | Index) -> None:
        if use := self._kept.pop(kept, None):
            self.nbytes -= use.nbytes

    def _keep(self, kept: Snapshot | Index, use: Use) -> None:
        self.drop(kept)
        self._kept[kept], self.nbytes = use, self.nbytes + use.nbytes
        while self.nbytes > self.capacity or len(self._kept) > MOST_PREFIXES:
            self.drop_oldest()

    def touch(self, snapshot: Snapshot | None) -> None:
        """Mark the snapshot as recently used, if it is a prefix."""
        if snapshot and (use := self._kept.pop(snapshot, None)):
            self._kept[snapshot] = use._replace(time=time.time())

    def drop_from(self, source: Key) -> None:
        """Drop the prefixes that a session has left, so that text which was erased from it is not found in them."""
        for prefix in [each for each, use in self._kept.items() if use.source == source]:
            self.drop(prefix)

    def drop_oldest(self) -> None:
        self.nbytes -= self._kept.popitem(last=False)[1].nbytes

    def expire(self, idle_seconds: float) -> None:
        while (used := self.oldest_use) and time.time() - used > min(KEEP_SECONDS, idle_seconds or KEEP_SECONDS):
            self.drop_oldest()
