"""The parts of a running server, put together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from kvkeep.models.load import Model
from kvkeep_server.embeddings import Embeddings
from kvkeep_server.errors import ApiError
from kvkeep_server.gauges import Gauges
from kvkeep_server.logs.request_line import RequestLine
from kvkeep_server.process import keep_heap_small
from kvkeep_server.resources import Resources
from kvkeep_server.sessions.by_history import ChatsByHistory
from kvkeep_server.sessions.by_id import SessionsById
from kvkeep_server.sessions.chats import Chats
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.sessions.listing import Listing
from kvkeep_server.settings import Settings
from kvkeep_server.turns.audit import Auditor
from kvkeep_server.turns.job import Job
from kvkeep_server.turns.operations import Operations
from kvkeep_server.turns.replies import Replies

CLOSING_SECONDS = 10  # to end turns and take snapshots, after the drain
logger = logging.getLogger("kvkeep")


class Service(Resources):
    """The running server: `Resources` plus the layers that serve requests. It starts and stops them together."""

    def __init__(self, settings: Settings, model: Model | None = None, processes: int = 1) -> None:
        super().__init__(settings, model, processes)
        self.directory = Directory(self)
        chats, self.auditor = Chats(self, self.directory), Auditor(self)
        self.by_id = SessionsById(chats)
        self.listing, self.operations = Listing(chats, self.by_id), Operations(self, self.by_id)
        self.replies = Replies(self, self.by_id, ChatsByHistory(chats), self.auditor)
        self.embeddings = Embeddings(self)
        self.metrics.registry.register(Gauges(self, self.directory))
        self._jobs: set[Job] = set()

    def start(self, work: Callable[[Job], Awaitable[Any]], owner: str, size: int, line: RequestLine, turns: int) -> Job:
        """Start a request's work, or refuse it at once if the queue is full. See `Job` for the arguments."""
        job = Job(self.admission, owner, size, line, turns)
        job.start(work)
        self._jobs.add(job)
        job.task.add_done_callback(lambda _: self._jobs.remove(job))
        return job

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loops = (
            self.admission.run(),
            self.directory.keep_tidy(),
            self.auditor.run(),
            keep_heap_small(lambda: self.bodies.ended),
        )
        tasks = list(map(asyncio.create_task, loops))
        try:
            yield
        finally:
            try:
                await asyncio.wait_for(self._wind_down(), CLOSING_SECONDS)
            except TimeoutError:
                logger.warning("not every snapshot was taken in time; those sessions will replay their logs")
            for task in tasks:
                task.cancel()
            await asyncio.to_thread(self.engine.stop)
            await asyncio.to_thread(self.threads.close)
            await asyncio.to_thread(self.grammars.close)
            await asyncio.to_thread(self.archive.store.close)

    def interrupt(self) -> None:
        for job in self._jobs:
            problem = "the server is shutting down; GET the session to see how far the turn got"
            job.cancel(ApiError(503, "shutting_down", problem, retry=True))

    async def _wind_down(self) -> None:
        self.interrupt()
        if self._jobs:
            await asyncio.wait([job.task for job in self._jobs])
        for resident in reversed(list(self.memory.residents)):
            await (asyncio.wait([resident.saving]) if resident.saving else self.snapshots.save(resident))
