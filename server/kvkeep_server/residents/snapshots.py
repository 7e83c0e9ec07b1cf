"""Saves sessions' caches to the store and loads them again. A failure loses nothing: the log can be replayed."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from kvkeep.backends.matrices import Bytes
from kvkeep.cache.scored import ScoredCache
from kvkeep.engine.snapshot import Snapshot, best_start
from kvkeep.models.load import Model
from kvkeep_server.logs.redaction import reason_for
from kvkeep_server.residents.resident import Resident
from kvkeep_server.store import snapshot_format
from kvkeep_server.store.base import Key, Store, StoreError, Version
from kvkeep_server.store.quota import Quota
from kvkeep_server.store.snapshot_format import MANIFEST, Manifest, Shard, Stored, StoredState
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
        """Return about how many bytes `save` would write for this resident."""
        snapshot = _unsaved(resident, resident.session.cache)
        if not snapshot or not snapshot.loaded:
            return 0
        new = snapshot.loaded.cache.tokens_read - _unchanged_tokens(resident.stored, snapshot)
        states = snapshot_format.plan_states(snapshot, _unchanged_states(resident.stored, snapshot))
        state_bytes = sum(state.size for state, data in states if data is not None)
        return max(1, min(new, snapshot.entries)) * self._model.backend.entry_bytes + state_bytes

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
        """Save the resident's cache as its snapshot. A new fork passes its `origin`, whose cache is saved instead.

        No turn may run on that cache meanwhile.
        """
        key, version, snapshot = resident.key, resident.version, _unsaved(resident, (origin or resident).session.cache)
        if not key or not version or not snapshot:
            return
        resident.snapshot_tried_at = resident.session.state.position
        snapshot = snapshot.within(self._quota.room)
        if snapshot.nbytes > self._quota.room:
            return
        try:
            await self._write(resident, key, version, snapshot, resident.stored)
        except Exception as error:
            resident.stored = None
            logger.warning("a snapshot was not saved, so its session will replay its log: %s", _described(error))

    async def copy(self, origin: Resident, fork: Resident) -> None:
        """Give a new fork a stored snapshot: from its origin's cache in memory, or else by copying the stored one."""
        if _unsaved(fork, origin.session.cache):
            return await self.save(fork, origin)
        manifest, cache = await self._manifest(origin), origin.session.state.cache
        if (
            not manifest
            or not cache
            or cache.bytes + sum(each.size for each in manifest.stored.states[1:]) > self._quota.room
        ):
            return

        def copy_part(name: str) -> None:
            assert origin.key and origin.version and fork.key and fork.version
            if (data := self._store.load_part(origin.key, origin.version.life, name)) is None:
                raise ValueError("a part of it is missing")
            data = snapshot_format.with_identity(data, self._identity(fork.version)) if name == MANIFEST else data
            self._quota.save_part(fork.key, fork.version.life, name, data)

        try:
            for name in manifest.stored.part_names:
                await self._call(origin, copy_part, name)
        except (ValueError, StoreError) as reason:
            _unusable(reason)

    async def _write(
        self, resident: Resident, key: Key, version: Version, snapshot: Snapshot, earlier: Stored | None
    ) -> None:
        """Write the parts that the `earlier` snapshot lacks, then the manifest, and then delete all other parts."""
        assert snapshot.loaded
        unchanged = _unchanged_tokens(earlier, snapshot)
        reusable = [shard for shard in earlier.shards if shard.stop <= unchanged] if earlier else []
        contents = await self._call(resident, snapshot.loaded.cache.contents)
        keys = await self._call(resident, snapshot_format.entry_keys, contents)
        planning = snapshot_format.plan_shards(contents, reusable, self._model.backend.slot_bytes)
        shards = await self._call(resident, lambda: list(planning))
        states = list(snapshot_format.plan_states(snapshot, _unchanged_states(earlier, snapshot)))
        stored = Stored.of(snapshot, contents.tokens_read, [each for each, _ in shards], [each for each, _ in states])

        def write_shard(shard: Shard, indexes: Any) -> None:
            self._quota.save_part(key, version.life, shard.name, snapshot_format.encode_shard(contents, keys, indexes))

        def write_piece(name: str, state: Bytes, piece: slice) -> None:
            self._quota.save_part(key, version.life, name, snapshot_format.encode_piece(state, piece))

        def write_manifest() -> bool:
            manifest = snapshot_format.encode_manifest(snapshot, contents, stored, self._identity(version))
            self._quota.save_part(key, version.life, MANIFEST, manifest)
            return self._store.keep_parts(key, version.life, MANIFEST, stored.part_names)

        for shard, indexes in shards:
            if indexes is not None:
                await self._call(resident, write_shard, shard, indexes)
        for state, data in states:
            for name, piece in state.pieces.items() if data is not None else ():
                await self._call(resident, write_piece, name, data, piece)
        resident.stored = None
        if not await self._call(resident, write_manifest):
            if unchanged:  # some of the earlier parts are gone
                await self._write(resident, key, version, snapshot, None)
        elif resident.version == version:  # or else another server has moved it on
            resident.stored = stored

    async def look_up(self, resident: Resident) -> None:
        """Read the stored snapshot's manifest into `resident.stored`, for a session that has no K/V in memory."""
        if resident.session.cache or (resident.stored and not self._quota.limit):  # under a limit it may have gone
            return
        resident.stored = None
        if manifest := await self._manifest(resident):
            resident.stored, resident.snapshot_tried_at = manifest.stored, manifest.stored.snapshot.position + 1

    async def load(self, resident: Resident, start: int, room_for_states: int) -> Snapshot | None:
        """Load the stored snapshot for a turn that starts at position `start`. Returns None if it cannot be used."""
        key, version, manifest = resident.key, resident.version, await self._manifest(resident)
        resident.stored = None
        if not key or not version or not manifest:
            return None

        def load_shard(shard: Shard) -> None:
            manifest.add_shard(shard, self._store.load_part(key, version.life, shard.name))

        def load_piece(state: StoredState, name: str, piece: slice) -> None:
            manifest.add_piece(state, piece, self._store.load_part(key, version.life, name))

        states = manifest.states_for(start, room_for_states)
        try:
            snapshot = await self._call(resident, manifest.start_loading, self._model.backend, states)
            for shard in manifest.stored.shards:
                await self._call(resident, load_shard, shard)
            for state in states:
                for name, piece in state.pieces.items():
                    await self._call(resident, load_piece, state, name, piece)
        except (ValueError, StoreError) as reason:
            return _unusable(reason)
        resident.stored = manifest.stored
        return snapshot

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
        """Run an action on the thread for small or for large snapshots, according to the resident's cache size.

        Pass None for a quick action, which always runs on the thread for small ones.
        """
        cache = resident.session.state.cache if resident else None
        is_large = cache and cache.bytes > LARGE_BYTES
        pool = self._threads.large_snapshots if is_large else self._threads.small_snapshots
        return await pool.run(action, *arguments)

    def _identity(self, version: Version) -> str:
        return f"{self._model.fingerprint}/{version.life}"


