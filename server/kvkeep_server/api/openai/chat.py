"""POST /v1/chat/completions."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from kvkeep.engine.request import TurnRequest
from kvkeep.engine.turn import Token
from kvkeep.errors import InputError
from kvkeep.policies.base import Policy
from kvkeep_server import limits
from kvkeep_server.api.bodies import CacheReply
from kvkeep_server.api.messages import Messages, Prompter, read_messages
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.chat_turn import ChatTurn
from kvkeep_server.api.openai.fields import MOST_RIVALS, CompletionFields, OpenAIRoute
from kvkeep_server.api.reading import Caller, PolicyCaller
from kvkeep_server.api.sending import EventStream, whole
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.job import Job

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)
DEFAULT_MAX_TOKENS = 2048  # a cache that evicts has no end of its own to stop a model that rambles


class ChatBody(CompletionFields):
    messages: Messages = Field(description="The whole history.")
    max_completion_tokens: int | None = Field(None, ge=0, description=f"Default: {DEFAULT_MAX_TOKENS}, if they fit.")
    max_tokens: int | None = Field(None, ge=0, description="The older name of max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_RIVALS)


class Rival(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Rival):
    top_logprobs: list[Rival]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class ReplyMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class ChatChoice(BaseModel):
    index: int = 0
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: replies.FinishReason


class ChatCache(CacheReply):
    kept_messages: list[int] = Field([], description="Those wholly in the cache, by index. The reply comes last.")


class ChatReply(replies.Heading):
    choices: list[ChatChoice]
    usage: replies.CompletionUsage
    cache: ChatCache


@router.post("/chat/completions", response_model=ChatReply, responses=replies.STREAMS)
async def chat(body: ChatBody, caller: PolicyCaller) -> Response:
    """Reply to a chat. A history that continues one that the server holds goes on from its cache."""
    body.refuse_unsupported()
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs; set that to true", "top_logprobs")
    make = partial(_request, body, caller, _max_tokens(body))
    turn = ChatTurn(caller, body.policy, read_messages(body.messages), make)
    job, head = turn.job, replies.heading("chatcmpl", "chat.completion", caller.service.model.name)
    if body.stream:
        head["object"] = "chat.completion.chunk"
        events = replies.chunks(job, head, body.stream_options, _deltas(body, caller, job), partial(_cache, turn))
        return await EventStream.start(caller.request, job, events)
    await whole(caller.request, job)

    def reply() -> str:
        choice = ChatChoice(
            message=ReplyMessage(content=job.turn.text),
            logprobs=_logprobs(caller, job, job.turn.tokens) if body.logprobs else None,
            finish_reason=replies.finish_reason(job),
        )
        return ChatReply(**head, choices=[choice], usage=used, cache=cache).model_dump_json()

    used, cache = replies.usage([job]), _cache(turn)
    return Response(await asyncio.to_thread(reply) if body.logprobs else reply(), media_type="application/json")


def _max_tokens(body: ChatBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise InputError("max_tokens and max_completion_tokens differ; send one of them", "max_tokens")
    most = given.pop() if given else None
    limits.check_limit("max_tokens", most or 0, limits.MAX_TOKENS, "tokens", "lower it")
    return most


def _request(
    body: ChatBody, caller: Caller, most: int | None, prompt: list[int], policy: Policy, room: int
) -> TurnRequest:
    if policy.limit is None and room < 1:
        problem = f"messages fill the model's context of {caller.service.model.shape.context} tokens"
        raise ApiError(400, "context_length_exceeded", f"{problem}; use a policy that evicts, such as sink", "messages")
    if most is None:
        most = DEFAULT_MAX_TOKENS if policy.limit else min(DEFAULT_MAX_TOKENS, room)
    options = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
    return body.request(caller.service.model, prompt, policy, most, **options)


def _cache(turn: ChatTurn) -> ChatCache:
    cache = ChatCache.of(turn.job)
    cache.kept_messages = turn.history.within(turn.job.state.kept)
    return cache


def _logprobs(caller: Caller, job: Job, tokens: Sequence[Token]) -> ChatLogprobs:
    vocabulary = Prompter.of(caller).vocabulary
    # The end token is no part of the content.
    ends = () if job.turn.request.ignore_eos else job.turn.model.end_tokens

    def fields(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": vocabulary[token], "logprob": logprob, "bytes": list(vocabulary.utf8(token))}

    return ChatLogprobs(
        content=[
            TokenLogprob(**fields(token.id, token.logprob), top_logprobs=[Rival(**fields(*top)) for top in token.top])
            for token in tokens
            if token.id not in ends
        ]
    )


async def _deltas(body: ChatBody, caller: Caller, job: Job) -> AsyncIterator[tuple[int, dict[str, Any]]]:
    """The role comes with the first token, since benchmarks take the first chunk's time for that token's."""
    made, role = 0, {"role": "assistant"}
    async for token in job.tokens():
        made += 1
        logprobs = _logprobs(caller, job, [token]).model_dump() if body.logprobs else None
        yield made, {"delta": role | {"content": token.text}, "logprobs": logprobs}
        role = {}
    yield made, {"delta": role, "finish_reason": replies.finish_reason(job)}
