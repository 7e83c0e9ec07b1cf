"""The cap on all K/V, and who gives way under it."""

import time

from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.record import Record
from kvkeep_server.store.base import Key

MOST_RECORDS = 8192  # however small their caches, since each has a log and memory mappings too


class Memory:
    def __init__(self, capacity: int, archive: Archive) -> None:
        self.capacity, self._archive = capacity, archive
        self.allocated = 0
        self.records: dict[Record, None] = {}  # those with a charge, least recently used first
        self.named: dict[Key, Record] = {}  # those with a charge, and those in use

    def charge(self, record: Record, size: int) -> None:
        self.allocated += size - record.charged
        record.charged = size
        if size:
            self.records[record] = None
        else:
            self.records.pop(record, None)

    def touch(self, record: Record) -> None:
        record.used_at = time.monotonic()
        if record in self.records:
            self.records[record] = self.records.pop(record)

    def settle(self, record: Record) -> None:
        """Charge the record for what it holds now, and forget it if that is nothing."""
        if not record.lasting:
            record.session.unload()
        self.charge(record, record.session.allocated_bytes)
        if record.charged or record.busy:
            return
        if record.key and self.named.get(record.key) is record:
            del self.named[record.key]
        if on_drop := record.on_drop:
            record.on_drop = None
            on_drop()

    def drop(self, record: Record) -> None:
        """Free the K/V of a record whose turn is not running."""
        record.session.unload()
        self.settle(record)

    def has_room(self, record: Record, size: int) -> bool:
        counted = record in self.records or len(self.records) < MOST_RECORDS
        return counted and self.allocated - record.charged + size <= self.capacity

    def could_make_room(self, size: int) -> bool:
        return size + sum(record.charged for record in self.records if record.pinned) <= self.capacity

    async def give_way(self, to: Record) -> bool:
        """Free one thing: a checkpoint if there is one, else the least recently used cache. False if none can go."""
        movable = [record for record in self.records if not record.pinned and record is not to]
        if spare := next((record for record in movable if record.session.checkpoint and not record.busy), None):
            spare.session.checkpoint = spare.session.resume = None
            self.settle(spare)
        elif movable:
            # A session whose turn is waiting goes last.
            victim = min(movable, key=lambda record: record.busy)
            await self._archive.snapshot(victim)
            if not victim.pinned:
                self.drop(victim)
        return bool(movable)
