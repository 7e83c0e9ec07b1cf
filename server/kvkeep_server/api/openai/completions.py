"""POST /v1/completions. Nothing is kept."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from kvkeep.conversation.fields import PromptField
from kvkeep.conversation.results import CacheReply
from kvkeep.engine.scoring import Scorer
from kvkeep.engine.turn import Token
from kvkeep.errors import InputError, check_limit
from kvkeep_server import limits
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.choices import Choices
from kvkeep_server.api.openai.fields import MOST_RIVALS, ChoicesField, CompletionFields, OpenAIRoute
from kvkeep_server.api.openai.shown import ShownTokens
from kvkeep_server.api.reading import Caller, PolicyCaller
from kvkeep_server.api.sending import STREAMS, EventStream
from kvkeep_server.sessions.job import Job, OneOff

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)
MOST_PROMPTS = 128
AT_ONCE = 8  # so that one request does not fill the queue
MOST_LOGPROBS = 1 << 19  # in one reply, rivals included


class CompletionBody(CompletionFields):
    prompt: PromptField | Annotated[list[PromptField], Field(fail_fast=True)] = Field(
        description="Text or token ids, or a list of either."
    )
    max_tokens: int = Field(16, ge=0)
    n: ChoicesField = 1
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
    body.refuse_unsupported()
    prompts = await caller.service.workers.run(caller.size, partial(_prompts, body, caller))
    head = replies.heading("cmpl", "text_completion", body.served_name(caller))
    if body.stream:
        choices = _start(body, caller, prompts[0])
        events = replies.chunks(choices, head, body.stream_options, partial(_parts, body, caller), _extras)
        return await EventStream.start(caller.request, choices.first, events)
    size, started = max(1, min(AT_ONCE, caller.service.settings.max_running) // body.n), list[Choices]()
    try:
        for first in range(0, len(prompts), size):
            for prompt in prompts[first : first + size]:
                started.append(_start(body, caller, prompt))
            for choices in started[first:]:
                await choices.whole()
    finally:
        for choices in started:
            choices.cancel()

    def reply() -> str:
        jobs = [job for each in started for job in each.jobs]
        choices = [
            TextChoice(
                index=index, finish_reason=replies.finish_reason(job), **Writer(body, caller, job).add(job.turn.tokens)
            )
            for index, job in enumerate(jobs)
        ]
        usage = replies.usage([each.first for each in started], replies.tokens_made(jobs))
        return CompletionReply(**head, choices=choices, usage=usage, **_extras(jobs[0])).model_dump_json()

    return Response(await asyncio.to_thread(reply), media_type="application/json")


def _extras(job: Job) -> dict[str, Any]:
    return {"cache": job.planned.cache().model_dump()}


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


def _start(body: CompletionBody, caller: Caller, prompt: list[int]) -> Choices:
    request = body.request(
        caller,
        prompt=prompt,
        max_tokens=body.max_tokens,
        logprobs=body.logprobs is not None,
        top_logprobs=body.logprobs or 0,
        score_prompt=body.echo and body.logprobs is not None,
        may_recall=False,
    )
    return Choices(caller, OneOff(caller.owner), request, body.n)


class Writer:
    """A choice's text and logprobs, whole or a part at a time. With `echo`, the first part begins with the prompt."""

    def __init__(self, body: CompletionBody, caller: Caller, job: Job) -> None:
        self._body, self._job, self._vocabulary = body, job, caller.service.toolkit.vocabulary
        self._begun, self._offset = False, 0
        self._shown = ShownTokens(job.turn)

    def add(self, tokens: Sequence[Token]) -> dict[str, Any]:
        request, echoes = self._job.turn.request, self._body.echo and not self._begun
        self._begun = True
        # For each token: its name, its text, its logprob and its rivals.
        rows: list[tuple[str, str, float | None, Sequence[tuple[int, float]]]] = []
        if echoes:
            pieces = zip(
                map(self._name, request.prompt), self._vocabulary.tokenizer.pieces(request.prompt), strict=True
            )
            scorer = request.observer if isinstance(request.observer, Scorer) else Scorer([])
            logprobs, tops = iter([None, *scorer.logprobs]), iter([(), *scorer.top])
            rows = [(*pair, next(logprobs, None), next(tops, ())) for pair in pieces]
        text = "".join([*(text for _, text, _, _ in rows), *(token.text for token in tokens)])
        for each in self._shown.add(tokens):
            rows.append(
                (each.text if each.is_cut else self._name(each.token.id), each.text, each.token.logprob, each.token.top)
            )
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
        return choice

    def _name(self, token: int) -> str:
        """A part of a character is written as OpenAI writes it, so that two such tokens are not one key."""
        data = self._vocabulary.utf8(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


async def _parts(body: CompletionBody, caller: Caller, index: int, job: Job) -> AsyncIterator[replies.Part]:
    await job.planned_or_raise()
    is_first, writer = True, Writer(body, caller, job)
    async for token in job.tokens():
        # The first part may hold a long prompt.
        part = await asyncio.to_thread(writer.add, [token]) if is_first else writer.add([token])
        yield replies.Part(1, {"index": index} | part)
        is_first = False
    last = await asyncio.to_thread(writer.add, []) | {"finish_reason": replies.finish_reason(job)}
    yield replies.Part(0, {"index": index} | last)
