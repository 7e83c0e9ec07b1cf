"""Named sessions: one user at a time, always equal to the store."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator

from kvkeep.engine.thread import EngineThread
from kvkeep.models.load import Model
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
    def __init__(
        self,
        settings: Settings,
        model: Model,
        engine: EngineThread,
        archive: Archive,
        memory: Memory,
        admission: Admission,
    ) -> None:
        self._settings, self._model, self._engine = settings, model, engine
        self._archive, self._memory, self._admission = archive, memory, admission
        self.stored = archive.store.count()
        self.loads = 0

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
            self._memory.touch(record)
            self._memory.settle(record)
            self._admission.wake()

    async def check_new(self, record: Record) -> None:
        if record.key and not record.head and await self.count() >= (limit := self._settings.max_sessions):
            problem = f"the store holds its limit of {limit} sessions; delete some, or raise --max-sessions"
            raise ApiError(429, "too_many_sessions", problem, "session_id", retry=True)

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
                await self._copy(origin, fork, json.loads(origin.head.summary)["last_turn"])

    async def _copy(self, origin: Record, fork: Record, last_turn: dict[str, object] | None) -> None:
        session, backend = origin.session, self._model.backend
        origin.pinned = True
        await self._archive.restore(origin)

        def duplicate() -> None:
            fork.session, session.resume = session.copy(), None
            if fork.session.resume:
                fork.session.open(backend, 0)

        fork.pinned = True
        await asyncio.wrap_future(self._engine.call(duplicate))
        try:
            await self._archive.commit(fork, 0, 0, last_turn)
            if not self._memory.has_room(fork, fork.session.allocated_bytes):
                await self._archive.snapshot(fork)
        finally:
            if not fork.head or not self._memory.has_room(fork, fork.session.allocated_bytes):
                fork.session.unload()

    async def expire(self) -> None:
        """Runs for as long as the server does."""
        idle = self._settings.expire_seconds
        while idle:
            try:
                while keys := await self._archive.call(self._archive.store.expire, idle):
                    for record in filter(None, map(self._memory.named.get, keys)):
                        if not record.busy:
                            self._memory.drop(record)
            except StoreError as error:
                logger.warning("idle sessions could not be deleted: %s", error)
            await asyncio.sleep(min(60, idle / 4))
