"""The metrics that describe the sessions and the queue. They are read at each scrape, so that they cannot drift."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.sessions.memory import Memory


class Gauges(Collector):
    def __init__(self, policies: list[str], memory: Memory, admission: Admission, directory: Directory) -> None:
        self._policies, self._memory, self._admission, self._directory = policies, memory, admission, directory

    def collect(self) -> Iterator[Metric]:
        memory, admission = self._memory, self._admission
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
            for policy in self._policies:
                family.add_metric([policy], values[policy])
            yield family
        for name, meaning, value in (
            ("cache_allocated_bytes", "Bytes allocated to caches, or reserved for running turns.", memory.allocated),
            ("cache_prefix_bytes", "Those of the allocated bytes that hold prefixes.", memory.prefixes.nbytes),
            ("cache_capacity_bytes", "The cap on allocated bytes.", memory.capacity),
            ("num_requests_running", "Turns that are running.", len(admission.running)),
            ("num_requests_waiting", "Turns in the queue.", admission.waiting + admission.preparing),
            ("queue_capacity", "Turns that the queue can hold.", admission.max_queue),
            ("stored_sessions", "Sessions in the store.", self._directory.stored),
        ):
            yield GaugeMetricFamily(f"kvkeep_{name}", meaning, value)
        meaning = "Sessions read from the store, because they were not in memory or another server had moved them on."
        yield CounterMetricFamily("kvkeep_session_loads", meaning, self._directory.loads)
