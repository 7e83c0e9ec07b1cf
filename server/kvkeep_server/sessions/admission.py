"""The queue. A turn is let in only with all the memory that it needs to finish."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from kvkeep.engine.turn import Turn
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Record

LONG_TOKENS = 512  # a turn with more than this to read waits in a lane of its own
LONG_READERS = 2  # reading more prompts at once would finish none sooner
PASSES = 16  # short turns that may go ahead of a long one


@dataclass(eq=False)
class Ticket:
    record: Record
    turn: Turn
    admitted: asyncio.Future[bool] = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    @property
    def long(self) -> bool:
        turn, record = self.turn, self.record
        replays = turn.request.rebuild or not (record.key or record.session.reader or record.session.resume)
        return len(turn.request.prompt) + (turn.start if replays else 0) > LONG_TOKENS


class Admission:
    def __init__(self, memory: Memory, max_running: int, max_queue: int) -> None:
        self._memory, self._max_running, self.max_queue = memory, max_running, max_queue
        self.long_queue = max(1, max_queue // 2)
        self.running: set[Ticket] = set()
        self.preparing = 0  # turns being loaded or tokenised: they are about to join
        self.background: Turn | None = None  # holds memory that any turn may take from it
        self._short, self._long = deque[Ticket](), deque[Ticket]()
        self._long_running: set[Ticket] = set()
        self._long_readers: set[Ticket] = set()
        self._blocked: Ticket | None = None  # its turn has come, and it waits for memory
        self._passers: set[Ticket] = set()  # those let in meanwhile
        self._passed = 0
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._short) + len(self._long)

    def check_room(self) -> None:
        if self.waiting + self.preparing >= self.max_queue + max(
            0, self._max_running - len(self.running) - self.waiting
        ):
            raise ApiError(429, "queue_full", "the queue is full; try again shortly, or send fewer at once", retry=True)

    def join(self, ticket: Ticket) -> None:
        if (size := ticket.turn.peak_bytes()) > self._memory.capacity:
            raise _too_large(size, self._memory.capacity)
        if ticket.long and len(self._long) >= self.long_queue:
            raise long_lane_full()
        (self._long if ticket.long else self._short).append(ticket)
        self.wake()

    def withdraw(self, ticket: Ticket, error: Exception | None = None) -> None:
        """Does nothing once the ticket has been let in."""
        if not ticket.admitted.done():
            (self._long if ticket in self._long else self._short).remove(ticket)
            ticket.admitted.set_exception(error) if error else ticket.admitted.set_result(False)
            self.wake()

    def has_read(self, ticket: Ticket) -> None:
        if ticket in self._long_readers:
            self._long_readers.remove(ticket)
            self.wake()

    def leave(self, ticket: Ticket) -> None:
        for tickets in (self.running, self._long_running, self._long_readers, self._passers):
            tickets.discard(ticket)
        self._blocked = None if self._blocked is ticket else self._blocked
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            while ticket := self._next():
                try:
                    await self._advance(ticket)
                except Exception as error:
                    self.withdraw(ticket, error)

    def _next(self) -> Ticket | None:
        if len(self.running) >= self._max_running:
            return None
        lane_open = len(self._long_readers) < LONG_READERS and len(self._long_running) < max(
            1, self._max_running * 3 // 4
        )
        long = self._long[0] if self._long and lane_open else None
        ticket = self._short[0] if self._short and (long is None or self._passed < PASSES) else long
        if ticket is None:
            return None
        memory, size = self._memory, ticket.turn.peak_bytes()
        if self.background and not memory.has_room(ticket.record, size):
            self.background.cancelled = True
            return None
        if self._blocked is not ticket:
            self._blocked = None
            self._passers.clear()
        if size > memory.capacity or memory.could_make_room(size):
            return ticket
        # Short turns that fit may pass it, but only while it would have to wait without them too.
        self._blocked = ticket
        if memory.could_make_room(size - sum(each.record.charged for each in self._passers)):
            return None
        return next((each for each in self._short if memory.could_make_room(each.turn.peak_bytes())), None)

    async def _advance(self, ticket: Ticket) -> None:
        """Let the ticket in, or free something for it."""
        memory, size = self._memory, ticket.turn.peak_bytes()
        if not memory.has_room(ticket.record, size):
            if size > memory.capacity or not await memory.give_way(ticket.record):
                raise _too_large(size, memory.capacity)
            return
        if ticket in self._long:
            self._long.remove(ticket)
            self._long_running.add(ticket)
            self._long_readers.add(ticket)
            self._passed = 0
        else:
            self._short.remove(ticket)
            self._passed += bool(self._long)
        if self._blocked:
            self._passers.add(ticket)
        memory.charge(ticket.record, size)
        ticket.record.pinned = True
        self.running.add(ticket)
        ticket.admitted.set_result(True)


def long_lane_full() -> ApiError:
    return ApiError(429, "queue_full", "too many long prompts are waiting; try again shortly", retry=True)


def _too_large(size: int, capacity: int) -> ApiError:
    problem = f"this turn needs {size} bytes of cache, and --cache-memory is {capacity}"
    remedy = "choose a policy that keeps fewer entries, with `rebuild` if the session once had a larger one"
    return ApiError(413, "limit_exceeded", f"{problem}; {remedy}", "policy")
