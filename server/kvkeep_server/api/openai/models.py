"""GET /v1/models."""

import time
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from kvkeep_server.api.reading import PlainCaller
from kvkeep_server.errors import ApiError

router = APIRouter(prefix="/v1")
STARTED = int(time.time())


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
    """The one model that is served."""
    return ModelList(data=[ModelCard(id=caller.service.model.name, created=STARTED)])


@router.get("/models/{model:path}")
async def get_model(model: str, caller: PlainCaller) -> ModelCard:
    if model != (name := caller.service.model.name):
        raise ApiError(404, "model_not_found", f"there is no model {model!r:.80}; this server has {name}", "model")
    return ModelCard(id=name, created=STARTED)
