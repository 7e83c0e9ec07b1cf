"""Named sessions: one user at a time, always equal to the store."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator

from kvkeep.engine.session import Session
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Holder, Record
from kvkeep_server.settings import Settings
from kvkeep_server.store.base import Key, StoreError

GRACE_SECONDS = 0.05  # a client's next request can arrive before the news that it left the last one
logger = logging.getLogger("kvkeep")


def unknown_session(key: Key) -> ApiError:
    return ApiError(
        404, "unknown_session", f"there is no session {key.session_id!r}; GET /sessions lists them", "session_id"
    )


class Directory:
    def __init__(self, settings: Settings, archive: Archive, memory: Memory, admission: Admission) -> None:
        self._settings = settings
        self._archive, self._memory, self._admission = archive, memory, admission
        self.stored = archive.store.count()
        self.loads = 0
        self._new: set[Record] = set()  # held, and counted against the limit before their first commit

    async def settled(self, key: Key) -> Record | None:
        """Wait out what is about to end. Gives the record if a turn still has it."""
        patient = True
        while (record := self._memory.named.get(key)) and record.busy:
            ending = record.holder is None or record.holder.cancelled
            if not ending and not patient:
                return record
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(record.free.wait(), None if ending else GRACE_SECONDS)
            patient = False
        return None

    @contextlib.asynccontextmanager
    async def hold(
        self, target: Key | Record, holder: Holder | None = None, refresh: bool = True
    ) -> AsyncIterator[Record]:
        if isinstance(target, Key):
            if await self.settled(target):
                problem = f"session {target.session_id!r} is in the middle of a turn"
                raise ApiError(409, "session_busy", f"{problem}; wait for its end", "session_id")
            record = self._memory.named.setdefault(target, Record(target))
        else:
            record = target
        record.holder = holder
        record.free.clear()
        try:
            if record.key and refresh:
                loaded = await self._archive.refresh(record)
                self.loads += loaded
                self._memory.settle(record)
            yield record
        finally:
            record.holder, record.pinned = None, False
            record.free.set()
            self._new.discard(record)
            self._memory.touch(record)
            self._memory.settle(record)
            self._admission.wake()

    async def check_new(self, record: Record) -> None:
        if not record.key or record.head:
            return
        if await self.count() + sum(not each.head for each in self._new) >= (limit := self._settings.max_sessions):
            problem = f"the store holds its limit of {limit} sessions; delete some, or raise --max-sessions"
            raise ApiError(429, "too_many_sessions", problem, "session_id", retry=True)
        self._new.add(record)

    async def count(self) -> int:
        self.stored = await self._archive.call(self._archive.store.count)
        return self.stored

    async def delete(self, key: Key) -> None:
        stopped = False
        while (record := self._memory.named.get(key)) and record.busy:
            if record.holder:
                record.holder.cancel(ApiError(404, "unknown_session", "the session was deleted", "session_id"))
                stopped = True
            await record.free.wait()
        async with self.hold(key, refresh=False) as record:
            found = await self._archive.call(self._archive.store.delete, key)
            record.session.unload()
        if not found and not stopped:
            raise unknown_session(key)

    async def copy(self, source: Key, target: Key) -> None:
        taken = ApiError(
            409, "session_exists", f"session {target.session_id!r} exists; choose another id", "session_id"
        )
        # Checked before it is held, so that two forks in opposite directions cannot wait for each other.
        existing = await self._archive.call(self._archive.store.head, target)
        if existing or source == target:
            raise taken
        async with self.hold(source) as origin:
            if not origin.head:
                raise unknown_session(source)
            async with self.hold(target) as fork:
                if fork.head:
                    raise taken
                await self.check_new(fork)
                # The fork gets no cache until its first turn has been let in.
                fork.session = Session(origin.session.log.copy(), origin.session.first, origin.session.state)
                await self._archive.commit(fork, 0, 0, json.loads(origin.head.summary)["last_turn"])
                await self._archive.snapshot(fork, origin)

    async def expire(self) -> None:
        """Runs for as long as the server does."""
        idle = self._settings.expire_seconds
        while idle:
            for record in list(self._memory.records):
                if record.on_drop and not record.busy and time.monotonic() - record.used_at > idle:
                    self._memory.drop(record)
            try:
                while keys := await self._archive.call(self._archive.store.expire, idle, self._busy()):
                    for record in filter(None, map(self._memory.named.get, keys)):
                        if not record.busy:
                            self._memory.drop(record)
            except StoreError as error:
                logger.warning("idle sessions could not be deleted: %s", error)
            await asyncio.sleep(min(60, idle / 4))

    def _busy(self) -> set[Key]:
        return {key for key, record in self._memory.named.items() if record.busy}
