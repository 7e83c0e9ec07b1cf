"""Finds a session's recall index, in memory or in the store, and saves it there.

A failure loses nothing: the log can be indexed anew.
"""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.segment import Segment
from kvkeep.session.indexing import corpus_of, fitted, ready_for_forks
from kvkeep.session.live import LiveSession
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit
from kvkeep_server.residents.resident import Resident
from kvkeep_server.store.base import Key, Store, StoreError
from kvkeep_server.store.quota import Quota
from kvkeep_server.threads import Threads

T = TypeVar("T")
PART = "recall-"  # and then the segment's number
logger = logging.getLogger("kvkeep")


class Spares(Protocol):
    """The indexes of requests that left no session behind."""

    def indexes(self, source: Key, of_others: bool) -> list[Index]: ...

    def drop(self, kept: Index) -> None: ...


class Indexes:
    """Reads and writes recall indexes. Each segment is stored as one part of its session."""

    def __init__(self, store: Store, quota: Quota, toolkit: Toolkit, threads: Threads, spares: Spares) -> None:
        self._store, self._quota, self._toolkit, self._pool, self._spares = (
            store,
            quota,
            toolkit,
            threads.recall,
            spares,
        )
        self._embedder = toolkit.recaller.embedder.name if toolkit.recaller.embedder else ""

    async def with_index(
        self, resident: Resident, owner: str, state: State, action: Callable[[], T], lender: Resident | None = None
    ) -> T:
        """Give the session the best index to start from, and then run `action` on recall's thread.

        `action` is to index the text of `state`. A session without an index of its own gets its lender's.
        """
        session, chat = resident.session, resident.shown_chat
        await self.load(resident)
        if chat and not session.index.segments:
            session.index, lender = chat.session.index, chat.as_stored()
        if lender and not session.index.segments:
            session.index = await self._pool.run(self._load, lender)
        source = (chat or resident).key or Key(owner, "")
        if spares := self._spares.indexes(source, of_others=not resident.exists and not chat):
            await self._borrow(session, spares, corpus_of(state))
        return await self._pool.run(action)

    async def _borrow(self, session: LiveSession, spares: list[Index], corpus: Corpus) -> None:
        """Add to the session's index from the spare one that serves best.

        A spare index may be another user's. Like a prefix, it lends only as far as both texts begin alike.
        """
        counts = await self._pool.run(lambda: [each.passages_shared_with(corpus) for each in spares])
        if count := max(counts):
            session.index = await self._pool.run(session.index.borrowing, spares[counts.index(count)], count)
        for spare, shared in zip(spares, counts, strict=True):
            if 2 * shared >= len(spare):  # its text is now this session's, and must go when that is deleted
                self._spares.drop(spare)

    async def load(self, resident: Resident) -> None:
        """Give the session its stored index, if it has none in memory."""
        resident.session.index = await self._pool.run(self._load, resident)

    async def fit(self, resident: Resident, state: State) -> None:
        """Take the text that `state` lacks out of the session's index in memory."""
        if resident.session.index.segments:
            resident.session.index = await self._pool.run(fitted, self._toolkit, state, resident.session.index)

    async def save(self, resident: Resident, index: Index) -> None:
        """Write the segments that the store lacks."""
        if resident.version and index.segments and not resident.has_unsaved_turns:
            await self._pool.run(self._save, resident, index)

    async def copy(self, origin: Resident, fork: Resident) -> None:
        assert fork.key
        session = origin.session
        session.index = await self.with_index(
            origin, fork.key.owner, session.state, lambda: ready_for_forks(self._toolkit, session.state, session.index)
        )
        for each in (origin, fork):
            await self.save(each, session.index)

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
