"""What all requests share: the model, its engine, the store, the memory and the queue."""

import contextlib

from kvkeep.backends.host import trim_heap
from kvkeep.engine.share_estimate import with_shares
from kvkeep.engine.thread import EngineThread
from kvkeep.errors import InputError
from kvkeep.models.load import Model, load_model
from kvkeep.models.memory import default_cache_memory
from kvkeep.policies.registry import Registry
from kvkeep.recall.embedding_model import EmbeddingModel
from kvkeep.recall.meaning import load_embedder
from kvkeep.session.overrides import Overrides
from kvkeep.session.toolkit import PromptLimits, Toolkit
from kvkeep_server import limits
from kvkeep_server.bodies import Bodies
from kvkeep_server.grammars.pool import GrammarPool
from kvkeep_server.memory.admission import Admission
from kvkeep_server.memory.cap import Memory
from kvkeep_server.memory.prefixes import Prefixes
from kvkeep_server.metrics import Metrics
from kvkeep_server.residents.archive import Archive, open_store
from kvkeep_server.residents.indexes import Indexes
from kvkeep_server.residents.snapshots import Snapshots
from kvkeep_server.settings import Settings
from kvkeep_server.store.quota import Quota
from kvkeep_server.threads import Threads


class Resources:
    """Opens the store and loads the model, and holds the parts that the layers above work with."""

    def __init__(self, settings: Settings, model: Model | None = None, processes: int = 1) -> None:
        """Build everything from `settings`. `processes` is the number of servers that share this machine's memory."""
        self.settings = settings
        # What can fail quickly comes before the model.
        self.policies = Registry(settings.plugin)
        self.policies.parse(settings.policy)
        overrides = Overrides(settings.alias, settings.chat_template, settings.sampling)
        limits.check_generation(overrides.generation)
        store = open_store(settings.store_location, settings.allow_lossy_store)
        quota = Quota(store, settings.store_size)
        embedder = load_embedder(settings.recall_by, settings.embedding_model)
        self.embedding_model = embedder.model if embedder else EmbeddingModel(settings.embedding_model)
        self.model = model = overrides.apply(model or _load(settings))
        cache_memory = int(settings.cache_memory or default_cache_memory(model, processes))
        prompt_limits = PromptLimits(
            limits.PROMPT_TOKENS, limits.PROMPT_CHARACTERS, limits.MESSAGES, limits.CALL_ID_CHARACTERS
        )
        self.toolkit = toolkit = Toolkit(
            model,
            self.policies,
            settings.policy,
            prompt_limits,
            settings.skim,
            embedder,
            cache_memory,
            overrides.chat_template,
        )
        self.grammars = GrammarPool()
        toolkit.guides.write_grammar = self.grammars.write
        # Each of these holds the GIL for up to a second, so no turn should be running when it is first made.
        toolkit.guides.prepare()
        with contextlib.suppress(InputError):  # the model has no chat template
            _ = toolkit.reads, toolkit.renderer
        trim_heap()
        self.engine = EngineThread(model, settings.speculate == "auto")
        self.threads = threads = Threads(settings.max_running + settings.max_queue, max(1, settings.max_queue // 2))
        self.archive = Archive(store, quota, toolkit, threads)
        self.snapshots = snapshots = Snapshots(store, quota, model, threads)
        self.memory = memory = Memory(cache_memory, snapshots, Prefixes(cache_memory, settings.reuse_prefixes))
        self.indexes = Indexes(store, quota, toolkit, threads, memory.prefixes)
        self.admission = Admission(memory, settings.max_running, settings.max_queue)
        self.metrics, self.bodies = Metrics(self.policies.classes), Bodies(settings.read_seconds)


def _load(settings: Settings) -> Model:
    model = load_model(
        settings.model,
        weights=settings.weights,
        kv=settings.kv,
        device=settings.device,
        backend=settings.backend,
        threads=settings.threads,
        shares=settings.shares,
    )
    return with_shares(model)
