"""POST /sessions/{id}/search."""

from fastapi import APIRouter
from pydantic import Field

from kvkeep.session.fields import Strict
from kvkeep.session.search import SearchReply
from kvkeep_server import limits
from kvkeep_server.api.caller import JsonRoute, KeyInPath, PlainCaller

router = APIRouter(prefix="/sessions", route_class=JsonRoute)


class SearchBody(Strict):
    query: str = Field(min_length=1, max_length=limits.QUERY_CHARACTERS)


@router.post("/{session_id}/search")
async def search_session(key: KeyInPath, body: SearchBody, caller: PlainCaller) -> SearchReply:
    """The passages that recall would consider for this query, and why. It changes nothing."""
    return await caller.run(caller.service.operations.search, key, body.query)
