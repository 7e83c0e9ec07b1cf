"""Enforces --cache-memory, the cap on all K/V and recall indexes, by choosing which idle ones to drop."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from kvkeep.engine.snapshot import Snapshot
from kvkeep.recall.index import Index
from kvkeep_server.memory.prefixes import Prefixes
from kvkeep_server.memory.session_logs import SessionLogs
from kvkeep_server.residents.resident import Resident
from kvkeep_server.residents.snapshots import QUICKLY_SAVED, Snapshots
from kvkeep_server.store.base import Key

MOST_RESIDENTS = 8192  # the most sessions with K/V in memory; even a tiny cache needs a log and memory mappings
# A busy server grows by about this much beside its caches: step buffers, threads, code and the heap's gaps.
WORKING_BYTES = 72 << 20
UNRESERVED_BYTES = 16 << 20  # of a small cap, caches get this much and a third of the rest


class Memory:
    """Counts the bytes that each session is charged for, and frees idle ones when a turn needs room."""

    def __init__(self, capacity: int, snapshots: Snapshots, prefixes: Prefixes) -> None:
        self.capacity, self._snapshots, self.prefixes = capacity, snapshots, prefixes
        self._charged, self.logs = 0, SessionLogs(capacity)
        self.changed = asyncio.Event()  # set when a waiting turn may have become able to start
        self.residents = OrderedDict[Resident, None]()  # those that are charged for K/V, least recently used first
        self.named: dict[Key, Resident] = {}  # every resident that has a key: charged, held by a request, or remembered

    @property
    def allocated(self) -> int:
        return self._charged + self.prefixes.nbytes

    @property
    def shared_capacity(self) -> int:
        """The bytes that caches may take together. The rest of the cap is for working memory and the sessions' logs."""
        most_reserved = max(0, self.capacity - UNRESERVED_BYTES) * 2 // 3
        return self.capacity - min(WORKING_BYTES + self.logs.nbytes, most_reserved)

    def fits(self, size: int, beside: int) -> bool:
        """Whether `size` bytes fit beside so many others. A cache that is alone may have the whole cap."""
        return size + beside <= (self.shared_capacity if beside else self.capacity)

    def charge(self, resident: Resident, size: int) -> None:
        self._charged += size - resident.charged
        resident.charged = size
        if size:
            self.residents[resident] = None
        else:
            self.residents.pop(resident, None)

    def touch(self, resident: Resident) -> None:
        self.logs.touch(resident)
        if resident in self.residents:
            self.residents.move_to_end(resident)

    def settle(self, resident: Resident) -> None:
        """Set the resident's charge to the bytes that it holds now, and remove it from `named` if nothing needs it."""
        if not resident.exists:
            resident.session.unload()
        self.charge(resident, resident.session.nbytes)
        is_needed = resident.charged or resident.busy or resident.is_remembered
        if not is_needed and resident.key and self.named.get(resident.key) is resident:
            del self.named[resident.key]
        if resident.key and self.named.get(resident.key) is resident:
            self.logs.count(resident)
        else:
            self.logs.forget(resident)

    def drop(self, resident: Resident) -> None:
        """Free the K/V of a resident that is not in use."""
        if resident.saving:
            resident.saving.cancel()
            resident.saving = None
            self.changed.set()
        resident.session.unload()
        self.settle(resident)

    def has_room(self, resident: Resident | None, size: int) -> bool:
        counted = resident in self.residents or len(self.residents) < MOST_RESIDENTS
        return counted and self.fits(size, self.allocated - (resident.charged if resident else 0))

    def keep_as_prefix(self, source: Key, snapshot: Snapshot) -> bool:
        """Keep a session's discarded cache as a prefix, if it fits in free memory. Returns whether it was kept."""
        snapshot = snapshot.within(self.shared_capacity - self.allocated - snapshot.log.nbytes)
        return self.has_room(None, snapshot.nbytes + snapshot.log.nbytes) and self.prefixes.add(source, snapshot)

    def keep_index(self, source: Key, index: Index) -> None:
        """Keep the index of a request that leaves no session, if it fits in free memory."""
        if index.segments and self.has_room(None, index.nbytes):
            self.prefixes.add_index(source, index)

    def in_use_beside(self, resident: Resident | None) -> int:
        """Return the bytes of the other residents' K/V that cannot be dropped now."""
        return sum(each.charged for each in self.residents if each.in_use and each is not resident)

    def could_make_room(self, size: int, resident: Resident | None = None) -> bool:
        return self.fits(size, self.in_use_beside(resident))

    def make_room(self, resident: Resident | None, size: int, is_short: bool = False) -> bool:
        """Free memory until `resident` can have `size` bytes, and say whether it can have them now.

        An unsaved cache is saved before it is freed. This then returns False, and `changed` is set when the save ends.
        With `is_short`, a large unsaved cache is dropped instead, and its session later replays part of its log.
        """

        def may_wait_for(victim: Resident) -> bool:
            return not is_short or self._snapshots.unsaved_bytes(victim) <= QUICKLY_SAVED

        while not self.has_room(resident, size):
            idle = [each for each in self.residents if not each.in_use and each is not resident]
            leaving = [each for each in idle if each.saving and may_wait_for(each)]
            freed = sum(each.charged for each in (resident, *leaving) if each)
            if leaving and self.fits(size, self.allocated - freed):
                return False
            if not self._free_one([each for each in idle if each not in leaving], may_wait_for):
                return False
        return True

    def shed_excess(self) -> None:
        """Free idle memory if the total is over the cap, or the sessions' logs are over their bound.

        The first can happen because a recall index's size is known only once it has been built.
        """
        for resident in self.logs.excess():
            resident.is_remembered = False
            if not self._snapshots.unsaved_bytes(resident):
                self.drop(resident)
            elif not resident.saving:
                resident.saving = asyncio.create_task(self._save_and_drop(resident))
        if self.allocated > self.capacity and self.residents:
            self.make_room(None, 0)

    def _free_one(self, idle: list[Resident], may_wait_for: Callable[[Resident], bool]) -> bool:
        """Free a checkpoint if there is one, and otherwise the least recently used cache or prefix."""
        # One whose turn is in the queue goes last, and before that one whose snapshot would be lost.
        victim = min(idle, key=lambda resident: (resident.busy, not may_wait_for(resident)), default=None)
        prefix_used = self.prefixes.oldest_use
        if spare := next((resident for resident in idle if resident.session.checkpoint and not resident.busy), None):
            spare.session.checkpoint = None
            self.settle(spare)
        elif prefix_used and (not victim or victim.busy or not may_wait_for(victim) or prefix_used <= victim.updated):
            self.prefixes.drop_oldest()
        elif victim and self._snapshots.unsaved_bytes(victim) and may_wait_for(victim):
            victim.saving = asyncio.create_task(self._save_and_drop(victim))
        elif victim:
            self.drop(victim)
        return bool(idle or prefix_used)

    async def _save_and_drop(self, resident: Resident) -> None:
        await self._snapshots.save(resident)
        resident.saving = None
        if not resident.in_use:
            self.drop(resident)
        self.changed.set()
