"""The server's threads, for all work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep_server.errors import long_lane_full

T = TypeVar("T")
LARGE_TEXT_BYTES = 64 << 10


class Pool(ThreadPoolExecutor):
    async def run(self, action: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self, action, *arguments)


class Threads:
    """The server's thread pools. Each kind of work has its own, so that quick work never waits behind slow work."""

    def __init__(self, most_turns: int, most_large_texts: int) -> None:
        self.store = Pool(1, "kvkeep-store")
        self.small_snapshots, self.large_snapshots = Pool(1, "kvkeep-snapshots"), Pool(1, "kvkeep-large-snapshots")
        self.recall = Pool(most_turns, "kvkeep-recall")  # indexing can take seconds, so each turn has a thread
        self.embeddings = Pool(1, "kvkeep-embeddings")
        self._large_texts, self._room = Pool(1, "kvkeep-text"), most_large_texts

    async def run_on_text(self, size: int, action: Callable[[], T]) -> T:
        """Run `action`, which processes a text of `size` bytes, on a worker thread.

        Large texts run one at a time, since tokenising needs hundreds of bytes of memory for each token.
        """
        if size <= LARGE_TEXT_BYTES:
            return await asyncio.to_thread(action)
        if not self._room:
            raise long_lane_full()
        self._room -= 1
        try:
            return await self._large_texts.run(action)
        finally:
            self._room += 1

    def close(self) -> None:
        for pool in (self.small_snapshots, self.large_snapshots, self.recall, self.embeddings, self._large_texts):
            pool.shutdown(cancel_futures=True)
        self.store.shutdown()
