"""The cap on all K/V and indexes, and which of them are dropped to stay under it."""

import asyncio
from collections.abc import Callable

from kvkeep_server.sessions.prefixes import Prefixes
from kvkeep_server.sessions.record import Record
from kvkeep_server.sessions.snapshots import QUICKLY_SAVED, Snapshots
from kvkeep_server.store.base import Key

MOST_RECORDS = 8192  # the most sessions with K/V in memory; even a tiny cache needs a log and memory mappings


class Memory:
    def __init__(self, capacity: int, snapshots: Snapshots, prefixes: Prefixes) -> None:
        self.capacity, self._snapshots, self.prefixes = capacity, snapshots, prefixes
        self._charged = 0
        self.changed = asyncio.Event()  # set when a waiting turn may have become able to start
        self.records: dict[Record, None] = {}  # those that are charged for K/V, least recently used first
        self.named: dict[Key, Record] = {}  # every record that has a key: charged, held by a request, or remembered

    @property
    def allocated(self) -> int:
        return self._charged + self.prefixes.nbytes

    def charge(self, record: Record, size: int) -> None:
        self._charged += size - record.charged
        record.charged = size
        if size:
            self.records[record] = None
        else:
            self.records.pop(record, None)

    def touch(self, record: Record) -> None:
        if record in self.records:
            self.records[record] = self.records.pop(record)

    def settle(self, record: Record) -> None:
        """Charge the record for what it holds now, and forget it if there is no more reason to keep it."""
        if not record.exists:
            record.conversation.unload()
        self.charge(record, record.conversation.allocated_bytes)
        is_needed = record.charged or record.busy or record.is_remembered
        if not is_needed and record.key and self.named.get(record.key) is record:
            del self.named[record.key]

    def drop(self, record: Record) -> None:
        """Free the K/V of a record that is not in use."""
        if record.saving:
            record.saving.cancel()
            record.saving = None
            self.changed.set()
        record.conversation.unload()
        self.settle(record)

    def has_room(self, record: Record | None, size: int) -> bool:
        counted = record in self.records or len(self.records) < MOST_RECORDS
        return counted and self.allocated - (record.charged if record else 0) + size <= self.capacity

    def could_make_room(self, size: int, record: Record | None = None) -> bool:
        """Whether `record` could have `size` bytes if all K/V that is not in use were dropped."""
        return size + sum(each.charged for each in self.records if each.in_use and each is not record) <= self.capacity

    def make_room(self, record: Record | None, size: int, is_short: bool = False) -> bool:
        """Free memory until `record` can have `size` bytes, and say whether it can have them now.

        A cache that the store lacks is freed only once its snapshot has been written, and `changed` is set then. A
        short turn waits only for a snapshot that is small. A session that loses a larger one replays part of its log.
        """

        def may_wait_for(victim: Record) -> bool:
            return not is_short or self._snapshots.unsaved_bytes(victim) <= QUICKLY_SAVED

        while not self.has_room(record, size):
            idle = [each for each in self.records if not each.in_use and each is not record]
            leaving = [each for each in idle if each.saving and may_wait_for(each)]
            if (
                leaving
                and self.allocated - sum(each.charged for each in (record, *leaving) if each) + size <= self.capacity
            ):
                return False
            if not self._free_one([each for each in idle if each not in leaving], may_wait_for):
                return False
        return True

    def shed_excess(self) -> None:
        """An index's size is known only once it has been made, so it can take the total past the cap."""
        if self.allocated > self.capacity and self.records:
            self.make_room(None, 0)

    def _free_one(self, idle: list[Record], may_wait_for: Callable[[Record], bool]) -> bool:
        """Free a checkpoint if there is one, and otherwise the least recently used cache or prefix."""
        # One whose turn is in the queue goes last, and before that one whose snapshot would be lost.
        victim = min(idle, key=lambda record: (record.busy, not may_wait_for(record)), default=None)
        prefix_used = self.prefixes.oldest_use
        if spare := next((record for record in idle if record.session.checkpoint and not record.busy), None):
            spare.session.checkpoint = spare.session.resume = None
            self.settle(spare)
        elif prefix_used and (not victim or victim.busy or not may_wait_for(victim) or prefix_used <= victim.updated):
            self.prefixes.drop_oldest()
        elif victim and self._snapshots.unsaved_bytes(victim) and may_wait_for(victim):
            victim.saving = asyncio.create_task(self._save_and_drop(victim))
        elif victim:
            self.drop(victim)
        return bool(idle or prefix_used)

    async def _save_and_drop(self, record: Record) -> None:
        await self._snapshots.save(record)
        record.saving = None
        if not record.in_use:
            self.drop(record)
        self.changed.set()
