"""Moves named sessions between memory and the store, off the event loop."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep.engine.reader import Snapshot
from kvkeep.engine.session import Session
from kvkeep.engine.thread import EngineThread
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.registry import Registry
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.record import Record
from kvkeep_server.store import codec
from kvkeep_server.store.base import Head, Store, StoreError
from kvkeep_server.store.sqlite import SqliteStore

T = TypeVar("T")
SNAPSHOT_TOKENS = 2048
SNAPSHOT_BYTES = 448 << 20  # of K/V: Redis takes no value over 512 MiB
HUNG_SECONDS = 5
logger = logging.getLogger("kvkeep")


def open_store(location: str) -> Store:
    if "://" not in location:
        return SqliteStore(location)
    try:
        from kvkeep_server.store.redis import RedisStore
    except ImportError as error:
        raise StoreError("a store at a URL needs the extra `redis`: pip install '.[redis]'", "store") from error
    return RedisStore(location)


class Archive:
    def __init__(self, store: Store, model: Model, engine: EngineThread, policies: Registry) -> None:
        self.store, self._model, self._engine, self._policies = store, model, engine, policies
        self._thread = ThreadPoolExecutor(1, "kvkeep-store")
        self._hung_at = 0.0
        self._snapshotting = asyncio.Lock()  # a snapshot is a copy of a cache, so only one is made at a time
        # A log can be replayed by any model that reads the same tokens and has the same context.
        self._reads = f"{model.tokenizer.digest()}/{model.shape.context}"

    async def call(self, action: Callable[..., T], *arguments: Any) -> T:
        """Calls that queued behind one that timed out fail with it, instead of each waiting as long in turn."""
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
        """Make the record equal the store, which another server may have written. True if a session was read."""
        if await self.call(self.store.head, record.key) == record.head:
            return False
        record.head, record.session = await self.call(self._load, record)
        record.snapshot_revision = record.snapshot_position = 0
        return record.head is not None

    def _load(self, record: Record) -> tuple[Head | None, Session]:
        assert record.key
        if (stored := self.store.load(record.key)) is None:
            return None, Session()
        head, turns = stored
        summary = json.loads(head.summary)
        if summary["reads"] != self._reads:
            problem = f"belongs to the model {summary['model']}, whose tokens or context differ; serve that model"
            raise ApiError(409, "other_model", f"this session {problem}, or use another session_id", "session_id")
        try:
            log, state = codec.decode_log(turns, self._policies), codec.decode_state(summary["state"], self._policies)
        except InputError as error:
            problem = f"used a policy that this server cannot load ({error}); start it with that --plugin"
            raise ApiError(409, "missing_policy", f"this session {problem}", "session_id") from error
        return head, Session(log, summary["first"], state)

    async def commit(
        self, record: Record, first_token: int, first_event: int, last_turn: dict[str, Any] | None
    ) -> None:
        session, before = record.session, record.head
        assert session.state
        summary = {"model": self._model.name, "reads": self._reads, "first": session.first, "last_turn": last_turn}
        summary["state"] = codec.encode_state(session.state)
        life, revision = (before.life, before.revision + 1) if before else (uuid.uuid4().hex, 1)
        head = Head(life, revision, json.dumps(summary))
        await self.call(self.store.append, record.key, head, codec.encode_turn(session.log, first_token, first_event))
        record.head = head
        position = len(session.log.tokens)
        rebuilt = session.log.last_rebuild(max(1, first_event)) is not None
        if position // SNAPSHOT_TOKENS > (0 if rebuilt else record.snapshot_position // SNAPSHOT_TOKENS):
            await self.snapshot(record)

    async def snapshot(self, record: Record, origin: Record | None = None) -> None:
        """Of the record's cache, or for a fork that of its origin. A failure loses nothing: the log can be replayed."""
        head, position, events = record.head, len(record.session.log.tokens), len(record.session.log.events)
        if not head or head.revision == record.snapshot_revision:
            return
        try:
            async with self._snapshotting:
                snapshot = await self._take(origin or record, (position, events), stored_too=origin is not None)
                if snapshot is None:
                    return
                data = await self.call(codec.encode_snapshot, snapshot, self._identity(head))
                del snapshot
                await self.call(self.store.save_snapshot, record.key, head, data)
            record.snapshot_revision = head.revision
        except Exception as error:
            logger.warning("a snapshot was not saved, so its session will replay its log: %s", error)
        record.snapshot_position = position

    async def _take(self, record: Record, committed: tuple[int, int], stored_too: bool) -> Snapshot | None:
        if (reader := record.session.reader) is None:
            return await self._stored_snapshot(record) if stored_too else None
        if reader.cache.entries * reader.backend.entry_bytes > SNAPSHOT_BYTES:
            return None

        def take() -> Snapshot | None:
            # While this waited, a turn may have begun, which is not in the store and may yet be undone.
            unmoved = (len(reader.log.tokens), len(reader.log.events)) == committed
            whole = record.session.reader is reader and reader.at_rest and reader.hidden is not None
            return reader.snapshot() if unmoved and whole else None

        return await asyncio.wrap_future(self._engine.call(take))

    async def restore(self, record: Record) -> None:
        """Give a session that has no cache its snapshot, if it has a good one."""
        session = record.session
        if not session.reader and not session.resume and (snapshot := await self._stored_snapshot(record)):
            session.resume, record.snapshot_position = snapshot, snapshot.position + 1

    async def _stored_snapshot(self, record: Record) -> Snapshot | None:
        head, log = record.head, record.session.log
        if not head or (stored := await self.call(self.store.load_snapshot, record.key)) is None:
            return None
        try:
            snapshot = await self.call(codec.decode_snapshot, stored, self._identity(head))
        except ValueError as reason:
            logger.warning("a snapshot cannot be used, so its session replays its log: %s", reason)
            return None
        # Another server may have moved on since the log was read.
        return snapshot if snapshot.position <= len(log.tokens) and snapshot.applied <= len(log.events) else None

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self.store.close)
        self._thread.shutdown()

    def _identity(self, head: Head) -> str:
        return f"{self._model.fingerprint}/{head.life}"
