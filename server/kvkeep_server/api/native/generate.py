"""POST /generate."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, Field

from kvkeep.conversation.recall.question import find_question
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from kvkeep.policies.base import DEFAULT_FIRST
from kvkeep_server import limits
from kvkeep_server.api.bodies import CacheReply, SamplingFields, Spec, Timing, Usage
from kvkeep_server.api.messages import Messages, Prompter, opening_policy, read_messages
from kvkeep_server.api.reading import SESSION_ID, Caller, JsonRoute, PolicyCaller, Prompt, SessionId
from kvkeep_server.api.sending import EventStream, whole
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.job import Job
from kvkeep_server.store.base import Key

router = APIRouter(route_class=JsonRoute)


class GenerateBody(SamplingFields):
    prompt: Prompt = Field("", description="Text or token ids; in a session, only what is new.")
    messages: Messages | None = Field(None, description="In place of `prompt`: a chat's new messages.")
    session_id: SessionId | None = Field(None, description="Created on first use. Without it nothing is kept.")
    policy: Spec = None
    rebuild: bool = Field(False, description="First read the session's whole stream again under this policy.")
    expect_position: int | None = Field(None, ge=0, description="409 unless the session holds this many tokens.")
    max_tokens: int = Field(128, ge=0, description="0 reads the prompt and generates nothing.")
    logprobs: bool = False
    stream: bool = False


class GenerateReply(BaseModel):
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    session_id: str | None
    usage: Usage
    cache: CacheReply
    timing: Timing
    logprobs: list[float] | None = Field(None, exclude_if=lambda value: value is None)


@router.post("/generate", response_model=GenerateReply, responses={200: {"content": {"text/event-stream": {}}}})
async def generate(
    body: GenerateBody,
    caller: PolicyCaller,
    named: Annotated[str | None, Header(alias="X-Session-ID", pattern=SESSION_ID)] = None,
) -> GenerateReply | Response:
    """One turn: read a prompt into a session's cache under a policy, and generate."""
    if named and body.session_id and named != body.session_id:
        raise InputError("session_id and the header X-Session-ID differ; send one of them", "session_id")
    if body.messages is not None and "prompt" in body.model_fields_set:
        raise InputError("the request has both prompt and messages; send one of them", "messages")
    limits.check_limit("max_tokens", body.max_tokens, limits.MAX_TOKENS, "tokens", "go on in another turn")
    session_id = body.session_id or named
    key = Key(caller.owner, session_id) if session_id else None
    job = caller.service.start(key, lambda session: _prepare(body, caller, session), caller.size)
    if body.stream:
        return await EventStream.start(caller.request, job, _events(job, body.logprobs))
    await whole(caller.request, job)
    return _reply(job, body.logprobs)


def _prepare(body: GenerateBody, caller: Caller, session: Session) -> TurnRequest:
    position = len(session.log.tokens)
    if body.expect_position not in (None, position):
        problem = f"the session holds {position} tokens, not {body.expect_position}"
        raise ApiError(409, "wrong_position", f"{problem}; GET it to see its last turn", "expect_position")
    prompter, stop, first, question = Prompter.of(caller), body.stops(), DEFAULT_FIRST, None
    if body.messages is None:
        policy = caller.policy(body.policy, session)
        prompt = caller.tokens(body.prompt, opening=not position)
    else:
        messages = read_messages(body.messages)
        rendered = prompter.render(messages, session.log.tokens[-1] if position else None)
        policy = (
            caller.policy(body.policy, session) if position else opening_policy(caller, body.policy, messages, rendered)
        )
        prompt, first = rendered.tokens, rendered.first
        question = find_question(prompter.vocabulary, messages, rendered, policy)
    request = TurnRequest(
        prompt,
        policy,
        first=first,
        stop=stop,
        rebuild=body.rebuild,
        max_tokens=body.max_tokens,
        sampling=body.sampling(),
        ignore_eos=body.ignore_eos,
        logprobs=body.logprobs,
    )
    return prompter.recaller.add_recall(session, request, question)


def _reply(job: Job, logprobs: bool) -> GenerateReply:
    tokens = job.turn.tokens
    return GenerateReply(
        text=job.turn.text,
        token_ids=[token.id for token in tokens],
        finish_reason="stop" if job.turn.outcome == "stop" else "length",
        session_id=job.session_id,
        usage=Usage(**job.usage()),
        cache=CacheReply.of(job),
        timing=Timing.of(job),
        logprobs=[token.logprob or 0.0 for token in tokens] if logprobs else None,
    )


async def _events(job: Job, logprobs: bool) -> AsyncIterator[dict[str, Any]]:
    async for token in job.tokens():
        event = {"text": token.text, "token_ids": [token.id], "entries": token.entries}
        yield event | {"logprobs": [token.logprob]} if logprobs else event
    # The last event repeats nothing, so that joining all events is right.
    emptied: dict[str, Any] = {"text": "", "token_ids": []} | ({"logprobs": []} if logprobs else {})
    yield _reply(job, False).model_dump() | emptied | {"done": True}
