"""Saves sessions' caches to the store and loads them again. A failure loses nothing: the log can be replayed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kvkeep.cache.scored import ScoredCache
from kvkeep.engine.snapshot import Snapshot, best_start
from kvkeep.models.load import Model
from kvkeep_server.residents.resident import Resident
from kvkeep_server.store import snapshot_format
from kvkeep_server.store.base import Key, Store, StoreError, Version
from kvkeep_server.store.quota import Quota
from kvkeep_server.store.snapshot_format import MANIFEST, Manifest, Shard, Stored
from kvkeep_server.threads import Threads

T = TypeVar("T")
SNAPSHOT_TOKENS = 2048
SLOW_TOKENS = 1024  # a chat of this length would be slow to read again
LARGE_MANIFEST = 1 << 20
QUICKLY_SAVED = 8 << 20  # bytes that take about as long to write as an engine step
LARGE_BYTES = 32 << 20
logger = logging.getLogger("kvkeep")


class Snapshots:
    """Reads and writes snapshots one shard at a time, so that a large one never holds up another for long."""

    def __init__(self, store: Store, quota: Quota, model: Model, threads: Threads) -> None:
        self._store, self._quota, self._model, self._threads = store, quota, model, threads

    def unsaved_bytes(self, resident: Resident) -> int:
        """About how much `save` would write."""
        snapshot = _unsaved(resident, resident.session.cache)
        if not snapshot or not snapshot.loaded:
            return 0
        new = snapshot.loaded.cache.tokens_read - _unchanged_tokens(resident.stored, snapshot)
        return max(1, min(new, snapshot.entries)) * self._model.backend.entry_bytes

    async def save_if_due(self, resident: Resident) -> None:
        """Save a snapshot after a turn, if one is due.

        A session with messages is saved after every turn, so that its next reply never waits for a replay. Any other
        is saved each time its length passes a multiple of SNAPSHOT_TOKENS, and when a rebuild outdates its snapshot.
        """
        state, loaded = resident.session.state, resident.session.cache.loaded if resident.session.cache else None
        passed_a_mark = state.position // SNAPSHOT_TOKENS > resident.snapshot_tried_at // SNAPSHOT_TOKENS
        was_rebuilt = resident.stored and state.log.last_rebuild(resident.stored.snapshot.applied) is not None
        if not loaded or (resident.is_chat and not state.has_lost_text and state.position < SLOW_TOKENS):
            return
        # A scored cache's manifest lists every entry. If that is large, it waits until the new K/V is as large.
        manifest_bytes = 12 * self._model.shape.cache_heads * loaded.cache.entries
        if isinstance(loaded.cache, ScoredCache) and manifest_bytes > max(LARGE_MANIFEST, self.unsaved_bytes(resident)):
            return
        if state.transcript or passed_a_mark or was_rebuilt:
            await self.save(resident)

    async def save(self, resident: Resident, origin: Resident | None = None) -> None:
        """Save the resident's cache, or for a new fork that of its origin. No turn may run on it meanwhile."""
        key, version, snapshot = resident.key, resident.version, _unsaved(resident, (origin or resident).session.cache)
        if not key or not version or not snapshot:
            return
        resident.snapshot_tried_at = resident.session.state.position
        if not self._quota.could_hold(snapshot.nbytes):
            return
        unchanged = _unchanged_tokens(resident.stored, snapshot)
        reusable = [shard for shard in resident.stored.shards if shard.stop <= unchanged] if resident.stored else []
        try:
            await self._write(resident, key, version, snapshot, reusable)
        except Exception as error:
            resident.stored = None
            logger.warning("a snapshot was not saved, so its session will replay its log: %s", error)

    async def copy(self, origin: Resident, fork: Resident) -> None:
        """Give a new fork a snapshot: of its origin's cache, or else a copy of the stored one, a shard at a time."""
        if _unsaved(fork, origin.session.cache):
            return await self.save(fork, origin)
        manifest, cache = await self._manifest(origin), origin.session.state.cache
        if not manifest or not cache or not self._quota.could_hold(cache.bytes):
            return

        def copy_part(name: str) -> None:
            assert origin.key and origin.version and fork.key and fork.version
            if (data := self._store.load_part(origin.key, origin.version.life, name)) is None:
                raise ValueError("a part of it is missing")
            data = snapshot_format.with_identity(data, self._identity(fork.version)) if name == MANIFEST else data
            self._quota.save_part(fork.key, fork.version.life, name, data)

        try:
            for name in (*(shard.name for shard in manifest.stored.shards), MANIFEST):
                await self._call(origin, copy_part, name)
        except (ValueError, StoreError) as reason:
            _unusable(reason)

    async def _write(
        self, resident: Resident, key: Key, version: Version, snapshot: Snapshot, reusable: Sequence[Shard]
    ) -> None:
        assert snapshot.loaded
        contents = await self._call(resident, snapshot.loaded.cache.contents)
        keys = await self._call(resident, snapshot_format.entry_keys, contents)
        planning = snapshot_format.plan_shards(contents, reusable, self._model.backend.slot_bytes)
        planned = await self._call(resident, lambda: list(planning))
        shards = [shard for shard, _ in planned]

        def write_shard(shard: Shard, indexes: Any) -> None:
            self._quota.save_part(key, version.life, shard.name, snapshot_format.encode_shard(contents, keys, indexes))

        def write_manifest() -> bool:
            manifest = snapshot_format.encode_manifest(snapshot, contents, shards, self._identity(version))
            self._quota.save_part(key, version.life, MANIFEST, manifest)
            return self._store.keep_parts(key, version.life, MANIFEST, [MANIFEST, *(shard.name for shard in shards)])

        for shard, indexes in planned:
            if indexes is not None:
                await self._call(resident, write_shard, shard, indexes)
        resident.stored = None
        if not await self._call(resident, write_manifest):
            if reusable:  # some of the earlier shards are gone
                await self._write(resident, key, version, snapshot, ())
        elif resident.version == version:  # or else another server has moved it on
            resident.stored = Stored(replace(snapshot, loaded=None), contents.tokens_read, shards)

    async def look_up(self, resident: Resident) -> None:
        """Find out how far the stored snapshot has read, for a session that has no K/V in memory."""
        if resident.session.cache or (resident.stored and not self._quota.limit):  # under a limit it may have gone
            return
        resident.stored = None
        if manifest := await self._manifest(resident):
            resident.stored, resident.snapshot_tried_at = manifest.stored, manifest.stored.snapshot.position + 1

    async def load(self, resident: Resident) -> None:
        """Make the stored snapshot the session's cache, if it can be used."""
        key, version, manifest = resident.key, resident.version, await self._manifest(resident)
        resident.stored = None
        if not key or not version or not manifest:
            return

        def load_shard(shard: Shard) -> None:
            manifest.add_shard(shard, self._store.load_part(key, version.life, shard.name))

        try:
            snapshot = await self._call(resident, manifest.start_loading, self._model.backend)
            for shard in manifest.stored.shards:
                await self._call(resident, load_shard, shard)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)
        resident.session.cache, resident.stored = snapshot, manifest.stored

    async def _manifest(self, resident: Resident) -> Manifest | None:
        if not resident.key or not resident.version:
            return None
        try:
            data = await self._call(None, self._store.load_part, resident.key, resident.version.life, MANIFEST)
            log, identity = resident.session.state.log, self._identity(resident.version)
            return None if data is None else await self._call(None, Manifest, data, identity, log)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)

    async def _call(self, resident: Resident | None, action: Callable[..., T], *arguments: Any) -> T:
        """Run an action on the thread for this resident's size of cache. None: it is quick, whatever that size."""
        cache = resident.session.state.cache if resident else None
        is_large = cache and cache.bytes > LARGE_BYTES
        pool = self._threads.large_snapshots if is_large else self._threads.small_snapshots
        return await pool.run(action, *arguments)

    def _identity(self, version: Version) -> str:
        return f"{self._model.fingerprint}/{version.life}"


def _unsaved(resident: Resident, snapshot: Snapshot | None) -> Snapshot | None:
    """Return the snapshot if it is of the resident's stored log, and the store does not have it yet."""
    log, stored = resident.session.state.log, resident.stored.snapshot if resident.stored else None
    if not snapshot or snapshot.log is not log or not resident.version or resident.has_unsaved_turns:
        return None
    start = best_start(log, snapshot.position, [stored])
    is_there = start.snapshot and not start.is_cut and start[:2] == (snapshot.position, snapshot.applied)
    return snapshot if snapshot.loaded and snapshot.loaded.hidden is not None and not is_there else None


def _unchanged_tokens(stored: Stored | None, snapshot: Snapshot) -> int:
    """How many of the tokens that the stored snapshot had read still have the same K/V in the new one."""
    start = best_start(snapshot.log, snapshot.position + 1, [stored.snapshot if stored else None])
    tokens = stored.tokens_read if stored and start.snapshot and not start.is_cut else start.position
    return tokens if snapshot.loaded and snapshot.loaded.cache.rewritten_at < tokens else 0


def _unusable(reason: Exception) -> Any:
    logger.warning("a snapshot cannot be used, so its session replays its log: %s", reason)
