"""The metrics that describe the sessions and the queue. They are read at each scrape, so that they cannot drift."""

from collections import Counter as Tally
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvkeep.cache.sizing import occupied_bytes
from kvkeep_server.resources import Resources
from kvkeep_server.sessions.directory import Directory


@dataclass(eq=False)
class Gauges(Collector):
    """Collects the gauges for Prometheus."""

    resources: Resources
    directory: Directory

    def collect(self) -> Iterator[Metric]:
        memory, admission, quota = self.resources.memory, self.resources.admission, self.resources.archive.quota
        toolkit = self.resources.toolkit
        entries, sizes, fixed, sessions, evicting = (Tally[str]() for _ in range(5))
        for resident in list(memory.residents):
            running, snapshot = resident.session.running, resident.session.cache
            if holder := (running and running.reader) or (snapshot and snapshot.loaded):
                cache = holder.cache
                entries[cache.policy.name] += cache.entries
                sizes[cache.policy.name] += occupied_bytes(cache.backend, cache.entries, cache.tokens_read)
                sessions[cache.policy.name] += resident.key is not None
                fixed[cache.policy.name] += occupied_bytes(cache.backend, 0, cache.tokens_read)
                evicting[cache.policy.name] += resident.key is not None and cache.tokens_read > cache.entries
        for name, meaning, values in (
            ("cache_bytes", "Bytes that the entries and the fixed state in memory occupy.", sizes),
            ("cache_fixed_state_bytes", "Those of them that are fixed state.", fixed),
            ("cache_entries", "Entries in memory, counted for one layer and K/V head.", entries),
            ("sessions", "Sessions in memory.", sessions),
            ("sessions_evicting", "Sessions in memory that have evicted entries.", evicting),
        ):
            family = GaugeMetricFamily(f"kvkeep_{name}", meaning, labels=["policy"])
            for policy in self.resources.policies.classes:
                family.add_metric([policy], values[policy])
            yield family
        indexes = sum(resident.session.index.nbytes for resident in list(memory.residents))
        checkpoints = sum(resident.session.state_checkpoint_bytes for resident in list(memory.residents))
        for name, meaning, value in (
            ("cache_allocated_bytes", "Bytes allocated to caches, or reserved for running turns.", memory.allocated),
            ("cache_prefix_bytes", "Those of the allocated bytes that hold prefixes.", memory.prefixes.nbytes),
            ("cache_index_bytes", "Those of them that hold recall's indexes.", indexes),
            ("cache_checkpoint_bytes", "Those of them that hold idle sessions' state checkpoints.", checkpoints),
            ("cache_capacity_bytes", "The cap on allocated bytes.", memory.capacity),
            ("auto_allowance_entries", "The entries that a new session may keep under auto.", toolkit.allowance),
            ("context_tokens", "The model's context.", toolkit.model.shape.context),
            ("session_log_bytes", "Bytes of the tokens and messages of sessions in memory.", memory.logs.nbytes),
            ("session_log_capacity_bytes", "The bound on those bytes.", memory.logs.capacity),
            ("num_requests_running", "Turns that are running.", len(admission.running)),
            ("num_requests_waiting", "Turns in the queue.", admission.waiting + admission.preparing),
            ("queue_capacity", "Turns that the queue can hold.", admission.max_queue),
            ("stored_sessions", "Sessions in the store.", self.directory.stored),
            ("store_log_bytes", "Bytes of logs in the store. 0 without a cap.", quota.logs),
            ("store_snapshot_bytes", "Bytes of snapshots and indexes in the store. 0 without a cap.", quota.parts),
            ("store_capacity_bytes", "The cap on the store, or 0.", quota.limit),
            ("request_body_bytes", "Bytes of request bodies in flight.", self.resources.bodies.held),
        ):
            yield GaugeMetricFamily(f"kvkeep_{name}", meaning, value)
        meaning = "Sessions read from the store, because they were not in memory or another server had moved them on."
        yield CounterMetricFamily("kvkeep_session_loads", meaning, self.directory.loads)
        embedded = embedder.embedded if (embedder := toolkit.recaller.embedder) else 0
        yield CounterMetricFamily("kvkeep_embedded_passages", "Passages embedded for recall by meaning.", embedded)
