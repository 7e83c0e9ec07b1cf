"""Finds sessions by key, and locks each for one request at a time. A stale copy is reloaded from the store."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.state import Change, ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.exchanges import Tree
from kvkeep_server.sessions.indexes import Indexes
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Holder, Record
from kvkeep_server.sessions.snapshots import Snapshots
from kvkeep_server.settings import Settings
from kvkeep_server.store.base import Key, StoreError

GRACE_SECONDS = 0.05  # a client's next request can arrive before we see that it disconnected from its last one
ERASE_SECONDS = 2
logger = logging.getLogger("kvkeep")


def unknown_session(key: Key) -> ApiError:
    problem = f"there is no session {key.session_id!r}; GET /sessions lists them"
    return ApiError(404, "unknown_session", problem, "session_id")


def _name_is_taken(key: Key) -> ApiError:
    return ApiError(409, "session_exists", f"session {key.session_id!r} exists; choose another id", "session_id")


class Directory:
    def __init__(
        self,
        settings: Settings,
        toolkit: Toolkit,
        archive: Archive,
        snapshots: Snapshots,
        indexes: Indexes,
        memory: Memory,
        admission: Admission,
    ) -> None:
        self._settings, self._toolkit, self._indexes = settings, toolkit, indexes
        self._archive, self._snapshots, self._memory, self._admission = archive, snapshots, memory, admission
        self.stored = archive.store.count()
        self.loads = 0
        self._new: set[Record] = set()  # they count against --max-sessions, although they are not stored yet
        self._counting = asyncio.Lock()

    async def running(self, key: Key) -> Record | None:
        """Return the session's record if a turn is still running on it after GRACE_SECONDS, and otherwise None.

        A cancelled turn, or a use that is not a turn, is waited for until it ends.
        """
        has_waited = False
        while (record := self._memory.named.get(key)) and record.busy:
            is_ending = record.holder is None or record.holder.cancelled
            if has_waited and not is_ending:
                return record
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(record.free.wait(), None if is_ending else GRACE_SECONDS)
            has_waited = True
        return None

    @contextlib.asynccontextmanager
    async def hold(self, key: Key | None, holder: Holder | None = None, refresh: bool = True) -> AsyncIterator[Record]:
        """Lock a session for exclusive use, or raise a 409 if a turn is running on it.

        An unknown key gives a new, empty session. A key of None gives a temporary session that is never stored.
        """
        if key and await self.running(key):
            problem = f"session {key.session_id!r} is in the middle of a turn"
            raise ApiError(409, "session_busy", f"{problem}; wait for its end", "session_id")
        record = Record(Conversation(self._toolkit), key)
        record = self._memory.named.setdefault(key, record) if key else record
        record.holder = holder
        record.free.clear()
        try:
            if key and refresh:
                await self.refresh(record)
            yield record
        finally:
            record.holder, record.in_use = None, False
            record.free.set()
            self._new.discard(record)
            self._memory.touch(record)
            self._memory.settle(record)
            self._admission.wake()

    async def refresh(self, record: Record) -> None:
        if record.head or not record.is_remembered:  # a chat that was never stored cannot have changed there
            was_loaded = await self._archive.refresh(record)
            self.loads += was_loaded  # not across the await, during which other requests add to it
            self._memory.settle(record)

    async def make_room_in_store(self, record: Record) -> bool:
        """Count a new session against --max-sessions, deleting the oldest chats if need be. False if it cannot fit."""
        async with self._counting:
            if record in self._new:
                return True
            excess = await self.count() + sum(not each.head for each in self._new) + 1 - self._settings.max_sessions
            if excess > 0 and len(await self._expire(0, chats_only=True, most=excess)) < excess:
                return False
            self._new.add(record)
            return True

    async def check_new(self, record: Record, must_be_stored: bool = False) -> None:
        """A chat is refused only if it `must_be_stored`."""
        is_new = record.key and not record.exists and (must_be_stored or not record.is_chat)
        if is_new and not await self.make_room_in_store(record):
            problem = f"the store holds its limit of {self._settings.max_sessions} sessions"
            raise ApiError(
                429, "too_many_sessions", f"{problem}; delete some, or raise --max-sessions", "session_id", retry=True
            )

    async def check_store_size(self) -> None:
        if await self._archive.is_full():
            problem = f"sessions' logs fill the store's {self._archive.quota.limit} bytes"
            raise ApiError(429, "store_full", f"{problem}; delete some sessions, or raise --store-size", retry=True)

    async def count(self) -> int:
        self.stored = await self._archive.call(self._archive.store.count)
        return self.stored

    async def delete(self, key: Key) -> None:
        existed = False
        while (record := self._memory.named.get(key)) and record.busy:
            if record.holder:
                record.holder.cancel(ApiError(404, "unknown_session", "the session was deleted", "session_id"))
                existed = True
            await record.free.wait()
        async with self.hold(key, refresh=False) as record:
            existed |= await self._archive.call(self._archive.store.delete, key) or record.is_remembered
            self._clear(record)
        if not existed:
            raise unknown_session(key)

    async def check_free(self, key: Key) -> None:
        in_memory, stored = self._memory.named.get(key), await self._archive.call(self._archive.store.head, key)
        if stored or (in_memory and in_memory.exists):
            raise _name_is_taken(key)

    async def create(self, key: Key, state: ConversationState, origin: Record | None = None) -> None:
        """Store a new session. It gets no K/V in memory until its first turn has been admitted."""
        async with self.hold(key) as record:
            if record.exists:
                raise _name_is_taken(key)
            await self.check_store_size()
            await self.check_new(record)
            record.conversation = Conversation(self._toolkit, state)
            await self._archive.commit(record, Change())
            if origin:
                origin.in_use = True
                await self._snapshots.copy(origin, record)
                await self._indexes.copy(origin, record)

    async def keep_tidy(self) -> None:
        """For as long as the server runs, delete idle sessions, and erase deleted ones from the store's files."""
        idle_seconds, next_expiry = self._settings.expire_seconds, 0.0
        while True:
            self._memory.prefixes.expire(idle_seconds)
            try:
                if idle_seconds and time.monotonic() >= next_expiry:
                    next_expiry = time.monotonic() + min(60, idle_seconds / 4)
                    for record in list(self._memory.named.values()):
                        if not record.head and not record.busy and time.time() - record.updated > idle_seconds:
                            self._clear(record)
                    while await self._expire(idle_seconds):
                        pass
                await self._archive.call(self._archive.store.erase_deleted)
                await asyncio.to_thread(self._archive.quota.tidy)
            except StoreError as error:
                logger.warning("idle sessions could not be deleted: %s", error)
            await asyncio.sleep(min(ERASE_SECONDS, idle_seconds / 4 or ERASE_SECONDS))

    async def _expire(self, idle_seconds: float, chats_only: bool = False, most: int = 16) -> list[Key]:
        busy = {key for key, record in self._memory.named.items() if record.busy}
        keys = await self._archive.call(self._archive.store.expire, idle_seconds, busy, chats_only, most)
        for record in filter(None, map(self._memory.named.get, keys)):
            if not record.busy:
                self._clear(record)
        return keys

    def _clear(self, record: Record) -> None:
        """Forget a session that is not in the store."""
        record.head, record.is_remembered, record.is_chat = None, False, False
        self._memory.drop(record)
        record.conversation, record.tree = Conversation(self._toolkit), Tree()
