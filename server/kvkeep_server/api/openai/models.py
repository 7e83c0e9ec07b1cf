"""GET /v1/models. A model's name can carry a policy, so that a chat app's model picker switches policies."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from kvkeep.errors import InputError
from kvkeep_server.api.caller import PlainCaller
from kvkeep_server.errors import ApiError
from kvkeep_server.service import Service

router = APIRouter(prefix="/v1")
STARTED = int(time.time())
LISTED_POLICIES = (
    "sink:window=256",
    "sink:window=256,recall=96",
    "fade:budget=256",
    "fade:budget=1024,recall=256",
    "full",
)


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(description="When the server started.")
    owned_by: str = "kvkeep"
    context_length: int = Field(description="The model's context. Only under `full` does it limit a chat's length.")
    max_model_len: int = Field(description="vLLM's name for context_length.")
    budget: int = Field(description="The most entries that the cache holds under this entry's policy.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


@router.get("/models")
async def list_models(caller: PlainCaller) -> ModelList:
    """List the served model, and then the same model under a few policies, as NAME@SPEC."""
    service, name = caller.service, caller.service.model.name
    cards = (_card(service, each) for each in (name, *(f"{name}@{spec}" for spec in LISTED_POLICIES)))
    return ModelList(data=list(filter(None, cards)))


@router.get("/models/{model:path}")
async def get_model(model: str, caller: PlainCaller) -> ModelCard:
    if card := _card(caller.service, model):
        return card
    problem = f"there is no model {model!r:.80}; this server has {caller.service.model.name}"
    raise ApiError(404, "model_not_found", problem, "model")


def _card(service: Service, id: str) -> ModelCard | None:
    """Describe NAME or NAME@SPEC. Returns None for another name, or a policy that cannot be used."""
    name, context = service.model.name, service.model.shape.context
    if id != name and not id.startswith(f"{name}@"):
        return None
    try:
        policy = service.toolkit.choose_policy([] if id == name else [id.removeprefix(f"{name}@")])
    except InputError:
        return None
    budget = policy.limit or context
    return ModelCard(id=id, created=STARTED, context_length=context, max_model_len=context, budget=budget)
