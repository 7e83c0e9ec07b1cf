"""Moves sessions' logs between memory and the store, off the event loop."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.saving.records import Summary, decode_state, encode_record, summarise
from kvkeep.conversation.state import Change
from kvkeep.conversation.toolkit import Toolkit
from kvkeep_server.sessions.exchanges import Tree
from kvkeep_server.sessions.format_2 import tree_from_format_2
from kvkeep_server.sessions.record import Record
from kvkeep_server.store.base import Commit, ExchangeRow, Head, Key, Store, StoreError
from kvkeep_server.store.quota import Quota
from kvkeep_server.store.sqlite import SqliteStore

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
    def __init__(self, store: Store, quota: Quota, toolkit: Toolkit) -> None:
        self.store, self.quota, self._toolkit = store, quota, toolkit
        self._thread = ThreadPoolExecutor(1, "kvkeep-store")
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

        return await asyncio.get_running_loop().run_in_executor(self._thread, attempt)

    async def refresh(self, record: Record) -> bool:
        """Make the record match the store, which another server may have changed. True if a session was loaded."""
        assert record.key
        if await self.call(self.store.head, record.key) == record.head:
            return False
        stored = await self.call(self.store.load, record.key)
        empty = Conversation(self._toolkit), Tree()
        record.conversation, record.tree = (
            await asyncio.to_thread(self._decode, record.key, *stored) if stored else empty
        )
        record.head = stored[0] if stored else None
        record.snapshot, record.snapshot_tried_at, record.has_unsaved_turns = None, 0, False
        record.is_remembered &= record.head is not None
        record.is_chat = record.head is not None and record.head.chat_key is not None
        if record.head:
            record.name = (record.head.chat_key or "").rpartition(":")[0] or None
            record.created, record.updated = record.head.created, record.head.updated
        return record.head is not None

    def _decode(self, key: Key, head: Head, records: list[bytes], rows: list[ExchangeRow]) -> tuple[Conversation, Tree]:
        state = decode_state(self._toolkit, Summary.model_validate_json(head.summary), records)
        is_of_format_2 = head.chat_key and not rows and ":" not in head.chat_key
        tree = tree_from_format_2(key.session_id, state, records) if is_of_format_2 else Tree.decode(rows)
        return Conversation(self._toolkit, state), tree

    async def commit(self, record: Record, change: Change, drops_exchanges: bool = False) -> None:
        """Append the new part of the conversation to the store. `change` says where the unchanged part ends.

        Write the whole session instead if it is new, if the turn erased tokens, or if an earlier turn was not stored.
        With `drops_exchanges`, the store keeps only the exchanges that the chat has now.
        """
        assert record.key
        tree, appends = record.tree, record.head and not change.erased and not record.has_unsaved_turns
        drops_exchanges |= record.has_unsaved_turns
        saved = set(tree.exchanges if drops_exchanges or not record.head else tree.unsaved)
        rows = tree.rows(saved)
        record.head = await self.call(self._write, record, change if appends else None, rows, drops_exchanges)
        record.has_unsaved_turns, tree.unsaved = False, tree.unsaved - saved
        if not appends:
            record.snapshot, record.snapshot_tried_at = None, 0
        if self.quota.is_over:
            with contextlib.suppress(StoreError):  # the turn is stored, and the next tidying tries again
                await asyncio.to_thread(self.quota.tidy)

    async def is_full(self) -> bool:
        return self.quota.may_be_full and await asyncio.to_thread(self.quota.is_full)

    def _write(self, record: Record, change: Change | None, rows: list[ExchangeRow], drops_exchanges: bool) -> Head:
        assert record.key
        state, earlier = record.conversation.state, record.head
        life, revision = (earlier.life, earlier.revision + 1) if earlier and change else (uuid.uuid4().hex, 1)
        head = Head(life, revision, summarise(self._toolkit, state).model_dump_json(), record.chat_key, record.created)
        data = encode_record(state, change or Change())
        self.store.append(record.key, Commit(head, data, None if change else earlier, rows, drops_exchanges))
        self.quota.count_record(len(data) + sum(len(row.data) for row in rows))
        return head

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self.store.close)
        self._thread.shutdown()
