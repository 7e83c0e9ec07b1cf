"""Finds sessions by key, and locks each for one request at a time. A stale copy is reloaded from the store."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

from kvkeep.session.live import LiveSession
from kvkeep.session.state import Change, State
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Tree
from kvkeep_server.residents.resident import Holder, Resident
from kvkeep_server.resources import Resources
from kvkeep_server.store.base import Key, StoreError

GRACE_SECONDS = 0.05  # a client's next request can arrive before we see that it disconnected from its last one
ERASE_SECONDS = 2
CHAT_SECONDS = 30 * 86400  # for which an idle chat is kept, unless --expire-seconds is given
logger = logging.getLogger("kvkeep")


def unknown_session(key: Key) -> ApiError:
    problem = f"there is no session {key.session_id!r}; GET /sessions lists them"
    return ApiError(404, "unknown_session", problem, "session_id")


def _name_is_taken(key: Key) -> ApiError:
    return ApiError(409, "session_exists", f"session {key.session_id!r} exists; choose another id", "session_id")


class Directory:
    """All sessions, by key. It creates, locks, expires and deletes them."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._settings = resources, resources.settings
        self._archive, self._memory = resources.archive, resources.memory
        self.stored = self._archive.store.count()
        self.loads = 0
        self._new: set[Resident] = set()  # they count against --max-sessions, although they are not stored yet
        self._counting = asyncio.Lock()

    async def running(self, key: Key) -> Resident | None:
        """Return the session's resident if a turn is still running on it after GRACE_SECONDS, and otherwise None.

        If the session is locked by a cancelled turn, or for something other than a turn, wait until that ends.
        """
        has_waited = False
        while (resident := self._memory.named.get(key)) and resident.busy:
            is_ending = resident.holder is None or resident.holder.cancelled
            if has_waited and not is_ending:
                return resident
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(resident.free.wait(), None if is_ending else GRACE_SECONDS)
            has_waited = True
        return None

    @contextlib.asynccontextmanager
    async def hold(
        self, key: Key | None, holder: Holder | None = None, refresh: bool = True
    ) -> AsyncIterator[Resident]:
        """Lock a session for exclusive use, or raise a 409 if a turn is running on it.

        An unknown key gives a new, empty session. A key of None gives a temporary session that is never stored.
        """
        if key and await self.running(key):
            problem = f"session {key.session_id!r} is in the middle of a turn"
            raise ApiError(409, "session_busy", f"{problem}; wait for its end", "session_id")
        resident = Resident(key=key)
        resident = self._memory.named.setdefault(key, resident) if key else resident
        resident.holder = holder
        resident.free.clear()
        try:
            if key and refresh:
                await self.refresh(resident)
            yield resident
        finally:
            resident.holder, resident.in_use = None, False
            resident.free.set()
            self._new.discard(resident)
            self._memory.touch(resident)
            self._memory.settle(resident)
            self._resources.admission.wake()

    async def refresh(self, resident: Resident) -> None:
        if resident.version or not resident.is_remembered:  # a chat that was never stored cannot have changed there
            was_loaded = await self._archive.refresh(resident)
            self.loads += was_loaded  # not across the await, during which other requests add to it
            self._memory.settle(resident)

    async def make_room_in_store(self, resident: Resident) -> bool:
        """Count a new session against --max-sessions, deleting the oldest chats if need be. False if it cannot fit."""
        async with self._counting:
            if resident in self._new:
                return True
            excess = await self.count() + sum(not each.version for each in self._new) + 1 - self._settings.max_sessions
            if excess > 0 and len(await self._expire(0, chats_only=True, most=excess)) < excess:
                return False
            self._new.add(resident)
            return True

    async def check_new(self, resident: Resident, must_be_stored: bool = False) -> None:
        """Raise a 429 if the session is new and --max-sessions leaves no room for it.

        A chat is refused only if it `must_be_stored`.
        """
        is_new = resident.key and not resident.exists and (must_be_stored or not resident.is_chat)
        if is_new and not await self.make_room_in_store(resident):
            problem = f"the store holds its limit of {self._settings.max_sessions} sessions"
            remedy = "delete some, or raise --max-sessions"
            raise ApiError(429, "too_many_sessions", f"{problem}; {remedy}", "session_id", retry=True)

    async def check_store_size(self) -> None:
        if await self._archive.is_full():
            problem = f"sessions' logs fill the store's {self._archive.quota.limit} bytes"
            raise ApiError(429, "store_full", f"{problem}; delete some sessions, or raise --store-size", retry=True)

    async def count(self) -> int:
        self.stored = await self._archive.call(self._archive.store.count)
        return self.stored

    async def delete(self, key: Key) -> None:
        existed = False
        while (resident := self._memory.named.get(key)) and resident.busy:
            if resident.holder:
                resident.holder.cancel(ApiError(404, "unknown_session", "the session was deleted", "session_id"))
                existed = True
            await resident.free.wait()
        async with self.hold(key, refresh=False) as resident:
            existed |= await self._archive.call(self._archive.store.delete, key) or resident.is_remembered
            self._clear(resident)
            self._memory.prefixes.drop_from(key)
        if not existed:
            raise unknown_session(key)

    async def check_free(self, key: Key) -> None:
        in_memory, stored = self._memory.named.get(key), await self._archive.call(self._archive.store.version, key)
        if stored or (in_memory and in_memory.exists):
            raise _name_is_taken(key)

    async def create(self, key: Key, state: State, origin: Resident | None = None) -> None:
        """Store a new session. It gets no K/V in memory until its first turn has been admitted."""
        async with self.hold(key) as resident:
            if resident.exists:
                raise _name_is_taken(key)
            await self.check_store_size()
            await self.check_new(resident)
            await self._archive.commit(resident, state, Change())
            resident.session = LiveSession(state)
            if origin:
                origin.in_use = True
                await self._resources.snapshots.copy(origin, resident)
                await self._resources.indexes.copy(origin, resident)

    async def keep_tidy(self) -> None:
        """For as long as the server runs, delete idle sessions, and erase deleted ones from the store's files."""
        given, next_expiry = self._settings.expire_seconds, 0.0
        # A named session may be the only copy of its text, so it expires only if the operator asks for that.
        idle_seconds, chats_only = (CHAT_SECONDS, True) if given is None else (given, False)
        while True:
            self._memory.prefixes.expire(idle_seconds)
            try:
                if idle_seconds and time.monotonic() >= next_expiry:
                    next_expiry = time.monotonic() + min(60, idle_seconds / 4)
                    for resident in list(self._memory.named.values()):
                        if not resident.version and not resident.busy and time.time() - resident.updated > idle_seconds:
                            self._clear(resident)
                    while await self._expire(idle_seconds, chats_only):
                        pass
                await self._archive.call(self._archive.store.erase_deleted)
                await asyncio.to_thread(self._archive.quota.tidy)
            except StoreError as error:
                logger.warning("idle sessions could not be deleted: %s", error)
            await asyncio.sleep(min(ERASE_SECONDS, idle_seconds / 4 or ERASE_SECONDS))

    async def _expire(self, idle_seconds: float, chats_only: bool = False, most: int = 16) -> list[Key]:
        busy = {key for key, resident in self._memory.named.items() if resident.busy}
        keys = await self._archive.call(self._archive.store.expire, idle_seconds, busy, chats_only, most)
        for key in keys:
            self._memory.prefixes.drop_from(key)
            if (resident := self._memory.named.get(key)) and not resident.busy:
                self._clear(resident)
        return keys

    def _clear(self, resident: Resident) -> None:
        """Reset the resident to an empty session and free its K/V. The session must not be in the store."""
        resident.version, resident.is_remembered, resident.is_chat = None, False, False
        self._memory.drop(resident)
        resident.session, resident.tree = LiveSession(), Tree()
