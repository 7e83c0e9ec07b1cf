"""The server's threads, for all work that would hold up the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvkeep_server.errors import long_lane_full

T = TypeVar("T")
LARGE_TEXT_BYTES, HUGE_TEXT_BYTES = 64 << 10, 512 << 10


class Pool(ThreadPoolExecutor):
    async def run(self, action: Callable[..., T], *arguments: Any) -> T:
        context = contextvars.copy_context()  # so that what it logs has the request's id
        return await asyncio.get_running_loop().run_in_executor(self, context.run, action, *arguments)


class Threads:
    """The server's thread pools. Each kind of work has its own, so that quick work never waits behind slow work."""

    def __init__(self, most_turns: int, most_large_texts: int) -> None:
        self.store = Pool(1, "kvkeep-store")
        self.small_snapshots, self.large_snapshots = Pool(1, "kvkeep-snapshots"), Pool(1, "kvkeep-large-snapshots")
        self.recall = Pool(most_turns, "kvkeep-recall")  # indexing can take seconds, so each turn has a thread
        self.embeddings = Pool(1, "kvkeep-embeddings")
        self._small_texts = Pool(most_turns, "kvkeep-text")  # a turn may wait here for its grammar
        self._large_texts, self._huge_texts = Pool(1, "kvkeep-large-text"), Pool(1, "kvkeep-huge-text")
        self._room = dict.fromkeys((self._large_texts, self._huge_texts), most_large_texts)

    async def run_on_text(self, size: int, action: Callable[[], T]) -> T:
        """Run `action`, which processes a text of `size` bytes, on a worker thread.

        Large texts run one at a time, since tokenising needs hundreds of bytes of memory for each token. Huge ones,
        which can take seconds, have a lane of their own.
        """
        if size <= LARGE_TEXT_BYTES:
            return await self._small_texts.run(action)
        lane = self._large_texts if size <= HUGE_TEXT_BYTES else self._huge_texts
        if not self._room[lane]:
            raise long_lane_full()
        self._room[lane] -= 1
        try:
            return await lane.run(action)
        finally:
            self._room[lane] += 1

    async def run_if_large(self, size: int, action: Callable[[], T]) -> T:
        """As `run_on_text`, for an action that is quick enough for the event loop if its text is small."""
        return action() if size <= LARGE_TEXT_BYTES else await self.run_on_text(size, action)

    def close(self) -> None:
        texts = self._small_texts, self._large_texts, self._huge_texts
        for pool in (self.small_snapshots, self.large_snapshots, self.recall, self.embeddings, *texts):
            pool.shutdown(cancel_futures=True)
        self.store.shutdown()
