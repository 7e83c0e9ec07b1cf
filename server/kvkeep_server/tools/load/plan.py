"""The settings of a load run."""

from dataclasses import dataclass

SERVER_POLICY = "(server's default)"


@dataclass(frozen=True)
class Plan:
    policies: list[str]  # assigned to new sessions round-robin
    concurrency: int | None  # exactly one of `concurrency` and `rate` is set
    rate: float | None
    duration: float
    sessions: int
    turns: int
    prompt_tokens: int
    max_tokens: int
    chat: bool  # turns are messages, and not plain prompts
    timeout: float
    seed: int
