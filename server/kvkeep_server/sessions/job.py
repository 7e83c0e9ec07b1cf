"""One turn's way through the server: hold the session, wait, run, commit."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import CacheState, Session
from kvkeep.engine.turn import Token, Turn
from kvkeep_server.errors import ApiError, as_api_error
from kvkeep_server.sessions.admission import Ticket
from kvkeep_server.sessions.record import Record
from kvkeep_server.store.base import Key

if TYPE_CHECKING:
    from kvkeep_server.service import Service

# Makes the request once the session is held. It runs on a worker thread, so it may tokenise and search.
Prepare = Callable[[Session], TurnRequest]


class Job:
    """It runs as a task of its own, so that whatever becomes of the route, the session is left whole.

    `turn` is there once `started` has returned, and `state` once `finished` has.
    """

    turn: Turn
    state: CacheState

    def __init__(self, service: "Service", target: Key | Record, prepare: Prepare, size: int) -> None:
        self._service, self._prepare, self._size = service, prepare, size
        self.session_id = target.session_id if isinstance(target, Key) else None
        self.arrived_at = time.perf_counter()
        self.cancelled = False
        self.error: ApiError | None = None
        self._reason: Exception | None = None
        self._ticket: Ticket | None = None
        self._started = asyncio.Event()
        self._tokens: asyncio.Queue[Token | None] = asyncio.Queue()
        self._ran, self._read = False, 0
        if isinstance(target, Record):
            target.free.clear()  # at once, so that whoever looks next finds it taken
        service.admission.preparing += 1
        self._preparing = True
        self.task = asyncio.create_task(self._drive(target))

    def cancel(self, reason: Exception | None = None) -> None:
        """Without a reason, the client has left. Does nothing to a turn that has ended."""
        self.cancelled, self._reason = True, self._reason or reason
        if self._ticket:
            self._ticket.turn.cancelled = True
            self._service.admission.withdraw(self._ticket)

    async def started(self) -> None:
        """Raises the refusal, if there is one, while a route can still send it as a status."""
        await self._started.wait()
        if self.error and not self._ran:
            raise self.error

    async def tokens(self) -> AsyncIterator[Token]:
        """Ends once the turn is in the store, or raises why it is not."""
        while token := await self._tokens.get():
            yield token
        await self.finished()

    async def finished(self) -> None:
        await asyncio.shield(self.task)
        if self.error:
            raise self.error

    def usage(self) -> dict[str, int]:
        """The tokens that the turn added to the stream."""
        read, made = self._read, len(self.turn.tokens)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}

    async def _drive(self, target: Key | Record) -> None:
        try:
            async with self._service.directory.hold(target, self) as record:
                await self._run(record)
        except Exception as error:
            self.error = as_api_error(error)
        finally:
            self._stop_preparing()
            if self._ticket:
                self._service.admission.leave(self._ticket)
            self._started.set()
            self._tokens.put_nowait(None)

    def _stop_preparing(self) -> None:
        self._service.admission.preparing -= self._preparing
        self._preparing = False

    async def _run(self, record: Record) -> None:
        service = self._service
        audited = service.auditor.chooses()

        def make_turn() -> Turn:
            request = self._prepare(record.session)
            return Turn(
                service.model, record.session, dataclasses.replace(request, logprobs=request.logprobs or audited)
            )

        self.turn = turn = await service.workers.run(self._size, make_turn)
        await service.directory.check_new(record)
        self._stop_preparing()
        if not self.cancelled:
            ticket = Ticket(record, turn)
            service.admission.join(ticket)
            self._ticket = ticket
            if await ticket.admitted:
                if not turn.request.rebuild:
                    await service.archive.restore(record)
                await self._generate(ticket)
                await self._commit(record)
        if turn.outcome in (None, "aborted"):
            raise self._reason or ApiError(499, "aborted", "the client left")
        if audited:
            service.auditor.add(turn)

    async def _generate(self, ticket: Ticket) -> None:
        service, turn, loop = self._service, self.turn, asyncio.get_running_loop()
        meter, ended = service.metrics.meter(turn.policy.name, self.arrived_at), asyncio.Event()

        def deliver(token: Token) -> None:
            self._tokens.put_nowait(token)
            meter.token(token)
            service.admission.has_read(ticket)

        def from_engine(action: Callable[..., Any], *arguments: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(action, *arguments)

        turn.on_token = lambda token: from_engine(deliver, token)
        turn.on_end = lambda: from_engine(ended.set)
        service.engine.submit(turn)
        self._ran = True
        self._started.set()
        await ended.wait()
        self._read = max(0, len(turn.session.log.tokens) - turn.start - len(turn.tokens))
        meter.end(turn, self._read)
        if turn.error:
            raise turn.error

    async def _commit(self, record: Record) -> None:
        turn = self.turn
        if record.session.state is None:
            return
        self.state = record.session.state
        if record.key:
            last_turn = {"finish_reason": turn.outcome, "aborted": turn.outcome == "aborted", "start": turn.start}
            try:
                await self._service.archive.commit(record, turn.start, turn.start_events, last_turn | self.usage())
            except Exception:
                turn.undo()
                raise
