"""The Prometheus metrics. No label ever holds a session id."""

from collections.abc import Iterable, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

from kvkeep.engine.turn import Turn
from kvkeep.engine.writer import Token
from kvkeep.session.plan import PromptCounts

OUTCOMES = ("finished", "aborted", "refused", "overloaded", "failed")
TOKEN_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
TURN_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
NATS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 4, 8)


class Metrics:
    def __init__(self, policies: Iterable[str]) -> None:
        disable_created_metrics()
        self.registry, names = CollectorRegistry(), list(policies)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, label: str = "policy", values: Sequence[str] = names) -> Counter:
            metric = Counter(f"kvkeep_{name}", meaning, [label], registry=self.registry)
            for value in values:  # create each series at zero, or Prometheus would miss its first increase
                metric.labels(value)
            return metric

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            metric = Histogram(f"kvkeep_{name}", meaning, ["policy"], buckets=buckets, registry=self.registry)
            for value in names:
                metric.labels(value)
            return metric

        self.evicted = counter("cache_evicted_entries", "Entries evicted, counted for one layer and K/V head.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens read.")
        self.reused_tokens = counter("prompt_tokens_reused", "Prompt tokens that had been read before.")
        self.skimmed_tokens = counter("prompt_tokens_skimmed", "Prompt tokens passed over.")
        self.recalled_tokens = counter("recalled_tokens", "Tokens that recall had the model read again.")
        self.reply_recalls = counter("reply_recalls", "Recalls made in mid-reply.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.reasoning_tokens = counter("reasoning_tokens", "Generated tokens that were part of a thought.")
        self.drafted_tokens = counter("drafted_tokens", "Tokens that speculation guessed.")
        self.drafts_kept = counter("drafted_tokens_kept", "Those of them that were right.")
        self.requests = counter("requests", "Requests for a turn, by how they ended.", "outcome", OUTCOMES)
        self.between_tokens = histogram("inter_token_latency_seconds", "Time between a turn's tokens.", TOKEN_SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", TURN_SECONDS)
        self.whole_turn = histogram("e2e_request_latency_seconds", "From arrival to a turn's end.", TURN_SECONDS)
        self.eviction_cost = histogram("eviction_cost_nats", "An audited turn's mean gap in logprob.", NATS)
        self.queue_time = Histogram(
            "kvkeep_request_queue_time_seconds",
            "From arrival to the engine.",
            buckets=TURN_SECONDS,
            registry=self.registry,
        )

    def count_request(self, status: int) -> None:
        outcome = {499: "aborted", 429: "overloaded", 503: "overloaded"}.get(status)
        self.requests.labels(outcome or ("finished" if status < 400 else "refused" if status < 500 else "failed")).inc()


class Meter:
    """Records one turn's metrics token by token, so that a long stream shows up before it ends."""

    def __init__(self, metrics: Metrics, policy: str, arrived_at: float) -> None:
        self._metrics, self._policy, self._arrived_at = metrics, policy, arrived_at
        self._last: Token | None = None
        # Looked up once, since finding a label's series takes longer than adding to it.
        self._generated, self._evicted = metrics.generation_tokens.labels(policy), metrics.evicted.labels(policy)
        self._between_tokens = metrics.between_tokens.labels(policy)

    def token(self, token: Token) -> None:
        if self._last:
            self._between_tokens.observe(token.time - self._last.time)
        else:
            self._metrics.first_token.labels(self._policy).observe(token.time - self._arrived_at)
        self._generated.inc()
        self._count_evicted(token.evicted)
        self._last = token

    def end(self, turn: Turn, prompt: PromptCounts) -> dict[str, int]:
        """Record the turn's end, and return its counts of tokens under the names that they have in the log."""
        metrics = self._metrics
        metrics.prompt_tokens.labels(self._policy).inc(prompt.read)
        metrics.reused_tokens.labels(self._policy).inc(prompt.cached)
        metrics.skimmed_tokens.labels(self._policy).inc(prompt.skimmed)
        metrics.recalled_tokens.labels(self._policy).inc(sum(len(recall.tokens) for recall in turn.recalls))
        metrics.reply_recalls.labels(self._policy).inc(len(turn.reply_recalls))
        metrics.drafted_tokens.labels(self._policy).inc(turn.drafted)
        metrics.drafts_kept.labels(self._policy).inc(turn.drafts_kept)
        metrics.queue_time.observe(turn.began_at - self._arrived_at)
        evicted_by_last_token = self._last.evicted if self._last else 0
        evicted = max(evicted_by_last_token, turn.state.evicted - turn.plan.evicted_before if turn.state else 0)
        self._count_evicted(evicted)
        if turn.outcome in ("stop", "length"):
            metrics.whole_turn.labels(self._policy).observe(turn.ended_at - self._arrived_at)
        counts = {"read": prompt.read, "cached": prompt.cached, "skimmed": prompt.skimmed, "evicted": evicted}
        return {f"tokens_{name}": count for name, count in (counts | {"generated": len(turn.tokens)}).items()}

    def _count_evicted(self, so_far: int) -> None:
        if (more := so_far - (self._last.evicted if self._last else 0)) > 0:
            self._evicted.inc(more)
