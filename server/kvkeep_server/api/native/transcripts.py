"""The routes that read a session's tokens and messages, and that rewind, export and import a session."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field

from kvkeep.session.fields import Strict
from kvkeep.session.results import TranscriptMessage
from kvkeep.session.saving.file import decode_file, encode_file
from kvkeep.text.stream import LOOK_BACK
from kvkeep_server import limits
from kvkeep_server.api.caller import JsonRoute, KeyInPath, PlainCaller
from kvkeep_server.json_limits import parse_json
from kvkeep_server.sessions.listing import SessionReply

router = APIRouter(prefix="/sessions", route_class=JsonRoute)
TOKENS_A_PAGE = 8192
FILE = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class TokensReply(BaseModel):
    start: int
    token_ids: list[int]
    pieces: list[str]


class MessagePage(BaseModel):
    messages: list[TranscriptMessage]
    next: int | None = Field(description="The `after` of the next page, if there is one.")


class RewindBody(Strict):
    position: int | None = Field(None, ge=0, description="The number of tokens to keep.")
    messages: int | None = Field(None, ge=0, description="Or the number of messages to keep.")


@router.get("/{session_id}/tokens")
async def get_tokens(
    key: KeyInPath,
    caller: PlainCaller,
    start: Annotated[int, Query(ge=0)] = 0,
    end: Annotated[int | None, Query(ge=0)] = None,
) -> TokensReply:
    """The session's stream from `start` to `end`: 8,192 tokens at most."""
    state = await caller.service.by_id.read(key)
    stop = min(start + TOKENS_A_PAGE, state.position if end is None else min(end, state.position))
    tokens, before = state.log.tokens[start:stop].tolist(), state.log.tokens[max(0, start - LOOK_BACK) : start]
    pieces = await asyncio.to_thread(caller.service.model.tokenizer.pieces, tokens, before)
    return TokensReply(start=start, token_ids=tokens, pieces=pieces)


@router.get("/{session_id}/messages")
async def get_messages(
    key: KeyInPath,
    caller: PlainCaller,
    after: Annotated[int, Query(ge=0, description="The number of messages to skip.")] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> MessagePage:
    """The session's transcript, oldest first, evicted messages included."""
    state, stop = await caller.service.by_id.read(key), after + limit
    return MessagePage(messages=state.messages(after, stop), next=stop if stop < len(state.transcript) else None)


@router.post("/{session_id}/rewind")
async def rewind_session(key: KeyInPath, body: RewindBody, caller: PlainCaller) -> SessionReply:
    """Cut a session back to an earlier position or message. It is then as it was at that point."""
    await caller.run(caller.service.operations.rewind, key, body.position, body.messages)
    return await caller.service.listing.describe(key)


@router.get("/{session_id}/export", response_class=Response, responses={200: FILE})
async def export_session(key: KeyInPath, caller: PlainCaller) -> Response:
    """The session as a file, which PUT and the library's `open` take. It has the log, and no K/V."""
    state = await caller.service.by_id.read(key)
    data = await asyncio.to_thread(encode_file, caller.service.toolkit, state)
    headers = {"Content-Disposition": f'attachment; filename="{key.session_id}.kvkeep"'}
    return Response(data, headers=headers, media_type="application/octet-stream")


async def import_session(key: KeyInPath, caller: PlainCaller, request: Request) -> SessionReply:
    """Make a new session from an exported file. Its first turn reads the log again."""
    service = caller.service
    remedy = "open it with the library, and rewind it to a shorter one"
    async with service.bodies.read(request, limits.FILE_BYTES, remedy) as data:
        parse = partial(parse_json, param="file", most_values=limits.FILE_VALUES)
        state = await service.threads.run_on_text(len(data), partial(decode_file, service.toolkit, data, parse))
    await asyncio.shield(service.directory.create(key, state))
    return await caller.service.listing.describe(key)


# Its body is not JSON, and has a limit of its own.
router.add_api_route(
    "/{session_id}", import_session, methods=["PUT"], route_class_override=APIRoute, openapi_extra={"requestBody": FILE}
)
