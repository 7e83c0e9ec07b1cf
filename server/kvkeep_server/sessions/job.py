"""One request's way through the server: hold its session, plan the turn, wait, run it, and store it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from kvkeep.conversation.planned import Alternative, PlannedTurn
from kvkeep.conversation.recalling import needs_index
from kvkeep.conversation.requests import Generate, ListHeads, Request, Score, Search
from kvkeep.conversation.resending import Bookmark
from kvkeep.engine.thread import EngineThread
from kvkeep.engine.turn import Token, Turn
from kvkeep_server.errors import ApiError, as_api_error
from kvkeep_server.metrics import Metrics
from kvkeep_server.sessions.admission import Admission, Ticket
from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.audit import Auditor
from kvkeep_server.sessions.chats import Chats, ChatTarget, ChatTurn
from kvkeep_server.sessions.directory import Directory, unknown_session
from kvkeep_server.sessions.exchanges import Receipt
from kvkeep_server.sessions.indexes import Indexes
from kvkeep_server.sessions.prefixes import Prefixes
from kvkeep_server.sessions.record import Record
from kvkeep_server.sessions.snapshots import Snapshots
from kvkeep_server.sessions.starting import Starter
from kvkeep_server.sessions.workers import Workers
from kvkeep_server.store.base import Key, StoreError

logger = logging.getLogger("kvkeep")


class OneOff(NamedTuple):
    owner: str


# The session that a request is for: a named one, the chat that its history matches, or one that is not kept.
Target = Key | ChatTarget | OneOff


@dataclass(frozen=True)
class JobContext:
    """The parts of the server that a job uses."""

    directory: Directory
    chats: Chats
    workers: Workers
    admission: Admission
    engine: EngineThread
    archive: Archive
    snapshots: Snapshots
    indexes: Indexes
    prefixes: Prefixes
    metrics: Metrics
    auditor: Auditor


class Job:
    """Runs one request from start to finish.

    It has its own asyncio task, so the turn is still stored or undone if the route's task is cancelled.
    """

    planned: PlannedTurn  # set by the time `started` returns
    chat: ChatTurn  # likewise, if the target is a chat

    def __init__(self, context: JobContext, target: Target, request: Request | Alternative, size: int) -> None:
        """`size` is that of the request's body, in bytes."""
        self._context, self._target, self._request, self._size = context, target, request, size
        self.session_id: str | None = None
        self.arrived_at = time.perf_counter()
        self.cancelled = False
        self.error: ApiError | None = None
        self._cancel_reason: Exception | None = None
        self._ticket: Ticket | None = None
        self._queued, self._started, self._reached_engine = asyncio.Event(), asyncio.Event(), False
        self._has_output = asyncio.Event()
        self._tokens: asyncio.Queue[Token | None] = asyncio.Queue()
        # The other choices of its request hold places in the queue until they start, which is at its first token.
        self._places_held = request.alternatives if isinstance(request, Generate) else 0
        context.admission.preparing += 1 + self._places_held
        self._is_preparing = True
        self.task = asyncio.create_task(self._drive())

    @property
    def turn(self) -> Turn:
        assert self.planned.turn
        return self.planned.turn

    def filled(self, receipt: Receipt) -> Receipt:
        counts = self.planned.prompt_counts()
        made = len(self.turn.tokens), self.planned.parsed.reasoning_tokens, str(self.turn.outcome)
        return Receipt(receipt.request, counts.total, counts.cached, *made)

    def cancel(self, reason: Exception | None = None) -> None:
        """Stop the turn, unless it has ended. No reason means that the client has left."""
        self.cancelled, self._cancel_reason = True, self._cancel_reason or reason
        if self._ticket:
            self._ticket.turn.cancelled = True
            self._context.admission.withdraw(self._ticket)

    async def started(self, patience: float) -> None:
        """Wait until the turn reaches the engine, or is in the queue and `patience` seconds have passed since it came.

        Earlier errors are raised here, while the HTTP status can be set.
        """
        await self._queued.wait()
        await _wait(self._started, self.arrived_at + patience - time.perf_counter())
        self._raise_if_refused()

    async def has_output(self, patience: float | None = None) -> bool:
        """Wait for the first token or the job's end. False if `patience` seconds pass first."""
        return await _wait(self._has_output, patience)

    async def planned_or_raise(self) -> None:
        """Wait until `planned` can be used."""
        await self._started.wait()
        self._raise_if_refused()

    def _raise_if_refused(self) -> None:
        if self.error and not self._reached_engine:
            raise self.error

    async def tokens(self) -> AsyncIterator[Token]:
        """Yield each generated token, then wait until the turn is stored. Raise the job's error, if it has one."""
        while token := await self._tokens.get():
            yield token
        await self.finished()

    async def finished(self) -> None:
        await asyncio.shield(self.task)
        if self.error:
            raise self.error

    async def _drive(self) -> None:
        try:
            target, request, chats = self._target, self._request, self._context.chats
            if isinstance(target, ChatTarget):
                assert isinstance(request, Generate)
                async with chats.hold(target, request, self) as self.chat:
                    self.session_id = self.chat.session_id
                    await self._run(self.chat.record, self.chat.request)
            elif isinstance(target, Key):
                self.session_id, will_change = target.session_id, not isinstance(request, Score | ListHeads | Search)
                async with chats.hold_id(target, self, will_change) as record:
                    await self._run(record, request)
            else:
                async with self._context.directory.hold(None, self) as record:
                    await self._run(record, request)
        except Exception as error:
            self.error = as_api_error(error)
        finally:
            self._stop_preparing()
            self._free_places()
            if self._ticket:
                self._context.admission.leave(self._ticket)
            for event in (self._queued, self._started, self._has_output):
                event.set()
            self._tokens.put_nowait(None)

    async def _run(self, record: Record, request: Request | Alternative) -> None:
        context, conversation = self._context, record.conversation
        if record.key and not isinstance(request, Generate) and not record.exists:
            raise unknown_session(record.key)
        # A chat needs no check: if it cannot be stored, its client still has it.
        must_be_stored = isinstance(self._target, ChatTarget) and bool(self._target.receipt) and record.may_store
        if isinstance(request, Generate) and (isinstance(self._target, Key) or must_be_stored):
            await context.directory.check_store_size()
        if is_audited := isinstance(request, Generate) and context.auditor.chooses():
            request = replace(request, logprobs=True)
        planned = await self._plan(record, request)
        try:
            await context.directory.check_new(record, must_be_stored)
            starter = await self._wait_for_admission(record, planned.turn) if planned.turn else None
            if starter and planned.is_history and starter.has_lost_cache:
                # Its cache was dropped while it waited. A new plan skims, where this one would replay the whole log.
                assert self._ticket
                conversation.abandon(planned)
                context.admission.leave(self._ticket)
                planned = await self._plan(record, request)
                starter = await self._wait_for_admission(record, self.turn)
            if starter:
                await starter.load()
                await self._run_in_engine(record, self.turn)
            if is_kept := conversation.finish(planned):
                await self._store(record)
        except BaseException:
            conversation.abandon(planned)
            raise
        if planned.found and (is_kept or planned.only_looks):
            await context.indexes.save(record, planned.found.index)
        if is_kept and planned.turn:
            await context.snapshots.save_if_due(record)
        if planned.turn and planned.turn.outcome in (None, "aborted"):
            raise self._cancel_reason or ApiError(499, "aborted", "the client left")
        if is_audited:
            context.auditor.add(self.turn)

    async def _plan(self, record: Record, request: Request | Alternative) -> PlannedTurn:
        context = self._context
        await context.snapshots.look_up(record)
        stored = Bookmark(record.snapshot.position, record.snapshot.applied) if record.snapshot else None
        record.in_use = True
        planned = await context.workers.run(
            self._size, partial(record.conversation.plan_without_recall, request, stored)
        )
        if needs_index(planned, request):
            planned = await context.indexes.add_recall(record, request, planned)
        self.planned = planned
        record.in_use = False
        context.admission.wake()
        return self.planned

    def _stop_preparing(self) -> None:
        self._context.admission.preparing -= self._is_preparing
        self._is_preparing = False

    def _free_places(self) -> None:
        self._context.admission.preparing -= self._places_held
        self._places_held = 0

    async def _wait_for_admission(self, record: Record, turn: Turn) -> Starter | None:
        """Returns None if the job was cancelled first."""
        self._stop_preparing()
        if self.cancelled:
            return None
        context = self._context
        starter = Starter(context.prefixes, context.snapshots, self._target.owner, record, turn)
        ticket = Ticket(record, turn, starter.tokens_to_read, starter.copy_bytes(), starter.copies.nbytes)
        context.admission.join(ticket)
        self._ticket = ticket
        self._queued.set()
        if not await ticket.admitted:
            return None
        turn.copier.prefixes_at = starter.copies.positions if ticket.prefix_bytes else ()
        return starter

    async def _run_in_engine(self, record: Record, turn: Turn) -> None:
        context, loop, left_engine = self._context, asyncio.get_running_loop(), asyncio.Event()
        meter = context.metrics.meter(turn.policy.name, self.arrived_at)

        def deliver(token: Token) -> None:
            assert self._ticket
            self._tokens.put_nowait(token)
            self._has_output.set()
            self._free_places()
            meter.token(token)
            context.admission.finished_reading(self._ticket)

        def on_loop(action: Callable[..., Any], *arguments: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(action, *arguments)

        turn.on_token = partial(on_loop, deliver)
        turn.on_end = turn.on_pause = partial(on_loop, left_engine.set)
        turn.copier.on_prefix = partial(on_loop, context.admission.add_prefix, self._ticket, self._target.owner)
        context.engine.submit(turn)
        self._reached_engine = True
        self._started.set()
        while await left_engine.wait() and not turn.outcome:
            left_engine.clear()
            await self._wait_for_memory(record, turn)
            context.engine.submit(turn)
        meter.end(turn, self.planned.prompt_counts())
        if turn.error:
            raise turn.error

    async def _wait_for_memory(self, record: Record, turn: Turn) -> None:
        """Wait until a paused turn may go on, or is cancelled."""
        context, ticket = self._context, self._ticket
        assert ticket
        turn.copier.prefixes_at = ()
        if not self.cancelled:
            context.admission.pause(ticket)
            if await ticket.admitted and context.snapshots.usable(record, turn):
                await context.snapshots.restore(record)

    async def _store(self, record: Record) -> None:
        context, change = self._context, self.planned.change
        record.updated = time.time()
        try:
            if isinstance(target := self._target, ChatTarget):
                if change.erased:
                    context.snapshots.cut_back(record, 0 if self.planned.before.has_lost_text else self.turn.reused)
                await context.chats.save(
                    self.chat, self.planned, target.receipt and self.filled(target.receipt), target.may_store
                )
            elif record.is_chat:
                await context.chats.save_change(record, change)
            elif record.key:
                await context.archive.commit(record, change)
        except StoreError as error:
            if not isinstance(self._target, ChatTarget) or self._target.receipt:
                raise
            # This client sends its whole history each time, so nothing is lost.
            record.has_unsaved_turns = True
            logger.warning("a chat's turn was not stored: %s", error)


async def _wait(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
