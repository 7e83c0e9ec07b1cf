"""The cap on all K/V, and which K/V is dropped to stay under it."""

import asyncio

from kvkeep_server.sessions.prefixes import Prefixes
from kvkeep_server.sessions.record import Record
from kvkeep_server.sessions.snapshots import Snapshots
from kvkeep_server.store.base import Key

MOST_RECORDS = 8192  # the most sessions with K/V in memory; even a tiny cache needs a log and memory mappings


class Memory:
    def __init__(self, capacity: int, snapshots: Snapshots, prefixes: Prefixes) -> None:
        self.capacity, self._snapshots, self.prefixes = capacity, snapshots, prefixes
        self._charged = 0
        # Held to admit a turn, and to call `free_one`. No turn may start on a cache while `free_one` is saving it.
        self.lock = asyncio.Lock()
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

    def demote(self, record: Record) -> None:
        """Make its K/V the first to go."""
        if record in self.records:
            self.records = {record: None} | self.records

    def settle(self, record: Record) -> None:
        """Charge the record for what it holds now, and forget it if there is no more reason to keep it."""
        if not record.exists:
            record.session.unload()
        self.charge(record, record.session.allocated_bytes)
        is_needed = record.charged or record.busy or record.is_remembered
        if not is_needed and record.key and self.named.get(record.key) is record:
            del self.named[record.key]

    def drop(self, record: Record) -> None:
        """Free the K/V of a record that is not in use."""
        record.session.unload()
        self.settle(record)

    def has_room(self, record: Record, size: int) -> bool:
        counted = record in self.records or len(self.records) < MOST_RECORDS
        return counted and self.allocated - record.charged + size <= self.capacity

    def could_make_room(self, size: int) -> bool:
        """Whether `size` bytes would fit if all K/V that is not in use were dropped."""
        return size + sum(record.charged for record in self.records if record.in_use) <= self.capacity

    async def free_one(self, sparing: Record) -> bool:
        """Free a checkpoint if there is one, and otherwise the least recently used cache or prefix.

        False if nothing can go.
        """
        idle = [record for record in self.records if not record.in_use and record is not sparing]
        victim = min(idle, key=lambda record: record.busy, default=None)  # one whose turn is in the queue goes last
        prefix_used = self.prefixes.oldest_use
        if spare := next((record for record in idle if record.session.checkpoint and not record.busy), None):
            spare.session.checkpoint = spare.session.resume = None
            self.settle(spare)
        elif prefix_used and (victim is None or victim.busy or prefix_used <= victim.updated):
            self.prefixes.drop_oldest()
        elif victim:
            await self._snapshots.save(victim)
            if not victim.in_use:
                self.drop(victim)
        return bool(idle or prefix_used)
