"""POST /score."""

from fastapi import APIRouter
from pydantic import Field

from kvkeep.conversation.fields import PromptField, SpecField, Strict
from kvkeep.conversation.requests import Score
from kvkeep.conversation.results import ScoreReply
from kvkeep_server.api.reading import JsonRoute, PolicyCaller, SessionId
from kvkeep_server.api.sending import whole
from kvkeep_server.sessions.job import OneOff
from kvkeep_server.store.base import Key

router = APIRouter(route_class=JsonRoute)


class ScoreBody(Strict):
    prompt: PromptField
    policy: SpecField = None
    session_id: SessionId | None = Field(None, description="Score the text as what follows this session's stream.")


@router.post("/score")
async def score(body: ScoreBody, caller: PolicyCaller) -> ScoreReply:
    """How well the model predicts a text under a policy. Nothing is kept, and no session changes."""
    key = Key(caller.owner, body.session_id) if body.session_id else OneOff(caller.owner)
    job = caller.service.start(key, Score(body.prompt, caller.policies(body.policy)), caller.size)
    await whole(caller.request, job)
    return job.planned.score()
