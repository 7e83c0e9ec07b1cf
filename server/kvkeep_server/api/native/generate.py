"""POST /generate."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from pydantic import Field, model_validator

from kvkeep.errors import InputError, check_limit
from kvkeep.session.events import Event, Generated, Whole
from kvkeep.session.fields import GenerateFields, SpecField
from kvkeep.session.results import Reply
from kvkeep_server import limits
from kvkeep_server.api.caller import SESSION_ID, JsonRoute, PolicyCaller, SessionId
from kvkeep_server.api.delivery import STREAMS, EventStream, whole
from kvkeep_server.store.base import Key
from kvkeep_server.turns.job import Job

router = APIRouter(route_class=JsonRoute)


class GenerateBody(GenerateFields):
    session_id: SessionId | None = Field(None, description="Created on first use. Without it nothing is kept.")
    policy: SpecField = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _count_messages(cls, fields: Any) -> Any:
        """Refuse too many messages before they are validated, which would hold the GIL for long."""
        if type(fields) is dict and type(messages := fields.get("messages")) is list:
            check_limit("messages", len(messages), limits.MESSAGES, "new messages", "send them over several turns")
        return fields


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
    key = Key(caller.owner, session_id) if session_id else None
    request = await caller.convert(body.request, caller.policies(body.policy), caller.service.model.generation_config)
    job = caller.generate(key, request)
    if body.stream:
        return await EventStream.start(caller.request, job, _events(job, body.logprobs))
    return GenerateReply(**dict((await whole(job))[0].reply(body.logprobs)), session_id=session_id)


async def _events(job: Job, logprobs: bool) -> AsyncIterator[dict[str, Any]]:
    events = list[Event]()
    async for _, event in job.stream():
        events.append(event)
        if isinstance(event, Generated):
            yield event.delta(logprobs).model_dump()
    # The last event repeats no text or token, so that a client can simply join all events.
    reply = Whole.of(events).reply(False).model_dump()
    emptied: dict[str, Any] = {name: "" for name in ("text", "content", "reasoning_content") if name in reply}
    emptied |= {"token_ids": []} | ({"logprobs": []} if logprobs else {})
    yield reply | emptied | {"session_id": job.session_id, "done": True}
