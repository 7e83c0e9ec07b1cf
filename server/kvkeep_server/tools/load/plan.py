"""What a run is asked to do."""

from dataclasses import dataclass

SERVER_POLICY = "(server's default)"


@dataclass(frozen=True)
class Plan:
    policies: list[str]  # new sessions take them in turn
    concurrency: int | None  # one of these two is set
    rate: float | None
    duration: float
    sessions: int
    turns: int
    prompt_tokens: int
    max_tokens: int
    timeout: float
    seed: int
