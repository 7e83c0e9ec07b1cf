"""POST /score."""

from fastapi import APIRouter
from pydantic import Field

from kvkeep.session.fields import PromptField, SpecField, Strict
from kvkeep.session.requests import Generate
from kvkeep.session.results import ScoreReply
from kvkeep_server.api.caller import JsonRoute, PolicyCaller, SessionId
from kvkeep_server.store.base import Key

router = APIRouter(route_class=JsonRoute)


class ScoreBody(Strict):
    prompt: PromptField
    policy: SpecField = None
    session_id: SessionId | None = Field(None, description="Score the text as what follows this session's stream.")


@router.post("/score")
async def score(body: ScoreBody, caller: PolicyCaller) -> ScoreReply:
    """How well the model predicts a text under a policy. Nothing is kept, and no session changes."""
    key = Key(caller.owner, body.session_id) if body.session_id else None
    request = Generate(body.prompt, policies=caller.policies(body.policy))
    return await caller.run(caller.service.operations.score, key, request)
