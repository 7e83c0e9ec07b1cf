"""POST /v1/chat/completions."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, SkipValidation

from kvkeep.chat.history import History
from kvkeep.chat.json_messages import read_messages
from kvkeep.chat.messages import Call
from kvkeep.chat.replies.fields import MOST_LISTED_TOOLS, FormatField
from kvkeep.errors import InputError
from kvkeep.session.events import Arguments, CallStarted, Done, Event, Generated, Reasoning, Shown, Started, Text, Whole
from kvkeep.session.fields import ContinueField, MessagesField
from kvkeep.session.requests import DEFAULT_REPLY_TOKENS, Generate
from kvkeep.session.results import CacheReply, CalledFunction, ToolCall, unless_absent
from kvkeep_server.api.caller import Caller, PolicyCaller
from kvkeep_server.api.delivery import STREAMS, EventStream, whole
from kvkeep_server.api.names import ChatName
from kvkeep_server.api.openai import replies
from kvkeep_server.api.openai.chat_fields import ChatFields, unseen_warnings
from kvkeep_server.api.openai.fields import MOST_RIVALS, ChoicesField, OpenAIRoute
from kvkeep_server.api.openai.tools import ChatTool, InputReader, Toolset
from kvkeep_server.sessions.by_history import ChatTarget
from kvkeep_server.turns.job import Job

router = APIRouter(prefix="/v1", route_class=OpenAIRoute)


class ChatBody(ChatFields):
    # `read_messages` checks them, many times faster.
    messages: SkipValidation[MessagesField] = Field(description="The whole history.")
    continue_final_message: ContinueField = None
    add_generation_prompt: bool | None = Field(None, description="The opposite of continue_final_message.")
    max_completion_tokens: int | None = Field(None, ge=0, description=f"Default: {DEFAULT_REPLY_TOKENS}, if they fit.")
    max_tokens: int | None = Field(None, ge=0, description="The older name of max_completion_tokens.")
    n: ChoicesField = 1
    tools: list[ChatTool] = Field([], fail_fast=True, max_length=MOST_LISTED_TOOLS)
    response_format: FormatField = None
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


class CalledCustom(BaseModel):
    name: str
    input: str


class CustomCall(BaseModel):
    id: str
    type: Literal["custom"] = "custom"
    custom: CalledCustom


class ReplyMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None = Field(description="null if the reply has only calls.")
    reasoning_content: str | None = unless_absent("What the model thought first.")
    tool_calls: list[ToolCall | CustomCall] | None = unless_absent("If it calls any tools.")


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
async def chat(body: ChatBody, caller: PolicyCaller, name: ChatName) -> Response:
    """Generate a chat completion. A history that continues a chat on this server reuses its cache."""
    service, (request, tools) = caller.service, await caller.convert(_read, body, caller, is_named=bool(name))
    job = caller.generate(ChatTarget(caller.owner, body.store and service.settings.store_chats, name), request)
    head = replies.heading("chatcmpl", "chat.completion", body.served_name(caller))
    writer = _Writer(body, caller, job, tools)
    if body.stream:
        head["object"] = "chat.completion.chunk"
        chunks = replies.chunks(job, head, body.stream_options, writer.delta, writer.extras)
        return await EventStream.start(caller.request, job, chunks)
    wholes = await whole(job)

    def reply() -> str:
        choices = [writer.choice(index, each) for index, each in enumerate(wholes)]
        usage = replies.usage([wholes[0].started], sum(len(each.generated) for each in wholes))
        return ChatReply(**head, choices=choices, usage=usage, **writer.extras(wholes[0].done)).model_dump_json()

    return Response(await asyncio.to_thread(reply) if body.logprobs else reply(), media_type="application/json")


def _read(body: ChatBody, caller: Caller, is_named: bool) -> tuple[Generate, Toolset]:
    warnings = body.check_unused()
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs; set that to true", "top_logprobs")
    tools, unseen = Toolset(body.tools), set[str]()
    messages = read_messages(body.messages, unseen=unseen)
    request = body.chat_request(
        caller,
        History.of(messages, is_named),
        tools,
        body.response_format,
        [*warnings, *unseen_warnings(unseen)],
        continue_final_message=_continues(body),
        max_tokens=_max_tokens(body),
        logprobs=body.logprobs,
        top=body.top_logprobs,
        choices=body.n,
    )
    return request, tools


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


@dataclass(frozen=True)
class _Writer:
    """Formats one request's events as a chat completion's choices or streaming chunks."""

    body: ChatBody
    caller: Caller
    job: Job
    tools: Toolset
    _inputs: dict[tuple[int, int], InputReader] = field(default_factory=dict)  # of each choice's calls of custom tools

    def choice(self, index: int, reply: Whole) -> ChatChoice:
        made = reply.message
        content = None if made.calls and not made.content else made.content
        calls = list(map(self._call, made.calls)) or None
        message = ReplyMessage(content=content, reasoning_content=made.reasoning or None, tool_calls=calls)
        logprobs, reason = self._logprobs(reply.generated), _finish_reason(reply.done)
        return ChatChoice(index=index, message=message, logprobs=logprobs, finish_reason=reason)

    def _call(self, call: Call) -> ToolCall | CustomCall:
        if self.tools.origin(call.name).is_custom:
            return CustomCall(id=call.id, custom=CalledCustom(name=call.name, input=InputReader().take(call.arguments)))
        return ToolCall(id=call.id, function=CalledFunction(name=call.name, arguments=call.arguments))

    async def delta(self, index: int, events: list[Event]) -> dict[str, Any]:
        """Convert a choice's new events to its part of one streaming chunk.

        The role is sent with the first token, since benchmarks take the first chunk's arrival as the time to first
        token.
        """
        delta, calls, last = dict[str, Any](), dict[int, dict[str, Any]](), events[-1]
        for event in events:
            match event:
                case Started():
                    delta["role"] = "assistant"
                case Text(text) | Reasoning(text):
                    key = "content" if isinstance(event, Text) else "reasoning_content"
                    delta[key] = delta.get(key, "") + text
                case CallStarted(call, id, name):
                    calls[call] = self._call(Call(name, "", id)).model_dump()
                    if "custom" in calls[call]:
                        self._inputs[index, call] = InputReader()
                case Arguments(call, text) if reader := self._inputs.get((index, call)):
                    calls.setdefault(call, {"custom": {"input": ""}})["custom"]["input"] += reader.take(text)
                case Arguments(call, text):
                    calls.setdefault(call, {"function": {"arguments": ""}})["function"]["arguments"] += text
        if calls:
            delta["tool_calls"] = [{"index": number} | call for number, call in calls.items()]
        if not isinstance(last, Generated):
            return {"delta": delta, "finish_reason": _finish_reason(cast(Done, last))}
        if not self.tools.functions and delta.keys() <= {"role"}:
            delta["content"] = ""
        return {"delta": delta, "logprobs": (logprobs := self._logprobs([last])) and logprobs.model_dump()}

    def extras(self, done: Done) -> dict[str, Any]:
        cache = ChatCache(**dict(done.cache), kept_messages=done.kept_messages)
        return {"cache": cache.model_dump(), "session_id": self.job.session_id}

    def _logprobs(self, generated: Sequence[Generated]) -> ChatLogprobs | None:
        if not self.body.logprobs:
            return None
        vocabulary = self.caller.service.toolkit.vocabulary

        def fields(token: int, logprob: float) -> dict[str, Any]:
            return {"token": vocabulary[token], "logprob": logprob, "bytes": list(vocabulary.utf8(token))}

        def describe(shown: Shown) -> TokenLogprob:
            own = fields(shown.token.id, shown.token.logprob)
            if shown.is_cut:  # of a character in several tokens, the last has the whole text and only its own bytes
                cut_off = len(shown.token.own_text.encode()) - len(shown.text.encode())
                own |= {"token": shown.text, "bytes": own["bytes"][:-cut_off]}
            return TokenLogprob(**own, top_logprobs=[Rival(**fields(*top)) for top in shown.token.top])

        # The end token is no part of the content.
        shown = (each for one in generated for each in one.shown if each.token.ending != "end token")
        return ChatLogprobs(content=list(map(describe, shown)))


def _finish_reason(done: Done) -> replies.FinishReason | Literal["tool_calls"]:
    return "tool_calls" if done.finish_reason == "stop" and done.has_calls else done.finish_reason
