"""The parts of a running server, put together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from kvkeep.conversation.planned import Alternative
from kvkeep.conversation.recall.meaning import load_embedder
from kvkeep.conversation.requests import Generate, Request
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.toolkit import PromptLimits, Toolkit
from kvkeep.engine.thread import EngineThread
from kvkeep.models.load import Model, load_model
from kvkeep.models.memory import default_cache_memory
from kvkeep.policies.registry import Registry
from kvkeep_server import limits
from kvkeep_server.bodies import Bodies
from kvkeep_server.errors import ApiError
from kvkeep_server.metrics import Metrics
from kvkeep_server.process import keep_heap_small
from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.archive import Archive, open_store
from kvkeep_server.sessions.audit import Auditor
from kvkeep_server.sessions.chats import Chats
from kvkeep_server.sessions.directory import Directory, unknown_session
from kvkeep_server.sessions.gauges import Gauges
from kvkeep_server.sessions.indexes import Indexes
from kvkeep_server.sessions.job import Job, JobContext, Target
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.prefixes import Prefixes
from kvkeep_server.sessions.snapshots import Snapshots
from kvkeep_server.sessions.workers import Workers
from kvkeep_server.settings import Settings
from kvkeep_server.store.base import Key
from kvkeep_server.store.quota import Quota

CLOSING_SECONDS = 10  # to end turns and take snapshots, after the drain
logger = logging.getLogger("kvkeep")


class Service:
    def __init__(self, settings: Settings, model: Model | None = None, processes: int = 1) -> None:
        """`processes` is the number of servers that share this machine's memory."""
        self.settings = settings
        # What can fail quickly comes before the model.
        self.policies = Registry(settings.plugin)
        self.policies.parse(settings.policy)
        store = open_store(settings.store_location, settings.allow_lossy_store)
        self.quota = quota = Quota(store, settings.store_size)
        embedder = load_embedder(settings.recall_by, settings.embedding_model)
        self.model = model = model or load_model(
            settings.model,
            weights=settings.weights,
            kv=settings.kv,
            device=settings.device,
            backend=settings.backend,
            threads=settings.threads,
            shares=settings.shares,
        )
        cache_memory = int(settings.cache_memory or default_cache_memory(model, processes))
        prompt_limits = PromptLimits(limits.PROMPT_TOKENS, limits.PROMPT_CHARACTERS, limits.MESSAGES)
        self.toolkit = toolkit = Toolkit(
            model, self.policies, settings.policy, prompt_limits, settings.skim, embedder, cache_memory
        )
        toolkit.guides.prepare()
        self.engine = engine = EngineThread(model, settings.speculate == "auto")
        self.archive = archive = Archive(store, quota, toolkit)
        self.snapshots = snapshots = Snapshots(store, quota, model)
        indexes = Indexes(store, quota, toolkit, settings.max_running + settings.max_queue)
        prefixes = Prefixes(cache_memory, settings.reuse_prefixes)
        self.memory = memory = Memory(cache_memory, snapshots, prefixes)
        self.admission = admission = Admission(memory, settings.max_running, settings.max_queue)
        self.directory = directory = Directory(settings, toolkit, archive, snapshots, indexes, memory, admission)
        self.chats = Chats(toolkit, archive, memory, directory)
        self.metrics = metrics = Metrics(self.policies.classes)
        self.bodies = Bodies(settings.read_seconds)
        gauges = Gauges(list(self.policies.classes), memory, admission, directory, quota, self.bodies, embedder)
        metrics.registry.register(gauges)
        self.auditor = Auditor(settings.audit, toolkit, engine, memory, admission, metrics)
        self.workers = Workers(admission.max_long_queue)
        self._context = JobContext(
            directory,
            self.chats,
            self.workers,
            admission,
            engine,
            archive,
            snapshots,
            indexes,
            prefixes,
            metrics,
            self.auditor,
        )
        self._jobs: set[Job] = set()

    def start(self, target: Target, request: Request | Alternative, size: int = 0) -> Job:
        """Start a turn, or refuse it at once. `size` is that of the request's body, in bytes."""
        if isinstance(request, Generate):
            limits.check_generation(request)
        if not isinstance(request, Alternative):  # room was found for those together with their first
            self.admission.check_room(1 + request.alternatives if isinstance(request, Generate) else 1)
        job = Job(self._context, target, request, size)
        self._jobs.add(job)
        job.task.add_done_callback(lambda _: self._jobs.remove(job))
        return job

    async def read(self, key: Key) -> ConversationState:
        async with self.chats.hold_id(key) as record:
            if record.key and not record.exists:
                raise unknown_session(key)
            return record.conversation.state

    async def fork(self, source: Key, target: Key) -> None:
        # Checked before either is held, so that two forks in opposite directions cannot wait for each other.
        await self.directory.check_free(target)
        async with self.chats.hold_id(source) as origin:
            if origin.key and not origin.exists:
                raise unknown_session(source)
            await self.directory.create(target, origin.conversation.branch().state, origin)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loops = self.admission.run(), self.directory.keep_tidy(), self.auditor.run(), keep_heap_small()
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
            await asyncio.to_thread(self.snapshots.close)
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
            await (asyncio.wait([record.saving]) if record.saving else self.snapshots.save(record))
