"""POST /v1/chat/completions."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, Field, SkipValidation

from kvkeep.conversation.fields import ContinueField, MessagesField
from kvkeep.conversation.message_reading import read_messages
from kvkeep.conversation.replies.fields import FormatField, FunctionTool, ToolChoice
from kvkeep.conversation.replies.parsing import Piece, ReplyParser
from kvkeep.conversation.requests import DEFAULT_REPLY_TOKENS
from kvkeep.conversation.results import CacheReply, ToolCall, tool_calls, unless_absent
from kvkeep.errors import InputError
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.chat_fields import ChatFields, Effort
from kvkeep_server.api.openai.choices import Choices
from kvkeep_server.api.openai.fields import MOST_RIVALS, ChoicesField, OpenAIRoute
from kvkeep_server.api.openai.shown import Shown, ShownTokens
from kvkeep_server.api.reading import Caller, PolicyCaller
from kvkeep_server.api.sending import STREAMS, EventStream
from kvkeep_server.sessions.chats import ChatTarget
from kvkeep_server.sessions.job import Job

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)


class ChatBody(ChatFields):
    # `read_messages` checks them, many times faster.
    messages: SkipValidation[MessagesField] = Field(description="The whole history.")
    continue_final_message: ContinueField = None
    add_generation_prompt: bool | None = Field(None, description="The opposite of continue_final_message.")
    max_completion_tokens: int | None = Field(None, ge=0, description=f"Default: {DEFAULT_REPLY_TOKENS}, if they fit.")
    max_tokens: int | None = Field(None, ge=0, description="The older name of max_completion_tokens.")
    n: ChoicesField = 1
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = "auto"
    response_format: FormatField = None
    reasoning_effort: Effort | None = Field(None, description="none turns thinking off, and any other turns it on.")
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
    content: str | None = Field(description="null if the reply has only calls.")
    reasoning_content: str | None = unless_absent("What the model thought first.")
    tool_calls: list[ToolCall] | None = unless_absent("If it calls any tools.")


class ChatChoice(BaseModel):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: replies.FinishReason | Literal["tool_calls"]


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
    messages = read_messages(body.messages)
    request = body.chat_request(
        caller,
        messages,
        [tool.function for tool in body.tools],
        body.tool_choice,
        body.response_format,
        body.reasoning_effort,
        is_named=bool(name),
        continue_final_message=_continues(body),
        max_tokens=_max_tokens(body),
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
    )
    assert request.history
    extras = partial(_extras, len(request.history.messages) - len(messages))
    target = ChatTarget(caller.owner, body.store and service.settings.store_chats, name)
    choices = Choices(caller, target, request, body.n)
    head = replies.heading("chatcmpl", "chat.completion", body.served_name(caller))
    if body.stream:
        head["object"] = "chat.completion.chunk"
        events = replies.chunks(choices, head, body.stream_options, partial(_deltas, body, caller), extras)
        return await EventStream.start(caller.request, choices.first, events)
    await choices.whole()

    def reply() -> str:
        made = [_choice(body, caller, index, job) for index, job in enumerate(choices.jobs)]
        usage = replies.usage([choices.first], replies.tokens_made(choices.jobs))
        return ChatReply(**head, choices=made, usage=usage, **extras(choices.first)).model_dump_json()

    return Response(await asyncio.to_thread(reply) if body.logprobs else reply(), media_type="application/json")


def _choice(body: ChatBody, caller: Caller, index: int, job: Job) -> ChatChoice:
    made = job.planned.parsed.message()
    content = None if made.calls and not made.content else made.content
    return ChatChoice(
        index=index,
        message=ReplyMessage(content=content, reasoning_content=made.reasoning or None, tool_calls=tool_calls(made)),
        logprobs=_logprobs(caller, job, ShownTokens(job.turn).add(job.turn.tokens)) if body.logprobs else None,
        finish_reason=_finish_reason(job),
    )


def _finish_reason(job: Job) -> replies.FinishReason | Literal["tool_calls"]:
    return "tool_calls" if job.turn.outcome == "stop" and job.planned.parsed.calls else replies.finish_reason(job)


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


def _extras(added: int, job: Job) -> dict[str, Any]:
    """`added` counts the messages that were put before the request's own. See `with_setup`."""
    planned = job.planned
    assert planned.after and planned.draft
    kept = [index - added for index in planned.after.kept_messages(planned.draft.trimmed) if index >= added]
    return {"cache": ChatCache(**dict(planned.cache()), kept_messages=kept).model_dump(), "session_id": job.session_id}


def _logprobs(caller: Caller, job: Job, tokens: Sequence[Shown]) -> ChatLogprobs:
    vocabulary = caller.service.toolkit.vocabulary
    # The end token is no part of the content.
    request = job.turn.request
    ends = () if request.ignore_eos and job.planned.form.rules.schema is None else job.turn.model.end_tokens

    def fields(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": vocabulary[token], "logprob": logprob, "bytes": list(vocabulary.utf8(token))}

    def describe(shown: Shown) -> TokenLogprob:
        own = fields(shown.token.id, shown.token.logprob)
        if shown.is_cut:  # of a character in several tokens, the last has the whole text and only its own bytes
            cut_off = len(shown.token.own_text.encode()) - len(shown.text.encode())
            own |= {"token": shown.text, "bytes": own["bytes"][:-cut_off]}
        return TokenLogprob(**own, top_logprobs=[Rival(**fields(*top)) for top in shown.token.top])

    return ChatLogprobs(content=[describe(each) for each in tokens if each.token.id not in ends])


async def _deltas(body: ChatBody, caller: Caller, index: int, job: Job) -> AsyncIterator[replies.Part]:
    """The role comes with the first token, since benchmarks take the first chunk's time for that token's."""
    await job.planned_or_raise()
    role, shown, parser = {"role": "assistant"}, ShownTokens(job.turn), ReplyParser(job.planned.form)
    async for token in job.tokens():
        logprobs = _logprobs(caller, job, shown.add([token])).model_dump() if body.logprobs else None
        delta = _delta(parser, parser.add(token)) or ({} if job.planned.form.rules.calling else {"content": ""})
        yield replies.Part(1, {"index": index, "delta": role | delta, "logprobs": logprobs})
        role = {}
    delta = role | _delta(parser, parser.end())
    yield replies.Part(0, {"index": index, "delta": delta, "finish_reason": _finish_reason(job)})


def _delta(parser: ReplyParser, pieces: Sequence[Piece]) -> dict[str, Any]:
    delta, calls = dict[str, Any](), dict[int, dict[str, Any]]()
    index = parser.calls - sum(piece.kind == "call" for piece in pieces) - 1
    for kind, text in pieces:
        if kind == "call":
            index += 1
            calls[index] = {
                "id": parser.call_id(index),
                "type": "function",
                "function": {"name": text, "arguments": ""},
            }
        elif kind == "arguments":
            calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
        else:
            delta["content" if kind == "content" else "reasoning_content"] = text
    return delta | ({"tool_calls": [{"index": index} | call for index, call in calls.items()]} if calls else {})
