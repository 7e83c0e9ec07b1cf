"""Moves sessions' logs between memory and the store, off the event loop."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from kvkeep.session.live import LiveSession
from kvkeep.session.saving.records import decode_state, encode_record, encode_summary
from kvkeep.session.state import Change, State
from kvkeep.session.toolkit import Toolkit
from kvkeep_server.residents.exchanges import Tree
from kvkeep_server.residents.format_2 import tree_from_format_2
from kvkeep_server.residents.resident import Resident
from kvkeep_server.store.base import Commit, ExchangeRow, Key, Store, StoreError, Version
from kvkeep_server.store.quota import Quota
from kvkeep_server.store.sqlite import SqliteStore
from kvkeep_server.threads import Threads

T = TypeVar("T")
HUNG_SECONDS = 5


def open_store(location: str, may_lose_turns: bool = False) -> Store:
    if "://" not in location:
        return SqliteStore(location)
    try:
        from kvkeep_server.store.redis import RedisStore
    except ImportError as error:
        raise StoreError("a store at a URL needs the extra `redis`: pip install '.[redis]'", "store") from error
    return RedisStore(location, may_lose_turns)


class Archive:
    """Loads sessions from the store and commits their turns. These store calls run in order, on one thread."""

    def __init__(self, store: Store, quota: Quota, toolkit: Toolkit, threads: Threads) -> None:
        self.store, self.quota, self._toolkit, self._threads = store, quota, toolkit, threads
        self._hung_at = 0.0

    async def call(self, action: Callable[..., T], *arguments: Any) -> T:
        """Run one of the store's methods on the store's thread.

        When a call times out, the calls queued behind it fail at once, instead of each waiting as long again.
        """
        queued_at = time.monotonic()

        def attempt() -> T:
            if queued_at < self._hung_at:
                raise StoreError("the session store does not answer")
            began = time.monotonic()
            try:
                return action(*arguments)
            except StoreError:
                if time.monotonic() - began > HUNG_SECONDS:
                    self._hung_at = time.monotonic()
                raise

        return await self._threads.store.run(attempt)

    async def refresh(self, resident: Resident) -> bool:
        """Reload the resident if the store has another version, as after another server's turn.

        Returns True if a session was loaded.
        """
        assert resident.key
        if await self.call(self.store.version, resident.key) == resident.version:
            return False
        stored = await self.call(self.store.load, resident.key)
        empty = State(), Tree()
        state, resident.tree = await asyncio.to_thread(self._decode, resident.key, *stored) if stored else empty
        resident.session, resident.version = LiveSession(state), stored[0] if stored else None
        resident.stored, resident.snapshot_tried_at, resident.has_unsaved_turns = None, 0, False
        resident.is_remembered &= resident.version is not None
        resident.is_chat = resident.version is not None and resident.version.chat_key is not None
        if resident.version:
            resident.name = (resident.version.chat_key or "").rpartition(":")[0] or None
            resident.created, resident.updated = resident.version.created, resident.version.updated
        return resident.version is not None

    def _decode(self, key: Key, version: Version, records: list[bytes], rows: list[ExchangeRow]) -> tuple[State, Tree]:
        state = decode_state(self._toolkit, version.summary, records)
        is_of_format_2 = version.chat_key and not rows and ":" not in version.chat_key
        tree = tree_from_format_2(key.session_id, state, records) if is_of_format_2 else Tree.decode(rows)
        return state, tree

    async def commit(self, resident: Resident, state: State, change: Change, drops_exchanges: bool = False) -> None:
        """Append the new part of `state` to the stored session. `change` says where the unchanged part ends.

        Write the whole session instead if it is new, if the turn erased tokens, or if an earlier turn was not stored.
        With `drops_exchanges`, the store keeps only the exchanges that the chat has now.
        """
        assert resident.key
        tree, appends = resident.tree, resident.version and not change.erased and not resident.has_unsaved_turns
        drops_exchanges |= resident.has_unsaved_turns
        saved = set(tree.exchanges if drops_exchanges or not resident.version else tree.unsaved)
        rows = tree.rows(saved)
        appended = change if appends else None
        resident.version = await self.call(self._write, resident, state, appended, rows, drops_exchanges)
        resident.has_unsaved_turns, tree.unsaved = False, tree.unsaved - saved
        if not appends:
            resident.stored, resident.snapshot_tried_at = None, 0
        if self.quota.is_over:
            with contextlib.suppress(StoreError):  # the turn is stored, and the next tidying tries again
                await asyncio.to_thread(self.quota.tidy)

    async def is_full(self) -> bool:
        return self.quota.may_be_full and await asyncio.to_thread(self.quota.is_full)

    def _write(
        self, resident: Resident, state: State, change: Change | None, rows: list[ExchangeRow], drops_exchanges: bool
    ) -> Version:
        assert resident.key
        earlier = resident.version
        life, revision = (earlier.life, earlier.revision + 1) if earlier and change else (uuid.uuid4().hex, 1)
        summary = encode_summary(self._toolkit, state)
        version = Version(life, revision, summary, resident.chat_key(state), resident.created)
        data = encode_record(state, change or Change())
        self.store.append(resident.key, Commit(version, data, None if change else earlier, rows, drops_exchanges))
        self.quota.count_record(len(data) + sum(len(row.data) for row in rows))
        return version
