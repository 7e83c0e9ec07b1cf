"""Threads for work on a request's text, which would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvkeep_server.sessions.admission import long_lane_full

T = TypeVar("T")
LARGE_BYTES = 64 << 10


class Workers:
    """Runs text work, such as tokenising, off the event loop.

    Requests above LARGE_BYTES run one at a time on their own thread. Tokenising needs hundreds of bytes of memory per
    token, and small requests must not queue behind large ones.
    """

    def __init__(self, most_large: int) -> None:
        self._lane, self._room = ThreadPoolExecutor(1, "kvkeep-text"), most_large

    async def run(self, size: int, action: Callable[[], T]) -> T:
        if size <= LARGE_BYTES:
            return await asyncio.to_thread(action)
        if not self._room:
            raise long_lane_full()
        self._room -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._lane, action)
        finally:
            self._room += 1
