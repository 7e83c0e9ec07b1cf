"""What chat completions and text completions have in common: their heading, usage and stream of chunks."""

import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from kvkeep.session.events import Done, Event, Generated, Started
from kvkeep.session.results import PromptDetails, Usage
from kvkeep_server.api.openai.fields import StreamOptions
from kvkeep_server.turns.job import Job

FinishReason = Literal["stop", "length"]


class CompletionUsage(Usage):
    """The tokens that a request has used. A chat's prompt is its whole history."""

    prompt_tokens_details: PromptDetails


class Heading(BaseModel):
    id: str
    object: str
    created: int
    model: str


def heading(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(prompts: Sequence[Started], made: int) -> CompletionUsage:
    """Return the `usage` of a request with these prompts. `made` is the number of tokens generated for all choices."""
    total, cached = sum(each.prompt.total for each in prompts), sum(each.prompt.cached for each in prompts)
    details = PromptDetails(cached_tokens=cached)
    return CompletionUsage(
        prompt_tokens=total, completion_tokens=made, total_tokens=total + made, prompt_tokens_details=details
    )


async def chunks(
    job: Job,
    head: dict[str, Any],
    options: StreamOptions,
    format_choice: Callable[[int, list[Event]], Awaitable[dict[str, Any]]],
    extras: Callable[[Done], dict[str, Any]],
) -> AsyncIterator[dict[str, Any]]:
    """Yield a streaming chunk for each token, and one for each choice's end.

    `format_choice` gets a choice's number, and its events since its last chunk. `extras` returns kvkeep's own fields,
    such as `cache`. They are added to the first choice's last chunk, and to the usage chunk.
    """
    pending, prompts, own, made = defaultdict[int, list[Event]](list), list[Started](), dict[str, Any](), 0
    async for index, event in job.stream():
        pending[index].append(event)
        if isinstance(event, Started) and not index:
            prompts.append(event)
        if not isinstance(event, Generated | Done):
            continue
        made += isinstance(event, Generated)
        formatted = await format_choice(index, pending.pop(index))
        choice = {"index": index, "logprobs": None, "finish_reason": None} | formatted
        chunk = head | {"choices": [choice]}
        if options.include_usage:
            chunk["usage"] = usage(prompts, made).model_dump() if options.continuous_usage_stats else None
        if isinstance(event, Done) and not index:
            chunk |= (own := extras(event))
        yield chunk
    if options.include_usage:
        yield head | {"choices": [], "usage": usage(prompts, made).model_dump()} | own
