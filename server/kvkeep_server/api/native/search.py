"""POST /sessions/{id}/search."""

import asyncio

from fastapi import APIRouter
from pydantic import Field

from kvkeep.conversation.fields import Strict
from kvkeep.conversation.requests import Search
from kvkeep.conversation.searching import SearchReply
from kvkeep_server import limits
from kvkeep_server.api.reading import JsonRoute, KeyInPath, PlainCaller
from kvkeep_server.api.sending import whole

router = APIRouter(prefix="/sessions", route_class=JsonRoute)


class SearchBody(Strict):
    query: str = Field(min_length=1, max_length=limits.QUERY_CHARACTERS)


@router.post("/{session_id}/search")
async def search_session(key: KeyInPath, body: SearchBody, caller: PlainCaller) -> SearchReply:
    """The passages that recall would consider for this query, and why. It changes nothing."""
    await whole(caller.request, job := caller.service.start(key, Search(body.query)))
    return await asyncio.to_thread(job.planned.search)
