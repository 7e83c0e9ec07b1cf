"""POST /v1/chat/completions."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, Field, SkipValidation

from kvkeep.conversation.conversation import DEFAULT_REPLY_TOKENS
from kvkeep.conversation.fields import ContinueField, MessagesField
from kvkeep.conversation.history import History
from kvkeep.conversation.messages import read_messages
from kvkeep.conversation.results import CacheReply
from kvkeep.errors import InputError
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.fields import MOST_RIVALS, CompletionFields, OpenAIRoute
from kvkeep_server.api.openai.shown import Shown, ShownTokens
from kvkeep_server.api.reading import Caller, PolicyCaller
from kvkeep_server.api.sending import STREAMS, EventStream, whole
from kvkeep_server.sessions.chats import ChatTarget
from kvkeep_server.sessions.job import Job

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)


class ChatBody(CompletionFields):
    # `read_messages` checks them, many times faster.
    messages: SkipValidation[MessagesField] = Field(description="The whole history.")
    continue_final_message: ContinueField = None
    add_generation_prompt: bool | None = Field(None, description="The opposite of continue_final_message.")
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
async def chat(
    body: ChatBody,
    caller: PolicyCaller,
    named: Annotated[
        str | None, Header(alias="X-Session-ID", description="Any name that is this chat's alone.")
    ] = None,
) -> Response:
    """Reply to a chat. A history that continues one that the server holds goes on from its cache."""
    body.refuse_unsupported()
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs; set that to true", "top_logprobs")
    service, name = caller.service, hashlib.sha256(named.encode()).hexdigest()[:32] if named else None
    request = body.request(
        caller,
        history=History.of(read_messages(body.messages), is_named=bool(name)),
        continue_final_message=_continues(body),
        max_tokens=_max_tokens(body),
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
    )
    job = service.start(
        ChatTarget(caller.owner, body.store and service.settings.store_chats, name), request, caller.size
    )
    head = replies.heading("chatcmpl", "chat.completion", body.served_name(caller))
    if body.stream:
        head["object"] = "chat.completion.chunk"
        events = replies.chunks(job, head, body.stream_options, _deltas(body, caller, job))
        return await EventStream.start(caller.request, job, events)
    await whole(caller.request, job)

    def reply() -> str:
        choice = ChatChoice(
            message=ReplyMessage(content=job.turn.text),
            logprobs=_logprobs(caller, job, ShownTokens(job.turn).add(job.turn.tokens)) if body.logprobs else None,
            finish_reason=replies.finish_reason(job),
        )
        return ChatReply(**head, choices=[choice], usage=replies.usage([job]), **_extras(job)).model_dump_json()

    return Response(await asyncio.to_thread(reply) if body.logprobs else reply(), media_type="application/json")


def _continues(body: ChatBody) -> bool | None:
    if body.add_generation_prompt is None:
        return body.continue_final_message
    if body.add_generation_prompt == body.continue_final_message:
        problem = "add_generation_prompt and continue_final_message are opposites, and are equal here"
        raise InputError(f"{problem}; send one of them", "add_generation_prompt")
    return not body.add_generation_prompt


def _max_tokens(body: ChatBody) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise InputError("max_tokens and max_completion_tokens differ; send one of them", "max_tokens")
    return given.pop() if given else None


def _extras(job: Job) -> dict[str, Any]:
    planned = job.planned
    assert planned.after and planned.draft
    cache = ChatCache(**dict(planned.cache()), kept_messages=planned.after.kept_messages(planned.draft.trimmed))
    return {"cache": cache.model_dump(), "session_id": job.session_id}


def _logprobs(caller: Caller, job: Job, tokens: Sequence[Shown]) -> ChatLogprobs:
    vocabulary = caller.service.toolkit.vocabulary
    # The end token is no part of the content.
    ends = () if job.turn.request.ignore_eos else job.turn.model.end_tokens

    def fields(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": vocabulary[token], "logprob": logprob, "bytes": list(vocabulary.utf8(token))}

    def describe(shown: Shown) -> TokenLogprob:
        own = fields(shown.token.id, shown.token.logprob)
        if shown.is_cut:  # of a character in several tokens, the last has the whole text and only its own bytes
            cut_off = len(shown.token.own_text.encode()) - len(shown.text.encode())
            own |= {"token": shown.text, "bytes": own["bytes"][:-cut_off]}
        return TokenLogprob(**own, top_logprobs=[Rival(**fields(*top)) for top in shown.token.top])

    return ChatLogprobs(content=[describe(each) for each in tokens if each.token.id not in ends])


async def _deltas(body: ChatBody, caller: Caller, job: Job) -> AsyncIterator[replies.Part]:
    """The role comes with the first token, since benchmarks take the first chunk's time for that token's."""
    made, role, shown = 0, {"role": "assistant"}, ShownTokens(job.turn)
    async for token in job.tokens():
        made += 1
        logprobs = _logprobs(caller, job, shown.add([token])).model_dump() if body.logprobs else None
        yield replies.Part(made, {"delta": role | {"content": token.text}, "logprobs": logprobs})
        role = {}
    yield replies.Part(made, {"delta": role, "finish_reason": replies.finish_reason(job)}, _extras(job))
