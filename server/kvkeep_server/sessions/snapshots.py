"""Saves sessions' caches to the store and loads them again. A failure loses nothing: the log can be replayed."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep.engine.reader import Snapshot
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model
from kvkeep_server.sessions.record import Record
from kvkeep_server.store import snapshot_format
from kvkeep_server.store.base import Head, Key, Store, StoreError
from kvkeep_server.store.snapshot_format import MANIFEST, Block, Manifest, Stored

T = TypeVar("T")
SNAPSHOT_TOKENS = 2048
logger = logging.getLogger("kvkeep")


class Snapshots:
    """Reads and writes snapshots on its own thread, so they never delay the thread that commits logs.

    It works one block at a time, so a small snapshot need not wait for the whole of a large one.
    """

    def __init__(self, store: Store, model: Model) -> None:
        self._store, self._model = store, model
        self._thread = ThreadPoolExecutor(1, "kvkeep-snapshots")

    async def save_if_due(self, record: Record) -> None:
        """Save a snapshot after a turn, if one is due.

        A session with messages is saved after every turn, so that its next reply never waits for a replay. Any other
        is saved each time its length passes a multiple of SNAPSHOT_TOKENS, and when a rebuild outdates its snapshot.
        """
        state = record.conversation.state
        passed_a_mark = state.size.tokens // SNAPSHOT_TOKENS > record.snapshot_tried_at // SNAPSHOT_TOKENS
        was_rebuilt = record.snapshot and state.log.last_rebuild(record.snapshot.applied) is not None
        if record.is_chat and not (state.cache and state.cache.evicted):
            return  # most are never continued, and one that fits in its cache is quickly read again
        if state.transcript or passed_a_mark or was_rebuilt:
            await self.save(record)

    async def save(self, record: Record, origin: Record | None = None) -> None:
        """Save the record's cache, or for a new fork that of its origin. No turn may run on it meanwhile."""
        if not record.key or not record.head or record.has_unsaved_turns:
            return
        record.snapshot_tried_at, earlier = record.conversation.state.size.tokens, record.snapshot
        reader = (origin or record).session.reader
        try:
            if reader is None and origin:
                view = await self._load(origin)
            else:
                view = await self._call(reader.view) if reader else None
            if view is None or view.hidden is None:
                return
            if not earlier or (earlier.position, earlier.applied) != (view.position, view.applied):
                record.snapshot = None
                await self._write(record, record.key, record.head, view, self._reusable(record, earlier, view))
        except Exception as error:
            logger.warning("a snapshot was not saved, so its session will replay its log: %s", error)

    def _reusable(self, record: Record, earlier: Stored | None, view: Snapshot) -> Sequence[Block]:
        """The stored blocks, unless the K/V of their entries has changed since."""
        if not earlier or view.contents.rewritten_at >= earlier.tokens_read:
            return ()
        return earlier.blocks if record.session.log.last_rebuild(earlier.applied) is None else ()

    async def _write(self, record: Record, key: Key, head: Head, view: Snapshot, reusable: Sequence[Block]) -> None:
        contents, store, log = view.contents, self._store, record.conversation.state.log
        keys = await self._call(snapshot_format.entry_keys, contents)
        blocks = await self._call(
            lambda: list(snapshot_format.plan_blocks(contents, reusable, self._model.backend.slot_bytes))
        )

        def write_block(block: Block, indexes: Any) -> None:
            store.save_part(key, head.life, block.name, snapshot_format.encode_block(contents, keys, indexes))

        def write_manifest() -> bool:
            manifest = snapshot_format.encode_manifest(view, [block for block, _ in blocks], self._identity(head), log)
            store.save_part(key, head.life, MANIFEST, manifest)
            return store.keep_parts(key, head.life, MANIFEST, [MANIFEST, *(block.name for block, _ in blocks)])

        for block, indexes in blocks:
            if indexes is not None:
                await self._call(write_block, block, indexes)
        if await self._call(write_manifest):
            record.snapshot = Stored(view.position, view.applied, contents.tokens_read, [block for block, _ in blocks])
        elif reusable:  # some of the earlier blocks are gone
            await self._write(record, key, head, view, ())

    async def look_up(self, record: Record) -> None:
        """Find out how far the stored snapshot has read, for a session that has no K/V in memory."""
        if not record.session.reader and not record.snapshot and (manifest := await self._manifest(record)):
            record.snapshot, record.snapshot_tried_at = manifest.stored, manifest.stored.position + 1

    def usable(self, record: Record, turn: Turn) -> Stored | None:
        """The stored snapshot, if it is the best start for the turn."""
        session, stored, read_limit = record.session, record.snapshot, min(turn.start, turn.end_position)
        if session.reader or not stored or stored.position > read_limit or stored.applied > len(session.log.events):
            return None
        if session.log.last_rebuild(stored.applied) is not None:
            return None
        return None if session.resume and session.resume.position >= stored.position else stored

    async def restore(self, record: Record) -> None:
        """Load the snapshot that `usable` gave."""
        expected, record.snapshot = record.snapshot, None
        snapshot = await self._load(record)
        if snapshot and expected and (snapshot.position, snapshot.applied) == (expected.position, expected.applied):
            record.session.resume, record.snapshot = snapshot, expected

    async def _load(self, record: Record) -> Snapshot | None:
        key, head, manifest = record.key, record.head, await self._manifest(record)
        if not key or not head or not manifest:
            return None

        def load_block(block: Block) -> None:
            manifest.add_block(block, self._store.load_part(key, head.life, block.name))

        try:
            snapshot = await self._call(manifest.start_loading, self._model.backend)
            for block in manifest.stored.blocks:
                await self._call(load_block, block)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)
        return snapshot

    async def _manifest(self, record: Record) -> Manifest | None:
        if not record.key or not record.head:
            return None
        try:
            data = await self._call(self._store.load_part, record.key, record.head.life, MANIFEST)
            log = record.conversation.state.log
            return None if data is None else await self._call(Manifest, data, self._identity(record.head), log)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)

    async def _call(self, action: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, action, *arguments)

    def _identity(self, head: Head) -> str:
        return f"{self._model.fingerprint}/{head.life}"

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _unusable(reason: Exception) -> Any:
    logger.warning("a snapshot cannot be used, so its session replays its log: %s", reason)
