"""Saves sessions' caches to the store and loads them again. A failure loses nothing: the log can be replayed."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep.cache.scored import ScoredCache
from kvkeep.engine.reader import Snapshot
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model
from kvkeep_server.sessions.record import Record
from kvkeep_server.store import snapshot_format
from kvkeep_server.store.base import Head, Key, Store, StoreError
from kvkeep_server.store.quota import Quota
from kvkeep_server.store.snapshot_format import MANIFEST, Block, Manifest, Stored

T = TypeVar("T")
SNAPSHOT_TOKENS = 2048
SLOW_TOKENS = 1024  # a chat of this length would be slow to read again
LARGE_MANIFEST = 1 << 20
QUICKLY_SAVED = 8 << 20  # bytes that take about as long to write as an engine step
LARGE_BYTES = 32 << 20
logger = logging.getLogger("kvkeep")


class Snapshots:
    """Reads and writes snapshots one block at a time, on threads of its own, so they never delay a log's commit.

    Large caches have a thread to themselves, so that small ones do not wait for them.
    """

    def __init__(self, store: Store, quota: Quota, model: Model) -> None:
        self._store, self._quota, self._model = store, quota, model
        self._small, self._large = (ThreadPoolExecutor(1, f"kvkeep-{each}-snapshots") for each in ("small", "large"))

    def unsaved_bytes(self, record: Record) -> int:
        """About how much `save` would write."""
        reader, stored = record.session.reader, record.snapshot
        if not reader or not record.head or record.has_unsaved_turns:
            return 0
        if stored and (stored.position, stored.applied) == (reader.position, reader.applied):
            return 0
        is_reusable = stored and reader.cache.rewritten_at < stored.tokens_read <= reader.cache.tokens_read
        new = reader.cache.tokens_read - stored.tokens_read if stored and is_reusable else reader.cache.entries
        return max(1, min(new, reader.cache.entries)) * self._model.backend.entry_bytes

    async def save_if_due(self, record: Record) -> None:
        """Save a snapshot after a turn, if one is due.

        A session with messages is saved after every turn, so that its next reply never waits for a replay. Any other
        is saved each time its length passes a multiple of SNAPSHOT_TOKENS, and when a rebuild outdates its snapshot.
        """
        state = record.conversation.state
        passed_a_mark = state.size.tokens // SNAPSHOT_TOKENS > record.snapshot_tried_at // SNAPSHOT_TOKENS
        was_rebuilt = record.snapshot and state.log.last_rebuild(record.snapshot.applied) is not None
        if record.is_chat and not state.has_lost_text and state.size.tokens < SLOW_TOKENS:
            return
        # A scored cache's manifest lists every entry. If that is large, it waits until the new K/V is as large.
        reader, heads = record.session.reader, self._model.shape.cache_heads
        manifest_bytes = 12 * heads * reader.cache.entries if reader and isinstance(reader.cache, ScoredCache) else 0
        if manifest_bytes > max(LARGE_MANIFEST, self.unsaved_bytes(record)):
            return
        if state.transcript or passed_a_mark or was_rebuilt:
            await self.save(record)

    def cut_back(self, record: Record, read_index: int) -> None:
        """Call it when a log was cut. The next snapshot reuses only blocks of the first `read_index` tokens read."""
        if stored := record.snapshot:
            record.snapshot = Stored(0, 0, read_index, [each for each in stored.blocks if each.stop <= read_index])

    async def save(self, record: Record, origin: Record | None = None) -> None:
        """Save the record's cache, or for a new fork that of its origin. No turn may run on it meanwhile."""
        key, head, reader, earlier = record.key, record.head, (origin or record).session.reader, record.snapshot
        if not key or not head or not reader or record.has_unsaved_turns:
            return
        record.snapshot_tried_at = record.conversation.state.size.tokens
        if earlier and (earlier.position, earlier.applied) == (reader.position, reader.applied):
            return
        if reader.hidden is None or not self._quota.could_hold(reader.allocated_bytes):
            return
        try:
            view = await self._call(record, reader.view)
            await self._write(record, key, head, view, self._reusable(record, earlier, view))
        except Exception as error:
            record.snapshot = None
            logger.warning("a snapshot was not saved, so its session will replay its log: %s", error)

    async def copy(self, origin: Record, fork: Record) -> None:
        """Give a new fork a snapshot: of its origin's cache, or else a copy of the stored one, a block at a time."""
        if origin.session.reader:
            return await self.save(fork, origin)
        manifest, cache = await self._manifest(origin), origin.conversation.state.cache
        if not manifest or not cache or not self._quota.could_hold(cache.bytes):
            return

        def copy_part(name: str) -> None:
            assert origin.key and origin.head and fork.key and fork.head
            if (data := self._store.load_part(origin.key, origin.head.life, name)) is None:
                raise ValueError("a part of it is missing")
            data = snapshot_format.with_identity(data, self._identity(fork.head)) if name == MANIFEST else data
            self._quota.save_part(fork.key, fork.head.life, name, data)

        try:
            for name in (*(block.name for block in manifest.stored.blocks), MANIFEST):
                await self._call(origin, copy_part, name)
        except (ValueError, StoreError) as reason:
            _unusable(reason)

    def _reusable(self, record: Record, earlier: Stored | None, view: Snapshot) -> Sequence[Block]:
        """The stored blocks, unless the K/V of their entries has changed since."""
        if not earlier or view.contents.rewritten_at >= earlier.tokens_read:
            return ()
        return earlier.blocks if record.session.log.last_rebuild(earlier.applied) is None else ()

    async def _write(self, record: Record, key: Key, head: Head, view: Snapshot, reusable: Sequence[Block]) -> None:
        contents, store, log = view.contents, self._store, record.conversation.state.log
        keys = await self._call(record, snapshot_format.entry_keys, contents)
        blocks = await self._call(
            record, lambda: list(snapshot_format.plan_blocks(contents, reusable, self._model.backend.slot_bytes))
        )

        def write_block(block: Block, indexes: Any) -> None:
            self._quota.save_part(key, head.life, block.name, snapshot_format.encode_block(contents, keys, indexes))

        def write_manifest() -> bool:
            manifest = snapshot_format.encode_manifest(view, [block for block, _ in blocks], self._identity(head), log)
            self._quota.save_part(key, head.life, MANIFEST, manifest)
            return store.keep_parts(key, head.life, MANIFEST, [MANIFEST, *(block.name for block, _ in blocks)])

        for block, indexes in blocks:
            if indexes is not None:
                await self._call(record, write_block, block, indexes)
        record.snapshot = None
        if await self._call(record, write_manifest):
            stored = Stored(view.position, view.applied, contents.tokens_read, [block for block, _ in blocks])
            record.snapshot = stored if record.head == head else None  # another server may have moved it on
        elif reusable:  # some of the earlier blocks are gone
            await self._write(record, key, head, view, ())

    async def look_up(self, record: Record) -> None:
        """Find out how far the stored snapshot has read, for a session that has no K/V in memory."""
        if record.session.reader or (record.snapshot and not self._quota.limit):  # under a limit it may have gone
            return
        record.snapshot = None
        if manifest := await self._manifest(record):
            record.snapshot, record.snapshot_tried_at = manifest.stored, manifest.stored.position + 1

    def usable(self, record: Record, turn: Turn) -> Stored | None:
        """The stored snapshot, if it is the best start for the turn."""
        session, stored, read_limit = record.session, record.snapshot, min(turn.start, turn.end_position)
        if (
            session.reader
            or not stored
            or not stored.applied
            or stored.position > read_limit
            or stored.applied > len(session.log.events)
        ):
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
            snapshot = await self._call(record, manifest.start_loading, self._model.backend)
            for block in manifest.stored.blocks:
                await self._call(record, load_block, block)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)
        return snapshot

    async def _manifest(self, record: Record) -> Manifest | None:
        if not record.key or not record.head:
            return None
        try:
            data = await self._call(None, self._store.load_part, record.key, record.head.life, MANIFEST)
            log = record.conversation.state.log
            return None if data is None else await self._call(None, Manifest, data, self._identity(record.head), log)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)

    async def _call(self, record: Record | None, action: Callable[..., T], *arguments: Any) -> T:
        """`record` has the cache that the action is for. None: it is quick, whatever the cache's size."""
        cache = record.conversation.state.cache if record else None
        thread = self._large if cache and cache.bytes > LARGE_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(thread, action, *arguments)

    def _identity(self, head: Head) -> str:
        return f"{self._model.fingerprint}/{head.life}"

    def close(self) -> None:
        for thread in (self._small, self._large):
            thread.shutdown(cancel_futures=True)


def _unusable(reason: Exception) -> Any:
    logger.warning("a snapshot cannot be used, so its session replays its log: %s", reason)
