"""POST /v1/completions. Nothing is kept."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from kvkeep.chat.replies.fields import FormatField, FormFields
from kvkeep.errors import InputError, check_limit
from kvkeep.session.events import Done, Event, Generated, Started, Whole
from kvkeep.session.fields import PromptField
from kvkeep.session.results import CacheReply
from kvkeep_server import limits
from kvkeep_server.api.caller import Caller, PolicyCaller
from kvkeep_server.api.delivery import STREAMS, EventStream, whole
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.fields import MOST_RIVALS, ChoicesField, CompletionFields, OpenAIRoute
from kvkeep_server.turns.job import Job

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)
MOST_PROMPTS = 128
AT_ONCE = 8  # so that one request does not fill the queue
MOST_LOGPROBS = 1 << 19  # in one reply, top logprobs included


class CompletionBody(CompletionFields):
    prompt: PromptField | Annotated[list[PromptField], Field(fail_fast=True)] = Field(
        description="Text or token ids, or a list of either."
    )
    max_tokens: int = Field(16, ge=0)
    n: ChoicesField = 1
    response_format: FormatField = None
    echo: bool = Field(False, description="Give the prompt back too, and with `logprobs` score it.")
    logprobs: int | None = Field(None, ge=0, le=MOST_RIVALS, description="With so many of the likeliest tokens.")


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: replies.FinishReason


class CompletionReply(replies.Heading):
    choices: list[TextChoice]
    usage: replies.CompletionUsage
    cache: CacheReply = Field(description="Of the first prompt.")


@router.post("/completions", response_model=CompletionReply, responses=STREAMS)
async def complete(body: CompletionBody, caller: PolicyCaller) -> Response:
    """Continue a text, or score it."""
    start = partial(_start, body, caller, body.check_unused())
    prompts = await caller.service.threads.run_on_text(caller.size, partial(_prompts, body, caller))
    head = replies.heading("cmpl", "text_completion", body.served_name(caller))
    if body.stream:
        job, writers = start(prompts[0]), [_Writer(body, caller, prompts[0]) for _ in range(body.n)]

        async def part(index: int, events: list[Event]) -> dict[str, Any]:
            has_prompt = body.echo and isinstance(events[0], Started)  # which may be long
            return await asyncio.to_thread(writers[index].add, events) if has_prompt else writers[index].add(events)

        chunks = replies.chunks(job, head, body.stream_options, part, _extras)
        return await EventStream.start(caller.request, job, chunks)
    size = max(1, min(AT_ONCE, caller.service.settings.max_running) // body.n)
    jobs, results = list[Job](), list[list[Whole]]()
    try:
        for first in range(0, len(prompts), size):
            jobs.extend(map(start, prompts[first : first + size]))
            results += [await whole(job) for job in jobs[first:]]
    finally:
        for job in jobs:
            job.cancel()

    def reply() -> str:
        made = [(prompt, each) for prompt, wholes in zip(prompts, results, strict=True) for each in wholes]
        choices = [
            TextChoice(index=index, **_Writer(body, caller, prompt).add([each.started, *each.generated, each.done]))
            for index, (prompt, each) in enumerate(made)
        ]
        usage = replies.usage([wholes[0].started for wholes in results], sum(len(each.generated) for _, each in made))
        return CompletionReply(**head, choices=choices, usage=usage, **_extras(results[0][0].done)).model_dump_json()

    return Response(await asyncio.to_thread(reply), media_type="application/json")


def _extras(done: Done) -> dict[str, Any]:
    return {"cache": done.cache.model_dump()}


def _prompts(body: CompletionBody, caller: Caller) -> list[list[int]]:
    many = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    given: Any = body.prompt if many else [body.prompt]
    remedy = "send them in several requests"
    check_limit("prompt", len(given), MOST_PROMPTS, "prompts", remedy)
    check_limit("prompt", sum(map(len, given)), limits.PROMPT_CHARACTERS, "characters or ids", remedy)
    check_limit("n", len(given) * body.n, MOST_PROMPTS, "replies for all prompts", remedy)
    if body.n > 1 and body.echo and body.logprobs is not None:
        raise InputError("a prompt that is scored gets one reply; leave out n", "n")
    if body.stream and len(given) > 1:
        raise InputError(f"prompt has several prompts, and a stream takes one; {remedy}", "prompt")
    if len(given) > 1:
        texts = [prompt for prompt in given if isinstance(prompt, str)]
        caller.service.toolkit.check_size("prompt", texts, remedy)
    prompts = [caller.service.toolkit.tokenize(prompt, opening=True) for prompt in given]
    if not all(prompts):
        raise InputError("prompt is empty; send some text or token ids", "prompt")
    check_limit("prompt", sum(map(len, prompts)), limits.PROMPT_TOKENS, "tokens", remedy)
    if body.logprobs is not None:
        count = sum(len(prompt) * body.echo + body.max_tokens for prompt in prompts) * (1 + body.logprobs) * body.n
        check_limit("logprobs", count, MOST_LOGPROBS, "numbers to give", "ask for fewer")
    return prompts


def _start(body: CompletionBody, caller: Caller, warnings: list[str], prompt: list[int]) -> Job:
    logprobs = body.logprobs is not None
    more = {"input": prompt, "score_prompt": body.echo and logprobs, "may_recall": False, "choices": body.n}
    more["form"] = FormFields(body.response_format, constraints=body.constraints())
    return caller.generate(None, body.request(caller, warnings, body.max_tokens, logprobs, body.logprobs or 0, **more))


class _Writer:
    """Formats a choice's events, all at once or a few at a time. With `echo`, its text begins with the prompt."""

    def __init__(self, body: CompletionBody, caller: Caller, prompt: list[int]) -> None:
        self._body, self._prompt, self._vocabulary, self._offset = body, prompt, caller.service.toolkit.vocabulary, 0

    def add(self, events: Sequence[Event]) -> dict[str, Any]:
        # For each token: its name, its text, its logprob and its top logprobs.
        rows: list[tuple[str, str, float | None, Sequence[tuple[int, float]]]] = []
        if self._body.echo and isinstance(started := events[0], Started):
            pieces = zip(map(self._name, self._prompt), self._vocabulary.tokenizer.pieces(self._prompt), strict=True)
            logprobs, tops = iter([None, *started.logprobs]), iter([(), *started.top])
            rows = [(*pair, next(logprobs, None), next(tops, ())) for pair in pieces]
        generated = [event for event in events if isinstance(event, Generated)]
        text = "".join([*(text for _, text, _, _ in rows), *(each.token.text for each in generated)])
        for shown in (shown for each in generated for shown in each.shown):
            name = shown.text if shown.is_cut else self._name(shown.token.id)
            rows.append((name, shown.text, shown.token.logprob, shown.token.top))
        *offsets, self._offset = accumulate((len(text) for _, text, _, _ in rows), initial=self._offset)
        choice: dict[str, Any] = {"text": text, "logprobs": None}
        if self._body.logprobs is not None:
            choice["logprobs"] = {
                "tokens": [name for name, _, _, _ in rows],
                "token_logprobs": [logprob for _, _, logprob, _ in rows],
                "top_logprobs": [
                    None if logprob is None else {self._name(each): value for each, value in top} | {name: logprob}
                    for name, _, logprob, top in rows
                ],
                "text_offset": offsets,
            }
        return choice | ({"finish_reason": last.finish_reason} if isinstance(last := events[-1], Done) else {})

    def _name(self, token: int) -> str:
        """Return a token's text for `logprobs`.

        A partial character is written as `bytes:` and hex escapes, as OpenAI does, so that such tokens get distinct
        keys.
        """
        data = self._vocabulary.utf8(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
