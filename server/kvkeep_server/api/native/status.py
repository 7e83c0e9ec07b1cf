"""The routes that describe the server: /policies, /health and /metrics."""

import asyncio
import contextlib
import inspect
from importlib.metadata import version
from typing import Any, Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from kvkeep_server.api.caller import PlainCaller
from kvkeep_server.errors import ApiError
from kvkeep_server.store.base import StoreError

router = APIRouter()


class PolicyInfo(BaseModel):
    name: str
    description: str
    parameters: dict[str, Any] = Field(description="The JSON schema of its spec.")


class PolicyList(BaseModel):
    default: dict[str, Any] = Field(description="The server's policy, resolved.")
    policies: list[PolicyInfo]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str = version("kvkeep")
    model: str
    context: int
    thinks: bool = Field(description="Its chat template has marks for reasoning.")


@router.get("/policies")
async def list_policies(caller: PlainCaller) -> PolicyList:
    service = caller.service
    policies = [
        PolicyInfo(name=name, description=inspect.cleandoc(policy.__doc__ or ""), parameters=policy.model_json_schema())
        for name, policy in service.policies.classes.items()
    ]
    return PolicyList(default=service.toolkit.resolved_default.spec(), policies=policies)


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(caller: PlainCaller) -> Health:
    """200 while the server is ready and its engine makes progress, else 503."""
    service = caller.service
    if service.engine.stalled_seconds() > (limit := service.settings.stall_seconds):
        problem = f"the engine has not finished a step in {limit:g} seconds; restart the server"
        raise ApiError(503, "engine_stalled", problem, retry=True)
    return Health(model=service.model.name, context=service.model.shape.context, thinks=service.toolkit.thinks)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(caller: PlainCaller) -> Response:
    """Return the server's metrics, in Prometheus's text format."""
    # A slow or failed store must not hide the other metrics, so its last count will do.
    with contextlib.suppress(TimeoutError, StoreError):
        await asyncio.wait_for(caller.service.directory.count(), 0.1)
    return Response(generate_latest(caller.service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
