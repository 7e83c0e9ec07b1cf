"""POST /score."""

from fastapi import APIRouter

from kvkeep.conversation.fields import PromptField, SpecField, Strict
from kvkeep.conversation.requests import Score
from kvkeep.conversation.results import ScoreReply
from kvkeep_server.api.reading import JsonRoute, PolicyCaller
from kvkeep_server.api.sending import whole

router = APIRouter(route_class=JsonRoute)


class ScoreBody(Strict):
    prompt: PromptField
    policy: SpecField = None


@router.post("/score")
async def score(body: ScoreBody, caller: PolicyCaller) -> ScoreReply:
    """How well the model predicts a text under a policy. Nothing is kept."""
    job = caller.service.start(None, Score(body.prompt, caller.policies(body.policy)), caller.size)
    await whole(caller.request, job)
    return job.planned.score()
