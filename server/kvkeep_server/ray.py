"""Runs the server on Ray Serve: `serve run kvkeep_server.ray:build store=redis://HOST replicas=2`."""

import contextlib
from typing import Any

from fastapi import FastAPI
from prometheus_client import start_http_server
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve.config import RequestRouterConfig

from kvkeep.errors import InputError
from kvkeep_server.logs.formats import configure_logs
from kvkeep_server.process import freeze_heap, tune_process
from kvkeep_server.settings import Settings, read_settings

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class _Arguments(BaseModel):
    """The deployment's own arguments. Any other argument is passed on as a server setting."""

    model_config = ConfigDict(extra="allow")

    replicas: int = Field(2, ge=1)
    gpus: float = Field(0, ge=0)
    metrics_port: int | None = Field(None, ge=1, le=65535)


def build(args: dict[str, Any]) -> Any:
    arguments = _Arguments(**args)
    settings = read_settings(Settings, arguments.model_extra or {})
    if "://" not in settings.store_location:
        raise InputError("replicas need a store that they share: pass store=redis://HOST", "store")
    settings = settings.model_copy(update={"threads": settings.threads or 2})
    ports = range(arguments.metrics_port, arguments.metrics_port + arguments.replicas) if arguments.metrics_port else ()

    def make_app() -> FastAPI:
        return _replica_app(settings, list(ports), arguments.replicas)

    @serve.ingress(make_app)
    class Replica:
        def check_health(self) -> None:
            """Raise if the engine has stalled, so that Ray replaces this replica."""
            if self.app.state.service.engine.stalled_seconds() > settings.stall_seconds:  # type: ignore[attr-defined]
                raise RuntimeError("the engine has stalled")

    return serve.deployment(
        Replica,
        name="kvkeep",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": arguments.gpus},
        # With Ray's defaults, a busy replica's requests would go to another replica, which lacks the session's cache.
        # So the limit is high and there is no fallback, and kvkeep's own queue refuses requests under overload.
        max_ongoing_requests=4 * (settings.max_running + settings.max_queue),
        request_router_config=RequestRouterConfig(
            request_router_class=ROUTER, request_router_kwargs={"num_fallback_replicas": 0}
        ),
        graceful_shutdown_timeout_s=settings.drain_seconds + 15,
    ).bind()


def _replica_app(settings: Settings, metrics_ports: list[int], replicas: int) -> FastAPI:
    from kvkeep_server.app import create_app

    tune_process()
    configure_logs(settings, own_only=True)
    app = create_app(settings, processes=replicas)
    freeze_heap()
    # Each replica serves metrics on its own port. Through Ray's proxy, each scrape could reach a different replica.
    for port in metrics_ports:
        with contextlib.suppress(OSError):  # another replica on this machine has taken the port
            start_http_server(port, settings.host, app.state.service.metrics.registry)
            break
    return app
