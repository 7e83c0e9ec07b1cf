"""POST /generate."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from pydantic import Field

from kvkeep.conversation.fields import GenerateFields, SpecField
from kvkeep.conversation.results import Reply
from kvkeep.errors import InputError
from kvkeep_server.api.reading import SESSION_ID, JsonRoute, PolicyCaller, SessionId
from kvkeep_server.api.sending import STREAMS, EventStream, whole
from kvkeep_server.sessions.job import Job, OneOff
from kvkeep_server.store.base import Key

router = APIRouter(route_class=JsonRoute)


class GenerateBody(GenerateFields):
    session_id: SessionId | None = Field(None, description="Created on first use. Without it nothing is kept.")
    policy: SpecField = None
    stream: bool = False


class GenerateReply(Reply):
    session_id: str | None


@router.post("/generate", response_model=GenerateReply, responses=STREAMS)
async def generate(
    body: GenerateBody,
    caller: PolicyCaller,
    named: Annotated[str | None, Header(alias="X-Session-ID", pattern=SESSION_ID)] = None,
) -> GenerateReply | Response:
    """One turn: read a prompt into a session's cache under a policy, and generate."""
    if named and body.session_id and named != body.session_id:
        raise InputError("session_id and the header X-Session-ID differ; send one of them", "session_id")
    session_id = body.session_id or named
    key = Key(caller.owner, session_id) if session_id else OneOff(caller.owner)
    request = body.request(caller.policies(body.policy), caller.service.model.generation_config)
    job = caller.service.start(key, request, caller.size)
    if body.stream:
        return await EventStream.start(caller.request, job, _events(job, body.logprobs))
    await whole(caller.request, job)
    return _reply(job, body.logprobs)


def _reply(job: Job, logprobs: bool) -> GenerateReply:
    return GenerateReply(**dict(job.planned.reply(job.arrived_at, logprobs)), session_id=job.session_id)


async def _events(job: Job, logprobs: bool) -> AsyncIterator[dict[str, Any]]:
    async for token in job.tokens():
        yield job.planned.delta(token, logprobs).model_dump()
    # The last event repeats no text or token, so that a client can simply join all events.
    emptied: dict[str, Any] = {"text": "", "token_ids": []} | ({"logprobs": []} if logprobs else {})
    yield _reply(job, False).model_dump() | emptied | {"done": True}
