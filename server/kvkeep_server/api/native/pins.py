"""The routes that pin text which a session has already, and let a pin go."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import Field

from kvkeep.conversation.fields import SkimField, Strict
from kvkeep.conversation.requests import Pin, Unpin
from kvkeep_server.api.native.sessions import SessionReply, get_session
from kvkeep_server.api.reading import JsonRoute, KeyInPath, PlainCaller
from kvkeep_server.api.sending import whole

router = APIRouter(prefix="/sessions", route_class=JsonRoute)


class PinBody(Strict):
    start: int = Field(ge=0, description="A position in the message to pin.")
    end: int | None = Field(None, ge=0, description="With it, just the positions from `start` to here are pinned.")
    skim: SkimField = None


@router.post("/{session_id}/pins")
async def add_pin(key: KeyInPath, body: PinBody, caller: PlainCaller) -> SessionReply:
    """Never evict this text. If some of it has been evicted, the session is rebuilt to bring it back."""
    await whole(caller.request, caller.service.start(key, Pin(body.start, body.end, body.skim)))
    return await get_session(key, caller)


@router.delete("/{session_id}/pins/{start}")
async def remove_pin(key: KeyInPath, start: Annotated[int, Path(ge=0)], caller: PlainCaller) -> SessionReply:
    """Let go of the pin that begins at this position."""
    await whole(caller.request, caller.service.start(key, Unpin(start)))
    return await get_session(key, caller)
