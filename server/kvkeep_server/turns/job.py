"""A job: one request while the server works on it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from kvkeep.session.events import Event
from kvkeep_server.errors import ApiError, as_api_error
from kvkeep_server.logs.request_line import RequestLine
from kvkeep_server.memory.admission import Admission, Ticket


class Job:
    """One request's cancellable work, with the queue that delivers its reply's events.

    The work runs in its own asyncio task, so a turn is still stored if the route's task is cancelled.
    """

    task: asyncio.Task[Any]

    def __init__(self, admission: Admission, owner: str, size: int, line: RequestLine, turns: int) -> None:
        """Reserve places in the admission queue for `turns` turns, or raise if it is full.

        `size` is the size of the request's body, in bytes, and `line` is the request's line in the log.
        """
        admission.check_room(turns)
        admission.preparing += turns
        self._admission, self._places, self._tickets = admission, turns, list[Ticket]()
        self.owner, self.size, self.arrived_at = owner, size, time.perf_counter()
        self.line = line
        self.session_id: str | None = None
        self.exchange_id: str | None = None  # for a chat: the id of this request with its reply
        self.cancelled, self.cancel_reason = False, ApiError(499, "aborted", "the client left")
        self.error: ApiError | None = None
        self.events = asyncio.Queue[tuple[int, Event] | None]()  # each with its choice's number. None ends them.
        # These are set in this order, and all of them when the job ends.
        self.queued, self.entered_engine, self.has_output = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._was_refused = False

    def start(self, work: Callable[["Job"], Awaitable[Any]]) -> None:
        self.task = asyncio.create_task(self._run(work))

    async def _run(self, work: Callable[["Job"], Awaitable[Any]]) -> Any:
        try:
            return await work(self)
        except Exception as error:
            self.error, self._was_refused = as_api_error(error), not self.entered_engine.is_set()
        finally:
            self.line.session = self.line.session or self.session_id
            self._admission.preparing -= self._places
            self._tickets.clear()
            for event in (self.queued, self.entered_engine, self.has_output):
                event.set()
            self.events.put_nowait(None)

    def join_queue(self, ticket: Ticket) -> None:
        """Put a turn's ticket in the admission queue, using up one of the places that the job reserved."""
        if self._places:
            self._places, self._admission.preparing = self._places - 1, self._admission.preparing - 1
        if self.cancelled:
            raise self.cancel_reason
        self._admission.join(ticket)
        self._tickets.append(ticket)
        self.queued.set()

    def cancel(self, reason: ApiError | None = None) -> None:
        """Stop the job's turns, unless they have ended. Without a `reason`, the error says that the client left."""
        self.cancelled, self.cancel_reason = True, reason or self.cancel_reason
        for ticket in self._tickets:
            ticket.turn.cancelled = True
            self._admission.withdraw(ticket)

    async def accepted(self, patience: float) -> None:
        """Wait until a turn enters the engine, or is queued and the request is `patience` seconds old.

        A refusal is raised here, while the HTTP status can still be set.
        """
        await self.queued.wait()
        await wait_for(self.entered_engine, self.arrived_at + patience - time.perf_counter())
        if self.error and self._was_refused:
            raise self.error

    async def stream(self) -> AsyncIterator[tuple[int, Event]]:
        """Yield the events of every choice as they come. Then raise the job's error, if it has one."""
        while item := await self.events.get():
            yield item
        await self.result()

    async def result(self) -> Any:
        """Wait for the job's end, and return what its work returned. Raise its error, if it has one."""
        result = await asyncio.shield(self.task)
        if self.error:
            raise self.error
        return result


async def wait_for(event: asyncio.Event, seconds: float) -> bool:
    """Wait at most `seconds` for the event, and return whether it is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
