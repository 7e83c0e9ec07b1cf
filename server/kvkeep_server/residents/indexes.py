"""Saves recall's indexes to the store and loads them again. A failure loses nothing: the log can be indexed anew."""

import logging
from collections.abc import Callable
from typing import TypeVar

from kvkeep.recall.index import Index
from kvkeep.recall.segment import Segment
from kvkeep.session.search import corpus_of
from kvkeep.session.toolkit import Toolkit
from kvkeep_server.residents.resident import Resident
from kvkeep_server.store.base import Store, StoreError
from kvkeep_server.store.quota import Quota
from kvkeep_server.threads import Threads

T = TypeVar("T")
PART = "recall-"  # and then the segment's number
logger = logging.getLogger("kvkeep")


class Indexes:
    """Reads and writes recall indexes. Each segment is stored as one part of its session."""

    def __init__(self, store: Store, quota: Quota, toolkit: Toolkit, threads: Threads) -> None:
        self._store, self._quota, self._pool = store, quota, threads.recall
        self._embedder = toolkit.recaller.embedder.name if toolkit.recaller.embedder else ""

    async def with_index(self, resident: Resident, action: Callable[[], T]) -> T:
        """Give the session its stored index, if it has none in memory, and then run `action` on recall's thread."""
        resident.session.index = await self._pool.run(self._load, resident)
        return await self._pool.run(action)

    async def save(self, resident: Resident, index: Index) -> None:
        """Write the segments that the store lacks."""
        if resident.version and index.segments and not resident.has_unsaved_turns:
            await self._pool.run(self._save, resident, index)

    async def copy(self, origin: Resident, fork: Resident) -> None:
        await self.save(fork, await self._pool.run(self._load, origin))

    def _load(self, resident: Resident) -> Index:
        if resident.session.index.segments or not resident.key or not resident.version:
            return resident.session.index
        corpus, segments = corpus_of(resident.session.state), list[Segment]()
        try:
            while not segments or segments[-1].is_closed:
                data = self._store.load_part(resident.key, resident.version.life, f"{PART}{len(segments)}")
                start = sum(each.length for each in segments)
                segment = Segment.decode(data, corpus, start, self._embedder) if data else None
                if not segment:
                    break
                segments.append(segment)
        except StoreError as error:
            logger.warning("an index was not loaded, so it is made again: %s", error)
        resident.stored_index = resident.version.life, [segment.id for segment in segments]
        return Index(tuple(segments))

    def _save(self, resident: Resident, index: Index) -> None:
        assert resident.key and resident.version
        life, names = resident.version.life, [f"{PART}{number}" for number in range(len(index.segments))]
        stored = resident.stored_index[1] if resident.stored_index[0] == life else []
        try:
            for number, segment in enumerate(index.segments):
                if [segment.id] != stored[number : number + 1]:
                    self._quota.save_part(resident.key, life, names[number], segment.encode(self._embedder))
            # If --store-size has dropped some of them, the next turn writes them all.
            is_whole = self._store.keep_parts(resident.key, life, PART, names)
            resident.stored_index = life, [segment.id for segment in index.segments] if is_whole else []
        except StoreError as error:
            logger.warning("an index was not saved, so it may have to be made again: %s", error)
