"""The /sessions routes."""

import asyncio
import json
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Query
from pydantic import BaseModel, Field

from kvkeep.engine.request import TurnRequest
from kvkeep.text.stream import LOOK_BACK
from kvkeep_server.api.bodies import CacheReply, Spec, Strict, Usage
from kvkeep_server.api.reading import SESSION_ID, Caller, JsonRoute, PlainCaller, PolicyCaller, SessionId
from kvkeep_server.api.sending import whole
from kvkeep_server.sessions.directory import unknown_session
from kvkeep_server.store.base import Head, Key

router = APIRouter(prefix="/sessions", route_class=JsonRoute)
TOKENS_A_PAGE = 8192


class LastTurn(Usage):
    finish_reason: Literal["stop", "length", "aborted"]
    aborted: bool
    start: int = Field(description="The position of its first token.")


class SessionReply(BaseModel):
    session_id: str
    cache: CacheReply
    kept: list[tuple[int, int]] = Field(description="The [start, end) ranges that all heads hold.")
    last_turn: LastTurn | None
    busy: bool = Field(description="A turn is running on this server. The other fields are from before it.")


class SessionPage(BaseModel):
    sessions: list[SessionReply]
    next: str | None = Field(description="The `after` of the next page, if there is one.")


class Deleted(BaseModel):
    session_id: str
    deleted: Literal[True] = True


class TokensReply(BaseModel):
    start: int
    token_ids: list[int]
    pieces: list[str]


class ForkBody(Strict):
    session_id: SessionId = Field(description="The copy's name.")
    policy: Spec = None


async def _key(caller: PlainCaller, session_id: Annotated[str, Path(pattern=SESSION_ID)]) -> Key:
    return Key(caller.owner, session_id)


Named = Annotated[Key, Depends(_key)]


def _view(caller: Caller, session_id: str, head: Head) -> SessionReply:
    summary, record = json.loads(head.summary), caller.service.memory.named.get(Key(caller.owner, session_id))
    state, busy = summary["state"], record is not None and record.holder is not None
    return SessionReply(
        session_id=session_id, cache=CacheReply(**state), kept=state["kept"], last_turn=summary["last_turn"], busy=busy
    )


@router.get("")
async def list_sessions(
    caller: PlainCaller,
    after: Annotated[str | None, Query(pattern=SESSION_ID)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> SessionPage:
    """This API key's sessions, by id."""
    archive = caller.service.archive
    page = await archive.call(archive.store.page, caller.owner, after or "", limit + 1)
    sessions = [_view(caller, *found) for found in page[:limit]]
    return SessionPage(sessions=sessions, next=sessions[-1].session_id if len(page) > limit else None)


@router.get("/{session_id}")
async def get_session(key: Named, caller: PlainCaller) -> SessionReply:
    service = caller.service
    running = await service.directory.settled(key)
    if head := await service.archive.call(service.archive.store.head, key):
        return _view(caller, key.session_id, head)
    if running and (policy := running.session.log.policy):
        empty = CacheReply(policy=policy.spec(), position=0, entries=0, evicted=0, bytes=0)
        return SessionReply(session_id=key.session_id, cache=empty, kept=[], last_turn=None, busy=True)
    raise unknown_session(key)


@router.delete("/{session_id}")
async def delete_session(key: Named, caller: PlainCaller) -> Deleted:
    """Forget a session. A turn that is running ends with an error."""
    await asyncio.shield(caller.service.directory.delete(key))
    return Deleted(session_id=key.session_id)


@router.get("/{session_id}/tokens")
async def get_tokens(
    key: Named,
    caller: PlainCaller,
    start: Annotated[int, Query(ge=0)] = 0,
    end: Annotated[int | None, Query(ge=0)] = None,
) -> TokensReply:
    """The session's stream from `start` to `end`: 8,192 tokens at most."""
    stop = start + TOKENS_A_PAGE if end is None else min(end, start + TOKENS_A_PAGE)
    async with caller.service.directory.hold(key) as record:
        if not record.head:
            raise unknown_session(key)
        stream = record.session.log.tokens
        tokens, before = stream[start:stop].tolist(), stream[max(0, start - LOOK_BACK) : start]
    pieces = await asyncio.to_thread(caller.service.model.tokenizer.pieces, tokens, before)
    return TokensReply(start=start, token_ids=tokens, pieces=pieces)


@router.post("/{session_id}/fork")
async def fork_session(key: Named, body: ForkBody, caller: PolicyCaller) -> SessionReply:
    """Copy a session, to try another policy on the same history."""
    service, fork = caller.service, Key(caller.owner, body.session_id)
    await asyncio.shield(service.directory.copy(key, fork))
    if caller.names_policy(body.policy):
        try:
            await whole(
                caller.request, service.start(fork, lambda copy: TurnRequest([], caller.policy(body.policy, copy)))
            )
        except Exception:
            await service.directory.delete(fork)
            raise
    return await get_session(fork, caller)
