"""The ASGI application."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer

from kvkeep.models.load import Model
from kvkeep_server.api.anthropic import routes as anthropic
from kvkeep_server.api.native import generate, pins, score, search, sessions, status, tokenize, transcripts
from kvkeep_server.api.native.pages import add_pages
from kvkeep_server.api.openai import chat, completions, embeddings, models
from kvkeep_server.api.openai.responses import routes as responses
from kvkeep_server.errors import ErrorReply, handle_errors
from kvkeep_server.gate import Gate
from kvkeep_server.logs.redaction import own_strings
from kvkeep_server.service import Service
from kvkeep_server.settings import Settings

ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}}


def create_app(settings: Settings, model: Model | None = None, processes: int = 1) -> FastAPI:
    service = Service(settings, model, processes)
    app = FastAPI(
        title="kvkeep",
        version=version("kvkeep"),
        lifespan=lambda _: service.running(),
        redoc_url=None,
        responses=ERRORS,
        # The gate checks the key. This only lets /docs ask for one.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else [],
    )
    app.state.service = service
    native = generate, pins, score, search, sessions, transcripts, tokenize
    routers = [each.router for each in (*native, chat, completions, responses, embeddings, anthropic, models, status)]
    for router in routers:
        app.include_router(router)
    add_pages(app)
    handle_errors(app)
    app.add_middleware(Gate, service=service, routes=[route.path for router in routers for route in router.routes])
    own_strings()  # now, so that the first error does not wait for it
    if settings.allow_origin:  # outside the gate, since a browser sends no key with its preflight request
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["X-Request-ID", "Retry-After", "X-Should-Retry"],
        )
    return app
