"""The routes that pin and unpin text that is already in a session."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import Field

from kvkeep.session.fields import SkimField, Strict
from kvkeep_server.api.caller import JsonRoute, KeyInPath, PlainCaller
from kvkeep_server.sessions.listing import SessionReply

router = APIRouter(prefix="/sessions", route_class=JsonRoute)


class PinBody(Strict):
    start: int = Field(ge=0, description="A position in the message to pin.")
    end: int | None = Field(None, ge=0, description="With it, just the positions from `start` to here are pinned.")
    skim: SkimField = None


@router.post("/{session_id}/pins")
async def add_pin(key: KeyInPath, body: PinBody, caller: PlainCaller) -> SessionReply:
    """Pin text so that it is never evicted. If some has been evicted, the session is rebuilt to bring it back."""
    await caller.run(caller.service.operations.pin, key, body.start, body.end, body.skim)
    return await caller.service.listing.describe(key)


@router.delete("/{session_id}/pins/{start}")
async def remove_pin(key: KeyInPath, start: Annotated[int, Path(ge=0)], caller: PlainCaller) -> SessionReply:
    """Remove the pin that begins at this position."""
    await caller.run(caller.service.operations.unpin, key, start)
    return await caller.service.listing.describe(key)
