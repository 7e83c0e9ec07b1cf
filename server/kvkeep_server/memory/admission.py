"""The admission queue. A turn is admitted with the memory for its prompt and the start of its reply.

A longer reply pauses to ask for more, REPLY_STEP tokens at a time. If paused turns hold so much memory that the oldest
could never resume, the youngest are preempted: they lose their caches, and replay their logs when there is room again.

Turns with long prompts wait in a separate lane, so that a flood of them cannot hold up short ones.
"""

import asyncio
from bisect import insort
from collections import deque
from dataclasses import dataclass, field

from kvkeep.engine.snapshot import Snapshot
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep_server.errors import ApiError, long_lane_full
from kvkeep_server.memory.cap import Memory
from kvkeep_server.residents.resident import Resident
from kvkeep_server.store.base import Key

LONG_TOKENS = 512  # a turn with more than this to read takes the long lane
LONG_READERS = 2  # reading more long prompts at once would finish none of them sooner
REPLY_STEP = 128  # tokens of a reply for which memory is reserved at a time
MOST_OVERTAKES = 16  # short turns that may go ahead of the first long one


@dataclass(eq=False)
class Ticket:
    """A turn's place in the queue."""

    resident: Resident
    turn: Turn
    tokens_to_read: int
    copy_bytes: int = 0  # for K/V that is in memory twice for a moment, as when its policy changes
    prefix_bytes: int = 0  # for the prefixes that it will leave behind. It goes without them rather than wait.
    state_bytes: int = 0  # for its state checkpoints. It keeps fewer rather than wait.
    admitted: asyncio.Future[bool] = field(default_factory=lambda: asyncio.get_running_loop().create_future())


