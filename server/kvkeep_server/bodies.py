"""Reads request bodies, with limits on each body's size and upload time, and on the total bytes in flight."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from kvkeep.errors import check_limit
from kvkeep_server.errors import ApiError

MOST_BYTES = 64 << 20  # in flight
SMALL_BYTES = 64 << 10  # a body up to this size is never refused for the others' sake
SLOWEST_BYTES = 64 << 10  # a second, on average, once the first `seconds` are over


class Bodies:
    """Reads requests' bodies, and bounds the memory that they take together. Only the event loop uses it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.held = self.ended = 0  # the bytes of the bodies in flight, and of all earlier ones
        self._held_by_large = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request, limit: int, remedy: str) -> AsyncIterator[bytes]:
        """Read and yield the request's body, which counts as in flight until the `with` block ends.

        Raises as soon as the body passes a limit.
        """
        check_limit("body", int(request.headers.get("content-length", 0)), limit, "bytes", remedy)
        received, counted = bytearray(), 0
        try:
            async for part in self._parts(request):
                check_limit("body", counted + len(part), limit, "bytes or more", remedy)
                self._count(counted, counted := counted + len(part))
                if counted > SMALL_BYTES and self._held_by_large > MOST_BYTES:
                    problem = "too many large requests are arriving at once"
                    raise ApiError(429, "too_many_bytes", f"{problem}; try again shortly", retry=True)
                received += part
            request.state.size, body = counted, bytes(received)
            received.clear()
            yield body
        finally:
            received.clear()  # an error's traceback would keep it
            self._count(counted, 0)
            self.ended += counted

    def _count(self, before: int, after: int) -> None:
        self.held += after - before
        self._held_by_large += after * (after > SMALL_BYTES) - before * (before > SMALL_BYTES)

    async def _parts(self, request: Request) -> AsyncIterator[bytes]:
        now, parts = asyncio.get_running_loop().time, request.stream()
        deadline = now() + self._seconds
        try:
            while True:
                async with asyncio.timeout_at(min(deadline, now() + self._seconds)):
                    part = await anext(parts, None)
                if part is None:
                    return
                deadline += len(part) / SLOWEST_BYTES
                yield part
        except ClientDisconnect:
            raise ApiError(499, "aborted", "the client left") from None
        except TimeoutError:
            error = ApiError(408, "request_timeout", "the body stopped coming, or came too slowly; send it again")
            error.headers = {"Connection": "close"}
            raise error from None
