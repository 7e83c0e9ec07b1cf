"""Threads for work on a request's text, which would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvkeep_server.sessions.admission import long_lane_full

T = TypeVar("T")
LARGE_BYTES = 64 << 10


class Workers:
    """Large texts take turns on one thread: tokenising takes hundreds of bytes a token, and others must not wait."""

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
