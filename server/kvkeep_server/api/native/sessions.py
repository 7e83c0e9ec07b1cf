"""The routes that list, describe, fork and delete sessions."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from kvkeep.session.fields import SpecField, Strict
from kvkeep.session.heads import HeadsReply
from kvkeep.session.requests import Generate
from kvkeep_server.api.caller import SESSION_ID, JsonRoute, KeyInPath, PlainCaller, PolicyCaller, SessionId
from kvkeep_server.api.delivery import whole
from kvkeep_server.sessions.listing import SessionPage, SessionReply
from kvkeep_server.store.base import Key

router = APIRouter(prefix="/sessions", route_class=JsonRoute)


class Deleted(BaseModel):
    session_id: str
    deleted: Literal[True] = True


class ForkBody(Strict):
    session_id: SessionId = Field(description="The copy's name.")
    policy: SpecField = None


@router.get("")
async def list_sessions(
    caller: PlainCaller,
    after: Annotated[str | None, Query(pattern=SESSION_ID)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    chats: Annotated[bool, Query(description="List the chats of the /v1 routes too.")] = False,
) -> SessionPage:
    """List this API key's sessions, ordered by id."""
    return await caller.service.listing.page(caller.owner, after or "", limit, chats)


@router.get("/{session_id}")
async def get_session(key: KeyInPath, caller: PlainCaller) -> SessionReply:
    return await caller.service.listing.describe(key)


@router.get("/{session_id}/heads", response_model=HeadsReply)
async def get_heads(key: KeyInPath, caller: PlainCaller) -> Response:
    """List what the session's cache holds in each layer and K/V head."""
    heads = await caller.run(caller.service.operations.heads, key)
    listing = await asyncio.to_thread(heads.model_dump_json)  # it can be megabytes
    return Response(listing, media_type="application/json")


@router.delete("/{session_id}")
async def delete_session(key: KeyInPath, caller: PlainCaller) -> Deleted:
    """Forget a session, or a chat with all its branches. A turn that is running ends with an error."""
    await asyncio.shield(caller.service.by_id.delete(key))
    return Deleted(session_id=key.session_id)


@router.post("/{session_id}/fork")
async def fork_session(key: KeyInPath, body: ForkBody, caller: PolicyCaller) -> SessionReply:
    """Copy a session, to try another policy on the same history."""
    service, fork = caller.service, Key(caller.owner, body.session_id)
    await asyncio.shield(service.by_id.fork(key, fork))
    if policies := caller.policies(body.policy):
        try:
            await whole(caller.generate(fork, Generate(policies=policies)))
        except Exception:
            await service.directory.delete(fork)
            raise
    return await get_session(fork, caller)
