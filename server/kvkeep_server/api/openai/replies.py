"""What both kinds of completion reply have."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from kvkeep.conversation.results import PromptDetails, Usage
from kvkeep_server.api.openai.choices import Choices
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


def usage(prompts: Sequence[Job], made: int) -> CompletionUsage:
    """`prompts` has one job for each prompt, and `made` counts the tokens generated for all choices."""
    counts = [job.planned.prompt_counts() for job in prompts]
    prompt, details = (
        sum(each.total for each in counts),
        PromptDetails(cached_tokens=sum(each.cached for each in counts)),
    )
    return CompletionUsage(
        prompt_tokens=prompt, completion_tokens=made, total_tokens=prompt + made, prompt_tokens_details=details
    )


def tokens_made(jobs: Iterable[Job]) -> int:
    return sum(len(job.turn.tokens) for job in jobs)


class Part(NamedTuple):
    """A part of a streamed choice. The last one has a finish_reason."""

    tokens: int  # generated for this part
    choice: dict[str, Any]


async def chunks(
    choices: Choices,
    head: dict[str, Any],
    options: StreamOptions,
    parts_of: Callable[[int, Job], AsyncIterator[Part]],
    extras: Callable[[Job], dict[str, Any]],
) -> AsyncIterator[dict[str, Any]]:
    """`extras` gives kvkeep's own fields, such as `cache`. The first choice's end and the usage have them."""
    made, first = 0, choices.first
    async for part in choices.merged(parts_of):
        made += part.tokens
        chunk = head | {"choices": [{"logprobs": None, "finish_reason": None} | part.choice]}
        if options.include_usage:
            chunk["usage"] = usage([first], made).model_dump() if options.continuous_usage_stats else None
        yield chunk | (extras(first) if "finish_reason" in part.choice and part.choice["index"] == 0 else {})
    if options.include_usage:
        yield head | {"choices": [], "usage": usage([first], made).model_dump()} | extras(first)
