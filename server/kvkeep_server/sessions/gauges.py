"""The metrics that describe the sessions and the queue. They are read at each scrape, so that they cannot drift."""

from collections import Counter as Tally
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvkeep.conversation.recall.meaning import Embedder
from kvkeep_server.bodies import Bodies
from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.store.quota import Quota


@dataclass(eq=False)
class Gauges(Collector):
    policies: list[str]
    memory: Memory
    admission: Admission
    directory: Directory
    quota: Quota
    bodies: Bodies
    embedder: Embedder | None

    def collect(self) -> Iterator[Metric]:
        memory, admission = self.memory, self.admission
        entries, sizes, sessions = Tally[str](), Tally[str](), Tally[str]()
        for record in list(memory.records):
            if reader := record.session.reader:
                cache = reader.cache
                entries[cache.policy.name] += cache.entries
                sizes[cache.policy.name] += cache.entries * reader.backend.entry_bytes
                sessions[cache.policy.name] += record.key is not None
        for name, meaning, values in (
            ("cache_bytes", "Bytes that the entries in memory occupy.", sizes),
            ("cache_entries", "Entries in memory, counted for one layer and K/V head.", entries),
            ("sessions", "Sessions in memory.", sessions),
        ):
            family = GaugeMetricFamily(f"kvkeep_{name}", meaning, labels=["policy"])
            for policy in self.policies:
                family.add_metric([policy], values[policy])
            yield family
        indexes = sum(record.conversation.index.nbytes for record in list(memory.records))
        for name, meaning, value in (
            ("cache_allocated_bytes", "Bytes allocated to caches, or reserved for running turns.", memory.allocated),
            ("cache_prefix_bytes", "Those of the allocated bytes that hold prefixes.", memory.prefixes.nbytes),
            ("cache_index_bytes", "Those of them that hold recall's indexes.", indexes),
            ("cache_capacity_bytes", "The cap on allocated bytes.", memory.capacity),
            ("num_requests_running", "Turns that are running.", len(admission.running)),
            ("num_requests_waiting", "Turns in the queue.", admission.waiting + admission.preparing),
            ("queue_capacity", "Turns that the queue can hold.", admission.max_queue),
            ("stored_sessions", "Sessions in the store.", self.directory.stored),
            ("store_log_bytes", "Bytes of logs in the store. 0 without a cap.", self.quota.logs),
            ("store_snapshot_bytes", "Bytes of snapshots and indexes in the store. 0 without a cap.", self.quota.parts),
            ("store_capacity_bytes", "The cap on the store, or 0.", self.quota.limit),
            ("request_body_bytes", "Bytes of request bodies in flight.", self.bodies.held),
        ):
            yield GaugeMetricFamily(f"kvkeep_{name}", meaning, value)
        meaning = "Sessions read from the store, because they were not in memory or another server had moved them on."
        yield CounterMetricFamily("kvkeep_session_loads", meaning, self.directory.loads)
        embedded = self.embedder.embedded if self.embedder else 0
        yield CounterMetricFamily("kvkeep_embedded_passages", "Passages embedded for recall by meaning.", embedded)
