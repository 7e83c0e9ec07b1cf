"""The parts of a running server, put together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from kvkeep.engine.thread import EngineThread
from kvkeep.models.load import Model, load_model
from kvkeep.policies.registry import Registry
from kvkeep_server.errors import ApiError
from kvkeep_server.metrics import Metrics
from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.archive import Archive, open_store
from kvkeep_server.sessions.audit import Auditor
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.sessions.job import Job, Prepare
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Record
from kvkeep_server.sessions.workers import Workers
from kvkeep_server.settings import Settings
from kvkeep_server.store.base import Key

CLOSING_SECONDS = 10  # to end turns and take snapshots, after the drain
logger = logging.getLogger("kvkeep")


class Service:
    def __init__(self, settings: Settings, model: Model | None = None) -> None:
        self.settings = settings
        # What can fail quickly comes before the model.
        self.policies = Registry(settings.plugin)
        self.default_policy = self.policies.parse(settings.policy)
        store = open_store(settings.store_location)
        self.model = model = model or load_model(
            settings.model,
            weights=settings.weights,
            kv=settings.kv,
            device=settings.device,
            backend=settings.backend,
            threads=settings.threads,
        )
        self.default_policy.resolve(model.shape.context)
        self.engine = engine = EngineThread(model)
        self.archive = Archive(store, model, engine, self.policies)
        self.memory = memory = Memory(int(settings.cache_memory), self.archive)
        self.admission = admission = Admission(memory, settings.max_running, settings.max_queue)
        self.directory = Directory(settings, self.archive, memory, admission)
        self.metrics = Metrics(self.policies.classes, memory, admission, self.directory)
        self.auditor = Auditor(settings.audit, model, engine, memory, admission, self.metrics)
        self.workers = Workers(admission.long_queue)
        self._jobs: set[Job] = set()

    def start(self, target: Key | Record | None, prepare: Prepare, size: int = 0) -> Job:
        """A turn of a named session, of a record that is not busy, or of a session that nobody keeps.

        `size` is that of the text which `prepare` will tokenise.
        """
        self.admission.check_room()
        job = Job(self, target or Record(), prepare, size)
        self._jobs.add(job)
        job.task.add_done_callback(lambda _: self._jobs.remove(job))
        return job

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(each) for each in (self.admission.run(), self.directory.expire(), self.auditor.run())
        ]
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
            await self.archive.close()

    def interrupt(self) -> None:
        for job in self._jobs:
            problem = "the server is shutting down; GET the session to see how far the turn got"
            job.cancel(ApiError(503, "shutting_down", problem, retry=True))

    async def _wind_down(self) -> None:
        self.interrupt()
        if self._jobs:
            await asyncio.wait([job.task for job in self._jobs])
        for record in reversed(list(self.memory.records)):
            await self.archive.snapshot(record)
