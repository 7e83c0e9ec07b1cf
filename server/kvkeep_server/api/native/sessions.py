"""The routes that list, describe, fork and delete sessions."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from kvkeep.conversation.fields import SpecField, Strict
from kvkeep.conversation.heads import HeadsReply
from kvkeep.conversation.requests import Generate, ListHeads
from kvkeep.conversation.results import CacheReply, LastTurn
from kvkeep.conversation.saving.records import Summary, summarise
from kvkeep_server.api.reading import SESSION_ID, Caller, JsonRoute, KeyInPath, PlainCaller, PolicyCaller, SessionId
from kvkeep_server.api.sending import whole
from kvkeep_server.sessions.chat_ids import chat_of
from kvkeep_server.sessions.directory import unknown_session
from kvkeep_server.sessions.record import Record
from kvkeep_server.store.base import Head, Key

router = APIRouter(prefix="/sessions", route_class=JsonRoute)


class SessionReply(BaseModel):
    session_id: str
    cache: CacheReply
    kept: list[tuple[int, int]] = Field(description="The [start, end) ranges that all heads hold.")
    last_turn: LastTurn | None
    busy: bool = Field(description="A turn is running on this server. The other fields are from before it.")


class ListedSession(SessionReply):
    created: float = Field(description="In seconds since 1970.")
    updated: float = Field(description="The time of its last turn.")
    chat: bool = Field(description="A /v1 route made it.")
    stored: bool = Field(description="It is in the store, and so survives a restart.")


class SessionPage(BaseModel):
    sessions: list[ListedSession]
    next: str | None = Field(description="The `after` of the next page, if there is one.")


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
    """This API key's sessions, by id."""
    archive, after, found = caller.service.archive, after or "", dict[str, Head | Record]()
    if chats:
        found |= {each.key.session_id: each for each in caller.service.chats.unstored(caller.owner) if each.key}
    for kind in {False, chats}:
        found.update(await archive.call(archive.store.page, caller.owner, after, limit + 1, kind))
    names = sorted(name for name in found if name > after)
    page = [_listed(caller, name, found[name]) for name in names[:limit]]
    return SessionPage(sessions=page, next=page[-1].session_id if len(names) > limit else None)


@router.get("/{session_id}")
async def get_session(key: KeyInPath, caller: PlainCaller) -> SessionReply:
    service, session_id = caller.service, key.session_id
    if isinstance(found := await service.chats.resolve(key), Record):
        return _describe(caller, session_id, found)
    running, record = await service.directory.running(found), service.memory.named.get(found)
    if record and record.is_remembered and (record.has_unsaved_turns or not record.head):
        return _describe(caller, session_id, record)
    if head := await service.archive.call(service.archive.store.head, found):
        return _describe(caller, session_id, head)
    if running and running.session.log.policy:
        return _describe(caller, session_id, running)
    raise unknown_session(key)


@router.get("/{session_id}/heads", response_model=HeadsReply)
async def get_heads(key: KeyInPath, caller: PlainCaller) -> Response:
    """What each layer and K/V head of the session's cache holds."""
    await whole(caller.request, job := caller.service.start(key, ListHeads()))
    listing = await asyncio.to_thread(lambda: job.planned.heads().model_dump_json())  # it can be megabytes
    return Response(listing, media_type="application/json")


@router.delete("/{session_id}")
async def delete_session(key: KeyInPath, caller: PlainCaller) -> Deleted:
    """Forget a session, or a chat with all its branches. A turn that is running ends with an error."""
    await asyncio.shield(caller.service.chats.delete(key))
    return Deleted(session_id=key.session_id)


@router.post("/{session_id}/fork")
async def fork_session(key: KeyInPath, body: ForkBody, caller: PolicyCaller) -> SessionReply:
    """Copy a session, to try another policy on the same history."""
    service, fork = caller.service, Key(caller.owner, body.session_id)
    await asyncio.shield(service.fork(key, fork))
    if policies := caller.policies(body.policy):
        try:
            await whole(caller.request, service.start(fork, Generate(policies=policies)))
        except Exception:
            await service.directory.delete(fork)
            raise
    return await get_session(fork, caller)


def _describe(caller: Caller, session_id: str, source: Head | Record) -> SessionReply:
    toolkit, named, key = caller.service.toolkit, caller.service.memory.named, Key(caller.owner, session_id)
    record = named.get(key) or named.get(chat_of(key) or key)
    if isinstance(source, Head):
        summary = Summary.model_validate_json(source.summary)
    else:
        summary = summarise(toolkit, source.conversation.state)
    if summary.state:
        ranges = {"pins": summary.state.pins or None, "question": summary.state.question or None}
        cache, kept = CacheReply(**dict(summary.state) | ranges), summary.state.kept
    else:  # its first turn is running, or it was rewound to its start
        policy = (record and record.session.log.policy) or toolkit.resolved_default
        cache, kept = CacheReply(policy=policy.spec(), position=0, entries=0, evicted=0, bytes=0), []
    busy = record is not None and record.holder is not None
    return SessionReply(session_id=session_id, cache=cache, kept=kept, last_turn=summary.last_turn, busy=busy)


def _listed(caller: Caller, session_id: str, source: Head | Record) -> ListedSession:
    if source.chat_key and source.chat_key.startswith("="):
        session_id = source.chat_key[1:]
    return ListedSession(
        **dict(_describe(caller, session_id, source)),
        created=round(source.created, 3),
        updated=round(source.updated, 3),
        chat=source.chat_key is not None,
        stored=isinstance(source, Head),
    )