class Admission:
    """Decides which waiting turn runs next, and reserves its memory."""

    def __init__(self, memory: Memory, max_running: int, max_queue: int) -> None:
        self._memory, self._max_running, self.max_queue = memory, max_running, max_queue
        self.max_long_queue, self._max_long_running = max(1, max_queue // 2), max(1, max_running * 3 // 4)
        self.running: set[Ticket] = set()
        self.preparing = 0  # turns that are being loaded or tokenised, and will then join the queue
        self.background: Turn | None = None  # an audit, which is cancelled if any other turn needs its memory
        self._short, self._long = deque[Ticket](), deque[Ticket]()
        self._long_running: set[Ticket] = set()
        self._long_reading: set[Ticket] = set()  # those of them that have not yet made a token
        self._paused: list[Ticket] = []  # running turns that wait for more memory, oldest first
        self._overtakes = 0
        self._blocked: Ticket | None = None  # it is first in line, and must wait until running turns free memory
        self._admitted_past_blocked: set[Ticket] = set()

    @property
    def waiting(self) -> int:
        return len(self._short) + len(self._long)

    def check_room(self, turns: int = 1) -> None:
        can_start_now = max(0, self._max_running - len(self.running) - self.waiting)
        if turns > (most := self.max_queue + self._max_running):
            raise InputError(f"n is {turns}, and this server takes {most} turns at once; ask for fewer", "n")
        if self.waiting + self.preparing + turns > self.max_queue + can_start_now:
            raise ApiError(429, "queue_full", "the queue is full; try again shortly, or send fewer at once", retry=True)

    def join(self, ticket: Ticket) -> None:
        if ticket.turn.peak_bytes() > self._memory.capacity:
            ticket.turn.checkpoint = ticket.turn.checkpoint_at = None
        if (size := ticket.turn.peak_bytes()) > self._memory.capacity:
            raise _too_large(size, self._memory.capacity)
        _grant_step(ticket.turn)
        is_long = ticket.tokens_to_read > LONG_TOKENS
        if is_long and len(self._long) >= self.max_long_queue:
            raise long_lane_full()
        (self._long if is_long else self._short).append(ticket)
        self.wake()

    def pause(self, ticket: Ticket) -> None:
        """Queue a paused turn for the memory to generate more tokens. `ticket.admitted` resolves when it may resume."""
        ticket.admitted = asyncio.get_running_loop().create_future()
        _grant_step(ticket.turn)
        insort(self._paused, ticket, key=lambda each: each.turn.created_at)
        self.wake()

    def withdraw(self, ticket: Ticket, error: Exception | None = None) -> None:
        """Take a ticket out of the queue. Does nothing once it has been admitted."""
        if ticket.admitted.done():
            return
        next(lane for lane in (self._paused, self._long, self._short) if ticket in lane).remove(ticket)
        if error:
            ticket.admitted.set_exception(error)
        else:
            ticket.admitted.set_result(False)
        self.wake()

    def add_prefix(self, ticket: Ticket, source: Key, prefix: Snapshot) -> None:
        """Keep a running turn's copy of its cache as a prefix, and deduct its bytes from the turn's reservation."""
        size = min(prefix.nbytes + prefix.log.nbytes, ticket.prefix_bytes)
        ticket.prefix_bytes -= size
        self._memory.charge(ticket.resident, ticket.resident.charged - size)
        self._memory.prefixes.add(source, prefix)

    def finished_reading(self, ticket: Ticket) -> None:
        if ticket.copy_bytes:
            self._memory.charge(ticket.resident, ticket.resident.charged - ticket.copy_bytes)
            ticket.copy_bytes = 0
            self.wake()
        if ticket in self._long_reading:
            self._long_reading.remove(ticket)
            self.wake()

    def leave(self, ticket: Ticket) -> None:
        for tickets in (self.running, self._long_running, self._long_reading, self._admitted_past_blocked):
            tickets.discard(ticket)
        self._blocked = None if self._blocked is ticket else self._blocked
        self.wake()

    def wake(self) -> None:
        self._memory.changed.set()

    async def run(self) -> None:
        memory = self._memory
        while await memory.changed.wait():
            memory.changed.clear()
            passed = set[Ticket]()  # they wait for snapshots to be written, and others may go ahead of them
            while ticket := self._next(passed):
                try:
                    if self._make_room(ticket):
                        self._admit(ticket)
                    else:
                        passed.add(ticket)
                except Exception as error:
                    self.withdraw(ticket, error)
            memory.shed_excess()

    def _size(self, ticket: Ticket) -> int:
        """Return the bytes to reserve for a turn's cache, a temporary copy of it, and its recall index.

        Prefixes and state checkpoints are not counted. The result exceeds --cache-memory only if the cache alone does.
        """
        peak = ticket.turn.peak_bytes()
        return max(peak, min(self._memory.capacity, peak + ticket.copy_bytes + ticket.resident.session.index.nbytes))

    def _next(self, passed: set[Ticket]) -> Ticket | None:
        """Return the next ticket to admit, skipping those in `passed`, or None if all must wait."""
        lanes = self._short, self._long
        short, long = ([each for each in lane if each not in passed and not each.resident.saving] for lane in lanes)
        paused, memory = [each for each in self._paused if each not in passed], self._memory
        if paused:
            self._preempt_for(paused[0])
        if growing := next((each for each in paused if memory.could_make_room(self._size(each), each.resident)), None):
            return growing
        if len(self.running) >= self._max_running:
            return None
        if (ticket := paused[0] if paused else self._first_in_line(short, long)) is None:
            return None
        size = self._size(ticket)
        if self.background and not memory.has_room(ticket.resident, size):
            self.background.cancelled = True
            return None
        if self._blocked is not ticket:
            self._blocked = None
            self._admitted_past_blocked.clear()
        if size > memory.capacity or memory.could_make_room(size, ticket.resident):
            return ticket
        # The ticket must wait for memory, and short turns that fit may start ahead of it. Stop admitting them once it
        # would fit without the turns that went ahead, or a steady flow of them could starve it.
        self._blocked = ticket
        gone_ahead = sum(each.resident.charged for each in self._admitted_past_blocked)
        if memory.fits(size, memory.in_use_beside(ticket.resident) - gone_ahead):
            return None
        return next((each for each in short if memory.could_make_room(self._size(each))), None)

    def _preempt_for(self, oldest: Ticket) -> None:
        """Drop younger paused turns' caches, until `oldest` needs to wait only for turns that are still running."""
        younger = self._paused[self._paused.index(oldest) + 1 :]
        while younger and not self._memory.fits(self._size(oldest), sum(each.resident.charged for each in younger)):
            youngest = younger.pop()
            youngest.prefix_bytes = 0
            self._memory.drop(youngest.resident)

    def _first_in_line(self, short: list[Ticket], long: list[Ticket]) -> Ticket | None:
        lane_is_open = len(self._long_reading) < LONG_READERS and len(self._long_running) < self._max_long_running
        first_long = long[0] if long and lane_is_open else None
        return short[0] if short and (first_long is None or self._overtakes < MOST_OVERTAKES) else first_long

    def _make_room(self, ticket: Ticket) -> bool:
        memory, size = self._memory, self._size(ticket)
        if size > memory.capacity:
            raise _too_large(size, memory.capacity)
        spare = max(0, memory.shared_capacity - memory.in_use_beside(ticket.resident) - size)
        ticket.state_bytes = min(ticket.turn.wanted_for_states(), spare // 2)  # the other half is for later turns
        size += ticket.state_bytes
        for_prefixes = sum(each.prefix_bytes for each in (ticket, *self.running))
        fits = size + ticket.prefix_bytes + memory.in_use_beside(ticket.resident) <= memory.shared_capacity
        if for_prefixes > memory.prefixes.capacity or not fits:
            ticket.prefix_bytes = 0
        return memory.make_room(ticket.resident, size + ticket.prefix_bytes, is_short=ticket not in self._long)

    def _admit(self, ticket: Ticket) -> None:
        memory, size = self._memory, self._size(ticket)
        ticket.copy_bytes = min(ticket.copy_bytes, size - ticket.turn.peak_bytes())
        size += ticket.prefix_bytes + ticket.state_bytes
        ticket.turn.room_for_states = ticket.state_bytes
        if ticket in self._paused:
            self._paused.remove(ticket)
        elif ticket in self._long:
            self._long.remove(ticket)
            self._long_running.add(ticket)
            self._long_reading.add(ticket)
            self._overtakes = 0
        else:
            self._short.remove(ticket)
            self._overtakes += bool(self._long)
        if self._blocked is ticket:
            self._blocked = None
        elif self._blocked and ticket not in self.running:
            self._admitted_past_blocked.add(ticket)
        memory.charge(ticket.resident, size)
        ticket.resident.in_use = True
        self.running.add(ticket)
        ticket.admitted.set_result(True)


def _grant_step(turn: Turn) -> None:
    """Raise a turn's `granted_tokens` by REPLY_STEP, or to the whole reply if that takes no more memory."""
    step, whole = len(turn.tokens) + REPLY_STEP, turn.plan.generation.max_tokens
    turn.granted_tokens = step if turn.peak_bytes(step) < turn.peak_bytes(whole) else whole


def _too_large(size: int, capacity: int) -> ApiError:
    problem = f"this turn needs {size} bytes of cache, and --cache-memory is {capacity}"
    remedy = "choose a policy that keeps fewer entries, with `rebuild` if the session once had a larger one"
    return ApiError(413, "limit_exceeded", f"{problem}; {remedy}", "policy")
