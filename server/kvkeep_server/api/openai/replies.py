"""What both kinds of completion reply have."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from kvkeep_server.api.bodies import CacheReply, Usage
from kvkeep_server.api.openai.fields import StreamOptions
from kvkeep_server.sessions.job import Job

FinishReason = Literal["stop", "length"]
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class PromptDetails(BaseModel):
    cached_tokens: int = Field(description="The prompt tokens that did not have to be read again.")


class CompletionUsage(Usage):
    """A chat's prompt is its whole history."""

    prompt_tokens_details: PromptDetails


class Heading(BaseModel):
    id: str
    object: str
    created: int
    model: str


def heading(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def finish_reason(job: Job) -> FinishReason:
    return "stop" if job.turn.outcome == "stop" else "length"


def usage(jobs: Sequence[Job], made: int | None = None) -> CompletionUsage:
    """`made` counts the tokens generated so far, of a turn that is still running."""
    prompt = sum(job.turn.start + len(job.turn.request.prompt) for job in jobs)
    made = sum(len(job.turn.tokens) for job in jobs) if made is None else made
    details = PromptDetails(cached_tokens=sum(job.turn.session.reused for job in jobs))
    return CompletionUsage(
        prompt_tokens=prompt, completion_tokens=made, total_tokens=prompt + made, prompt_tokens_details=details
    )


async def chunks(
    job: Job,
    head: dict[str, Any],
    options: StreamOptions,
    choices: AsyncIterator[tuple[int, dict[str, Any]]],
    cache: Callable[[], CacheReply],
) -> AsyncIterator[dict[str, Any]]:
    """A chunk for each choice, which comes with the count of tokens so far. The last has a finish_reason."""
    async for made, choice in choices:
        chunk = head | {"choices": [{"index": 0, "logprobs": None, "finish_reason": None} | choice]}
        if options.include_usage:
            chunk["usage"] = usage([job], made).model_dump() if options.continuous_usage_stats else None
        yield chunk | {"cache": cache().model_dump()} if choice.get("finish_reason") else chunk
    if options.include_usage:
        yield head | {"choices": [], "usage": usage([job]).model_dump(), "cache": cache().model_dump()}
