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


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


@router.get("/models")
async def list_models(caller: PlainCaller) -> ModelList:
    """The one model that is served, and then the same under a few policies."""
    service = caller.service
    names = [f"{service.model.name}@{spec}" for spec in LISTED_POLICIES if _is_usable(service, spec)]
    return ModelList(data=[ModelCard(id=name, created=STARTED) for name in (service.model.name, *names)])


@router.get("/models/{model:path}")
async def get_model(model: str, caller: PlainCaller) -> ModelCard:
    service, name = caller.service, caller.service.model.name
    if model != name and not (model.startswith(f"{name}@") and _is_usable(service, model.removeprefix(f"{name}@"))):
        raise ApiError(404, "model_not_found", f"there is no model {model!r:.80}; this server has {name}", "model")
    return ModelCard(id=model, created=STARTED)


def _is_usable(service: Service, spec: str) -> bool:
    try:
        service.toolkit.choose_policy([spec])
    except InputError:
        return False
    return True
