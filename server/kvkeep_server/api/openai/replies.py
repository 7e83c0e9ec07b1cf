"""What both kinds of completion reply have."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from kvkeep.conversation.results import PromptDetails, Usage
from kvkeep_server.api.openai.fields import StreamOptions
from kvkeep_server.sessions.job import Job

FinishReason = Literal["stop", "length"]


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
    counts = [job.planned.prompt_counts() for job in jobs]
    prompt = sum(each.total for each in counts)
    made = sum(len(job.turn.tokens) for job in jobs) if made is None else made
    details = PromptDetails(cached_tokens=sum(each.cached for each in counts))
    return CompletionUsage(
        prompt_tokens=prompt, completion_tokens=made, total_tokens=prompt + made, prompt_tokens_details=details
    )


class Part(NamedTuple):
    """A part of a streamed choice. The last one has a finish_reason, and `extras`."""

    made: int  # the tokens generated so far
    choice: dict[str, Any]
    extras: dict[str, Any] | None = None  # kvkeep's own fields, such as `cache`


async def chunks(
    job: Job, head: dict[str, Any], options: StreamOptions, parts: AsyncIterator[Part]
) -> AsyncIterator[dict[str, Any]]:
    extras: dict[str, Any] = {}
    async for part in parts:
        chunk = head | {"choices": [{"index": 0, "logprobs": None, "finish_reason": None} | part.choice]}
        if options.include_usage:
            chunk["usage"] = usage([job], part.made).model_dump() if options.continuous_usage_stats else None
        yield chunk | (extras := part.extras or {})
    if options.include_usage:
        yield head | {"choices": [], "usage": usage([job]).model_dump()} | extras
