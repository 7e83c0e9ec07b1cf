"""Reading what all routes share: JSON bodies, the policy, the session's name and the prompt."""

import json
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Header, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import Field

from kvkeep.engine.request import resolve_policy
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from kvkeep.policies.base import DEFAULT_FIRST, Policy
from kvkeep.policies.registry import Spec
from kvkeep_server import limits
from kvkeep_server.errors import ApiError
from kvkeep_server.service import Service

SESSION_ID = r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"
SessionId = Annotated[str, Field(pattern=SESSION_ID)]
Prompt = str | Annotated[list[int], Field(fail_fast=True)]


class JsonRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        # FastAPI's own limit answers in plain text that names neither the limit nor the remedy.
        received, remedy = 0, "send a long prompt over several turns of a session"
        limits.check_limit("body", int(self.headers.get("content-length", 0)), limits.BODY_BYTES, "bytes", remedy)
        async for part in super().stream():
            received += len(part)
            limits.check_limit("body", received, limits.BODY_BYTES, "bytes or more", remedy)
            yield part
        self.state.size = received

    async def json(self) -> Any:
        too_deep = ApiError(413, "limit_exceeded", f"the body is nested more than {limits.NESTING} deep; flatten it")
        try:
            body = json.loads(await self.body())
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise ApiError(400, "invalid_json", f"the body is not valid JSON in UTF-8: {error}") from None
        level = [body]
        for _ in range(limits.NESTING):
            inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
            level = [value for values in inner for value in values if type(value) in (dict, list)]
        if level:
            raise too_deep
        return body


class JsonRoute(APIRoute):
    """Takes a body for JSON whatever its content type, as `curl -d` needs.

    Not a browser's, though: that would let any web page post to a server on its reader's machine.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            if "origin" not in request.headers:
                others = [header for header in request.scope["headers"] if header[0] != b"content-type"]
                request.scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handler(JsonRequest(request.scope, request.receive))

        return handle


class Caller:
    """The service as one request sees it."""

    def __init__(self, request: Request, specs: list[str]) -> None:
        self.request, self._specs = request, specs
        self.service: Service = request.app.state.service
        self.owner: str = request.state.owner
        self.size: int = getattr(request.state, "size", 0)  # of the body

    def policy(self, spec: Spec | None, session: Session, first: int = DEFAULT_FIRST) -> Policy:
        """The resolved policy that the body's `spec`, the query or the header names; else the session's or server's."""
        service = self.service
        named = [service.policies.parse(each) for each in (spec, *self._specs) if each is not None]
        named = named or [session.state.policy if session.state else service.default_policy]
        policy, *others = (resolve_policy(service.model, session, each, first) for each in named)
        for other in others:
            if other != policy:
                raise InputError(f"the request names two policies, {policy} and {other}; send one", "policy")
        return policy

    def names_policy(self, spec: Spec | None) -> bool:
        return spec is not None or bool(self._specs)

    def tokens(self, prompt: str | list[int], opening: bool) -> list[int]:
        """Slow for a long text, so call it off the event loop."""
        remedy = "send it over several turns of a session"
        if isinstance(prompt, str):
            limits.check_text("prompt", [prompt], self.service.model.tokenizer, remedy)
            prompt = self.service.model.tokenizer.encode(prompt, opening=opening) if prompt else []
        limits.check_limit("prompt", len(prompt), limits.PROMPT_TOKENS, "tokens", remedy)
        return prompt


async def _plain_caller(request: Request) -> Caller:
    return Caller(request, [])


async def _caller_with_policy(
    request: Request,
    policy: Annotated[list[str] | None, Query(description="A policy spec, such as `sink:window=256`.")] = None,
    x_kv_policy: Annotated[list[str] | None, Header(alias="X-KV-Policy", description="A policy spec.")] = None,
) -> Caller:
    return Caller(request, [*(policy or []), *(x_kv_policy or [])])


PlainCaller = Annotated[Caller, Depends(_plain_caller)]
PolicyCaller = Annotated[Caller, Depends(_caller_with_policy)]
