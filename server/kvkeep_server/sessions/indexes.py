"""Saves recall's indexes to the store and loads them again. A failure loses nothing: the log can be indexed anew."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep.conversation.planned import Alternative, PlannedTurn
from kvkeep.conversation.recall.chunk import Chunk
from kvkeep.conversation.recall.index import CHUNK_PASSAGES, Index
from kvkeep.conversation.requests import Request
from kvkeep.conversation.searching import source_of
from kvkeep.conversation.toolkit import Toolkit
from kvkeep_server.sessions.record import Record
from kvkeep_server.store.base import Store, StoreError
from kvkeep_server.store.quota import Quota

T = TypeVar("T")
PART = "recall-"  # and then the chunk's number
logger = logging.getLogger("kvkeep")


class Indexes:
    """Indexing can take seconds, so there is a thread for each turn that may be at it, and none waits for another."""

    def __init__(self, store: Store, quota: Quota, toolkit: Toolkit, most_turns: int) -> None:
        self._store, self._quota = store, quota
        self._embedder = toolkit.recaller.embedder.name if toolkit.recaller.embedder else ""
        self._threads = ThreadPoolExecutor(most_turns, "kvkeep-recall")

    async def add_recall(self, record: Record, request: Request | Alternative, planned: PlannedTurn) -> PlannedTurn:
        def load_and_add() -> PlannedTurn:
            record.conversation.index = self._load(record)
            return record.conversation.add_recall(request, planned)

        return await self._call(load_and_add)

    async def save(self, record: Record, index: Index) -> None:
        """Write the chunks that the store lacks."""
        if record.head and index.chunks and not record.has_unsaved_turns:
            await self._call(self._save, record, index)

    async def copy(self, origin: Record, fork: Record) -> None:
        await self.save(fork, await self._call(self._load, origin))

    def _load(self, record: Record) -> Index:
        if record.conversation.index.chunks or not record.key or not record.head:
            return record.conversation.index
        source, chunks = source_of(record.conversation.state), list[Chunk]()
        try:
            while not chunks or len(chunks[-1]) == CHUNK_PASSAGES:
                data = self._store.load_part(record.key, record.head.life, f"{PART}{len(chunks)}")
                if not data or not (
                    chunk := Chunk.decode(data, source, chunks[-1].end if chunks else 0, self._embedder)
                ):
                    break
                chunks.append(chunk)
        except StoreError as error:
            logger.warning("an index was not loaded, so it is made again: %s", error)
        record.stored_index = record.head.life, [chunk.id for chunk in chunks]
        return Index(tuple(chunks))

    def _save(self, record: Record, index: Index) -> None:
        assert record.key and record.head
        life, stored = record.stored_index if record.stored_index[0] == record.head.life else (record.head.life, [])
        names = [f"{PART}{number}" for number in range(len(index.chunks))]
        try:
            for name, chunk, id in zip(
                names, index.chunks, itertools.chain(stored, itertools.repeat(None)), strict=False
            ):
                if chunk.id != id:
                    self._quota.save_part(record.key, life, name, chunk.encode(self._embedder))
            # If --store-size has dropped some of them, the next turn writes them all.
            is_whole = self._store.keep_parts(record.key, life, PART, names)
            record.stored_index = life, [chunk.id for chunk in index.chunks] if is_whole else []
        except StoreError as error:
            logger.warning("an index was not saved, so it may have to be made again: %s", error)

    async def _call(self, action: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, action, *arguments)