def _unsaved(resident: Resident, snapshot: Snapshot | None) -> Snapshot | None:
    """Return the snapshot if it matches the resident's stored log and is not in the store yet, or else None."""
    log, stored = resident.session.state.log, resident.stored.snapshot if resident.stored else None
    if not snapshot or snapshot.log is not log or not resident.version or resident.has_unsaved_turns:
        return None
    start = best_start(log, snapshot.position, [stored])
    is_there = start.snapshot and not start.is_cut and start[:2] == (snapshot.position, snapshot.applied)
    return snapshot if snapshot.loaded and snapshot.loaded.hidden is not None and not is_there else None


def _unchanged_tokens(stored: Stored | None, snapshot: Snapshot) -> int:
    """Return how many of the tokens that the stored snapshot had read have the same K/V in the new snapshot."""
    start = best_start(snapshot.log, snapshot.position + 1, [stored.snapshot if stored else None])
    tokens = stored.tokens_read if stored and start.snapshot and not start.is_cut else start.position
    return tokens if snapshot.loaded and snapshot.loaded.cache.rewritten_at < tokens else 0


def _unchanged_states(stored: Stored | None, snapshot: Snapshot) -> list[StoredState]:
    """Return the stored fixed states that are still valid for the new snapshot, and so need not be written again."""
    if not stored or not stored.states or not snapshot.can_cut_back:
        return []
    unchanged = _unchanged_tokens(stored, snapshot)
    return [state for state in stored.states if state.position <= unchanged]


def _unusable(reason: Exception) -> Any:
    logger.warning("a snapshot cannot be used, so its session replays its log: %s", _described(reason))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {reason_for(error)}"
