"""POST /v1/chat/completions."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from kvkeep.conversation.conversation import DEFAULT_REPLY_TOKENS
from kvkeep.conversation.fields import MessagesField
from kvkeep.conversation.history import History
from kvkeep.conversation.messages import read_messages
from kvkeep.conversation.results import CacheReply
from kvkeep.engine.turn import Token
from kvkeep.errors import InputError
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.fields import MOST_RIVALS, CompletionFields, OpenAIRoute
from kvkeep_server.api.reading import Caller, PolicyCaller
from kvkeep_server.api.sending import STREAMS, EventStream, whole
from kvkeep_server.sessions.chats import ChatTarget
from kvkeep_server.sessions.job import Job

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)


class ChatBody(CompletionFields):
    messages: MessagesField = Field(description="The whole history.")
    max_completion_tokens: int | None = Field(None, ge=0, description=f"Default: {DEFAULT_REPLY_TOKENS}, if they fit.")
    max_tokens: int | None = Field(None, ge=0, description="The older name of max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_RIVALS)
    store: bool = Field(True, description="false keeps this chat off the disk, from now on.")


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
    session_id: str = Field(description="The chat's session, which the /sessions routes take.")


@router.post("/chat/completions", response_model=ChatReply, responses=STREAMS)
async def chat(body: ChatBody, caller: PolicyCaller) -> Response:
    """Reply to a chat. A history that continues one that the server holds goes on from its cache."""
    body.refuse_unsupported()
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs; set that to true", "top_logprobs")
    service, history = caller.service, History(read_messages(list(map(dict, body.messages))))
    request = body.request(
        caller, history=history, max_tokens=_max_tokens(body), logprobs=body.logprobs, top_logprobs=body.top_logprobs
    )
    job = service.start(ChatTarget(caller.owner, body.store and service.settings.store_chats), request, caller.size)
    head = replies.heading("chatcmpl", "chat.completion", service.model.name)
    if body.stream:
        head["object"] = "chat.completion.chunk"
        events = replies.chunks(job, head, body.stream_options, _deltas(body, caller, job))
        return await EventStream.start(caller.request, job, events)
    await whole(caller.request, job)

    def reply() -> str:
        choice = ChatChoice(
            message=ReplyMessage(content=job.turn.text),
            logprobs=_logprobs(caller, job, job.turn.tokens) if body.logprobs else None,
            finish_reason=replies.finish_reason(job),
        )
        return ChatReply(**head, choices=[choice], usage=replies.usage([job]), **_extras(job)).model_dump_json()

    return Response(await asyncio.to_thread(reply) if body.logprobs else reply(), media_type="application/json")


def _max_tokens(body: ChatBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise InputError("max_tokens and max_completion_tokens differ; send one of them", "max_tokens")
    return given.pop() if given else None


def _extras(job: Job) -> dict[str, Any]:
    assert job.planned.after
    cache = ChatCache(**dict(job.planned.cache()), kept_messages=job.planned.after.kept_messages())
    return {"cache": cache.model_dump(), "session_id": job.session_id}


def _logprobs(caller: Caller, job: Job, tokens: Sequence[Token]) -> ChatLogprobs:
    vocabulary = caller.service.toolkit.vocabulary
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


async def _deltas(body: ChatBody, caller: Caller, job: Job) -> AsyncIterator[replies.Part]:
    """The role comes with the first token, since benchmarks take the first chunk's time for that token's."""
    made, role = 0, {"role": "assistant"}
    async for token in job.tokens():
        made += 1
        logprobs = _logprobs(caller, job, [token]).model_dump() if body.logprobs else None
        yield replies.Part(made, {"delta": role | {"content": token.text}, "logprobs": logprobs})
        role = {}
    yield replies.Part(made, {"delta": role, "finish_reason": replies.finish_reason(job)}, _extras(job))
