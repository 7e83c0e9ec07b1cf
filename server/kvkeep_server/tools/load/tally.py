"""Collects the turns' results by policy, and computes counts, throughput and latency percentiles."""

from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any, get_args

import numpy as np

from kvkeep_server.tools.load.client import Outcome, Result

TIMES = {
    "first_token_seconds": "First token",
    "first_answer_seconds": "First of answer",
    "per_token_seconds": "Per token",
    "turn_seconds": "Whole turn",
}
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99}
MOST_PROBLEMS = 100


class Group:
    """Statistics for a group of turns. Token counts and times include only the turns that finished."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.prompt_tokens = self.generated_tokens = self.reasoning_tokens = 0
        self.turns_past_budget = self.recalled_tokens = self.reply_recalls = self.largest_cache_bytes = 0
        self.times = {name: array("f") for name in TIMES}

    def add(self, result: Result) -> None:
        self.outcomes[result.outcome] += 1
        if result.outcome != "finished":
            return
        self.prompt_tokens += result.prompt_tokens
        self.generated_tokens += len(result.token_times)
        self.times["first_token_seconds"].extend(result.token_times[:1])
        if result.first_answer_seconds is not None:
            self.times["first_answer_seconds"].append(result.first_answer_seconds)
        self.times["per_token_seconds"].extend(np.diff(result.token_times).tolist())
        self.times["turn_seconds"].append(result.seconds)
        self.reasoning_tokens += result.reasoning_tokens
        self.turns_past_budget += bool(result.cache.get("evicted"))
        self.recalled_tokens += sum(end - start for start, end in result.cache.get("recalled", ()))
        self.reply_recalls += len(result.cache.get("recalled_in_reply", ()))
        self.largest_cache_bytes = max(self.largest_cache_bytes, result.cache.get("bytes", 0))

    @property
    def shown_times(self) -> dict[str, str]:
        """The times that tables and plots show. Without thoughts, the answer's first token is the turn's."""
        return {name: title for name, title in TIMES.items() if self.reasoning_tokens or "answer" not in name}

    def figures(self, seconds: float) -> dict[str, Any]:
        turns, finished = self.outcomes.total(), self.outcomes["finished"]
        return {
            "turns": turns,
            **{outcome: self.outcomes[outcome] for outcome in get_args(Outcome)},
            "unfinished_share": (turns - finished) / turns if turns else None,
            "prompt_tokens": self.prompt_tokens,
            "generated_tokens": self.generated_tokens,
            "reasoning_tokens": self.reasoning_tokens,
            "turns_past_budget": self.turns_past_budget,
            "recalled_tokens": self.recalled_tokens,
            "reply_recalls": self.reply_recalls,
            "largest_cache_bytes": self.largest_cache_bytes,
            "turns_per_second": finished / seconds,
            "tokens_per_second": self.generated_tokens / seconds,
            **{
                name: {label: float(np.percentile(times, at)) if times else None for label, at in PERCENTILES.items()}
                for name, times in self.times.items()
            },
        }


class Tally:
    def __init__(self, policies: Iterable[str]) -> None:
        self.all = Group()
        self.policies = {policy: Group() for policy in policies}
        self.problems: Counter[str] = Counter()

    def add(self, policy: str, result: Result) -> None:
        self.all.add(result)
        self.policies[policy].add(result)
        if result.problem:
            has_room = result.problem in self.problems or len(self.problems) < MOST_PROBLEMS
            self.problems[result.problem if has_room else "other problems"] += 1
