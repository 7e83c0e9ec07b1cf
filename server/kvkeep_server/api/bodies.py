"""The parts of requests and replies that several routes have."""

import secrets
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from kvkeep.engine.sampling import Sampling
from kvkeep_server import limits
from kvkeep_server.sessions.job import Job

Spec = Annotated[
    str | dict[str, Any] | None,
    Field(
        description="A policy spec. Default: the session's, else the server's.", examples=["sink:first=4,window=252"]
    ),
]
Stop = Annotated[str, Field(min_length=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class SamplingFields(Strict):
    temperature: float = Field(1.0, ge=0, le=1000, description="0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 mean no limit.")
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default: a random one.")
    stop: Stop | Annotated[list[Stop], Field(fail_fast=True)] | None = None
    ignore_eos: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)

    def sampling(self) -> Sampling:
        fields = self.model_dump(include=set(vars(Sampling())) & set(SamplingFields.model_fields))
        fields["seed"] = secrets.randbits(63) if self.seed is None else self.seed
        return Sampling(**fields)

    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        limits.check_limit("stop", len(stops), limits.STOP_STRINGS, "strings", "send fewer")
        limits.check_limit("stop", max(map(len, stops), default=0), limits.STOP_CHARACTERS, "characters", "shorten it")
        return stops


class CacheReply(BaseModel):
    """The session after a turn."""

    policy: dict[str, Any]
    position: int = Field(description="The tokens in the session's stream.")
    entries: int = Field(description="Kept for each layer and K/V head.")
    evicted: int
    bytes: int
    recalled: list[tuple[int, int]] = Field([], description="The [start, end) ranges read again for this turn.")
    restarts: int | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="Only with learned positions: how often their table ran out in this turn.",
    )

    @classmethod
    def of(cls, job: Job) -> Self:
        turn, fields = job.turn, vars(job.state) | {"policy": job.state.policy.spec()}
        recalled = list(turn.request.recall.spans) if turn.request.recall else []
        return cls(**fields, recalled=recalled, restarts=turn.restarts if turn.model.shape.learned_positions else None)


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Timing(BaseModel):
    queue_seconds: float
    first_token_seconds: float | None = Field(description="From the request's arrival.")
    per_token_seconds: float | None = Field(description="The mean time between tokens.")

    @classmethod
    def of(cls, job: Job) -> Self:
        tokens = job.turn.tokens
        return cls(
            queue_seconds=round(job.turn.began_at - job.arrived_at, 6),
            first_token_seconds=round(tokens[0].time - job.arrived_at, 6) if tokens else None,
            per_token_seconds=round((tokens[-1].time - tokens[0].time) / (len(tokens) - 1), 6) if tokens[1:] else None,
        )
