"""Takes a planned turn through the queue and the engine, and offers it every snapshot that it could start from."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvkeep.engine.snapshot import Snapshot, Start, best_start
from kvkeep.engine.turn import Turn
from kvkeep.engine.writer import Token
from kvkeep.session.live import LiveSession
from kvkeep.session.plan import Plan
from kvkeep.spans import total, without
from kvkeep_server.memory.admission import Ticket
from kvkeep_server.memory.prefixes import FEWEST_SAVED
from kvkeep_server.metrics import Meter
from kvkeep_server.residents.resident import Resident
from kvkeep_server.residents.snapshots import SLOW_TOKENS
from kvkeep_server.resources import Resources
from kvkeep_server.store.base import Key
from kvkeep_server.turns.job import Job


class StartLostError(Exception):
    """The cache that a plan counted on was dropped while its turn waited in the queue."""


@dataclass(frozen=True)
class Runner:
    """Runs one turn. It never changes the session's state: the caller does that if the turn succeeds."""

    resources: Resources
    job: Job
    resident: Resident
    plan: Plan
    turn: Turn
    lender: LiveSession | None = None  # another session, whose caches the turn may copy
    stored_lender: Resident | None = None  # the lender as the store has it
    is_lender_shared: bool = False  # the lender may be another user's: see `Snapshot.shared`

    @contextlib.asynccontextmanager
    async def running(self, needs_its_start: bool = False) -> AsyncIterator[None]:
        """Run the turn to its end, and keep its memory reserved during the `with` block, which stores the result.

        With `needs_its_start`, raise StartLostError if the turn's starting snapshot was dropped while it was queued,
        instead of replaying the log.
        """
        resident, turn, session, memory = self.resident, self.turn, self.resident.session, self.resources.memory
        self.job.line.policy = turn.plan.policy
        session.lend_to(turn)
        counted_on, ticket = self._own_start().position, self._ticket(self._best_start().position)
        try:
            self.job.join_queue(ticket)
            if not await ticket.admitted:
                raise self.job.cancel_reason
            if needs_its_start and self._best_start().position < counted_on:
                raise StartLostError
            await self._run_in_engine(ticket)
            yield
        finally:
            unkept = turn.snapshot() if not turn.error else None
            if session.running is turn:
                session.take_back(turn, None)
            resident.in_use = False
            memory.charge(resident, session.nbytes)
            if unkept and not session.cache and self._may_share:  # a retry can reuse what it has read
                memory.keep_as_prefix(self._source, unkept)
            self.resources.admission.leave(ticket)

    def _own_start(self) -> Start:
        """Return the best start among the session's snapshots and its lender's, in memory or in the store."""
        lent = [self._lent(each) for lender in (self.lender, self.stored_lender) if lender for each in lender.snapshots]
        return best_start(self.turn.log, self.turn.plan.latest_start, [*self.resident.snapshots, *lent])

    def _lent(self, snapshot: Snapshot | None) -> Snapshot | None:
        return snapshot.shared() if snapshot and self.is_lender_shared else snapshot

    def _best_start(self) -> Start:
        """Return `_own_start`, or a start from a shared prefix if that saves enough tokens to be worth copying."""
        own, turn, prefixes = self._own_start(), self.turn, self.resources.memory.prefixes
        if not self._may_share or turn.plan.read_end - own.position <= FEWEST_SAVED:
            return own
        shared = best_start(turn.log, turn.plan.latest_start, prefixes.like(self.job.owner, turn.log))
        return shared if shared.position >= own.position + FEWEST_SAVED else own

    @property
    def _source(self) -> Key:
        """The key under which the turn leaves its prefixes."""
        return self.resident.key or Key(self.job.owner, "")

    @property
    def _may_share(self) -> bool:
        """Whether the turn may use and create prefixes. Scoring may not, nor may later turns under a `session_id`.

        Nor may a turn on a temporary copy of a session, since its prefixes would not be deleted with that session.
        """
        is_like_others = not self.turn.plan.prompt_start or self.resident.is_chat
        is_like_others = is_like_others if self.resident.key else not self.job.session_id
        return bool(self.resources.memory.prefixes.capacity) and is_like_others and not self.turn.observer

    def _ticket(self, start: int) -> Ticket:
        resident, turn, cache = self.resident, self.turn, self.resident.session.state.cache
        ticket = Ticket(resident, turn, total(without([(start, turn.plan.read_end)], turn.log.skims())))
        if cache and start and not turn.plan.policy.evicts_like(cache.policy):
            ticket.copy_bytes = cache.bytes
        if self._may_share and turn.plan.read_end - start > FEWEST_SAVED:
            prefixes, first = self.resources.memory.prefixes, self.plan.state.first or 0
            goes_on = resident.is_chat and resident.exists
            turn.copies_at, ticket.prefix_bytes = prefixes.plan_copies(self.job.owner, turn, start, first, goes_on)
        return ticket

    async def _lend_start(self) -> None:
        """Give the turn its best start, which is loaded first if it is in the store."""
        turn, session, memory = self.turn, self.resident.session, self.resources.memory
        if (chosen := (start := self._best_start()).snapshot) and not chosen.loaded:
            source, session.cache = self.stored_lender or self.resident, None
            loaded = await self.resources.snapshots.load(source, start.position, turn.room_for_states)
            session.cache = self._lent(loaded)
            chosen = self._best_start().snapshot
        session.lend_to(turn, [chosen])
        turn.relative = self.lender.running if self.lender else None
        turn.is_relative_shared = self.is_lender_shared
        memory.prefixes.touch(chosen)
        # A chat's client may come back to a long branch that it leaves now.
        cache, used = session.cache, turn.start.position if turn.takes_cache else 0
        if cache and self.resident.is_chat and cache.position - used > SLOW_TOKENS:
            turn.takes_cache &= not memory.keep_as_prefix(self._source, cache)
        session.hand_over()

    async def _run_in_engine(self, ticket: Ticket) -> None:
        job, turn, admission = self.job, self.turn, self.resources.admission
        loop, left_engine = asyncio.get_running_loop(), asyncio.Event()
        meter, on_token = Meter(self.resources.metrics, turn.plan.policy.name, job.arrived_at), turn.on_token

        def deliver(token: Token) -> None:
            meter.token(token)
            admission.finished_reading(ticket)
            if on_token:
                on_token(token)

        def on_loop(action: Callable[..., Any], *arguments: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(action, *arguments)

        turn.on_token, turn.on_leave = partial(on_loop, deliver), partial(on_loop, left_engine.set)
        turn.on_copy = partial(on_loop, admission.add_prefix, ticket, self._source)
        turn.copies_at = turn.copies_at if ticket.prefix_bytes else set()
        while True:
            if not turn.reader and not (turn.tokens and job.cancelled):
                await self._lend_start()
            self.resources.engine.submit(turn)
            job.entered_engine.set()
            await left_engine.wait()
            left_engine.clear()
            if turn.outcome:
                break
            if not job.cancelled:  # it has paused, and needs the memory for more of its reply
                admission.pause(ticket)
                await ticket.admitted
        job.line.tokens.update(meter.end(turn, self.plan.prompt_counts(turn)))
        if turn.error:
            raise turn.error
