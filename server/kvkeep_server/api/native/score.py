"""POST /score."""

import math

from fastapi import APIRouter
from pydantic import BaseModel, Field

from kvkeep.engine.request import TurnRequest
from kvkeep.engine.scoring import Scorer
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from kvkeep_server.api.bodies import CacheReply, Spec, Strict
from kvkeep_server.api.reading import JsonRoute, PolicyCaller, Prompt
from kvkeep_server.api.sending import whole

router = APIRouter(route_class=JsonRoute)


class ScoreBody(Strict):
    prompt: Prompt
    policy: Spec = None


class ScoreReply(BaseModel):
    loss: float = Field(description="In nats a token.")
    perplexity: float
    logprobs: list[float] = Field(description="One for each token after the first.")
    cache: CacheReply


@router.post("/score")
async def score(body: ScoreBody, caller: PolicyCaller) -> ScoreReply:
    """How well the model predicts a text under a policy. Nothing is kept."""

    def prepare(session: Session) -> TurnRequest:
        policy = caller.policy(body.policy, session)
        if policy.recall_tokens and caller.names_policy(body.policy):
            raise InputError("/score reads one text and has no turns to recall for; leave recall out", "policy")
        tokens = caller.tokens(body.prompt, opening=True)
        if len(tokens) < 2:
            raise InputError(f"prompt has {len(tokens)} tokens; send at least 2, as the first is not scored", "prompt")
        policy = policy.model_copy(update={"recall": 0}) if policy.recall_tokens else policy
        return TurnRequest(tokens, policy, observer=Scorer(tokens))

    job = caller.service.start(None, prepare, caller.size)
    await whole(caller.request, job)
    scorer = job.turn.request.observer
    assert isinstance(scorer, Scorer)
    loss = scorer.loss
    return ScoreReply(
        loss=loss, perplexity=math.exp(min(loss, 700)), logprobs=scorer.logprobs, cache=CacheReply.of(job)
    )
