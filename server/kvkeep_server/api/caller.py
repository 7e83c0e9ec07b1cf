"""What every route reads from its request, and the `Caller` through which it starts its work."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar, cast

from fastapi import Depends, Header, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import Field, ValidationError

from kvkeep.policies.registry import Spec
from kvkeep.session.requests import Generate
from kvkeep_server import limits
from kvkeep_server.errors import ApiError
from kvkeep_server.json_limits import parse_json
from kvkeep_server.service import Service
from kvkeep_server.store.base import Key
from kvkeep_server.turns.job import Job
from kvkeep_server.turns.replies import Target

P = ParamSpec("P")
T = TypeVar("T")
SESSION_ID = r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"
SessionId = Annotated[str, Field(pattern=SESSION_ID)]


class ParsedRequest(Request):
    """A request whose body has been read, parsed and validated already."""

    def __init__(self, request: Request, data: bytes, parsed: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._body, self._json = data, parsed


def _parse(data: bytes, kind: Any) -> Any:
    """Parse a body, and validate it as the model `kind` if it is an object. FastAPI refuses any other."""
    try:
        fields = parse_json(data, "body", limits.BODY_VALUES)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"the body is not valid JSON in UTF-8: {error}") from None
    try:
        return kind.model_validate(fields) if type(fields) is dict else fields
    except ValidationError as error:
        faults = error.errors(include_url=False, include_context=False, include_input=False)
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in faults]) from None


class JsonRoute(APIRoute):
    """A route that parses the body as JSON whatever its content type says, since `curl -d` labels it a form.

    A browser must still send the right type. Otherwise any web page could post to a server on its visitor's machine.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            is_json = "origin" not in request.headers or "json" in request.headers.get("content-type", "").lower()
            if "origin" not in request.headers:
                others = [header for header in request.scope["headers"] if header[0] != b"content-type"]
                request.scope["headers"] = [*others, (b"content-type", b"application/json")]
            service, remedy = request.app.state.service, "send a long prompt over several turns of a session"
            # A stream keeps its parsed body until its end, so the body counts as in flight for as long.
            reading = service.bodies.read(request, limits.BODY_BYTES, remedy)
            data, parsed = await request.state.at_end.enter_async_context(reading), None
            if data and self.body_field and is_json:
                parsing = partial(_parse, data, self.body_field.field_info.annotation)
                parsed = await service.threads.run_if_large(len(data), parsing)
            return await handler(ParsedRequest(request, data, parsed))

        return handle


class Caller:
    """One request's handle on the service. It knows the request's owner and policy specs, and starts its jobs."""

    def __init__(self, request: Request, specs: list[str]) -> None:
        self.request, self._specs = request, specs
        self.service: Service = request.app.state.service
        self.owner: str = request.state.owner
        self.size: int = getattr(request.state, "size", 0)  # of the body

    def policies(self, in_body: Spec | None) -> list[Spec]:
        """Return every spec that the request gives: in its body, its query and its headers."""
        specs = [spec for spec in (in_body, *self._specs) if spec is not None]
        for spec in specs:
            limits.check_spec(spec)
        return specs

    async def convert(self, action: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Run an action whose time grows with the body's size, on a worker thread if the body is large."""
        return await self.service.threads.run_if_large(self.size, partial(action, *arguments, **named))

    def generate(self, target: Target, request: Generate) -> Job:
        """Start generating a reply, and return its job. `whole` waits for the job, and an `EventStream` streams it."""
        limits.check_generation(request.generation)
        return self._start(lambda job: self.service.replies.generate(job, target, request), request.choices)

    async def run(
        self, operation: Callable[Concatenate[Job, P], Awaitable[T]], *arguments: P.args, **named: P.kwargs
    ) -> T:
        """Run one of the service's `operations`, and return its result."""
        job = self._start(lambda job: operation(job, *arguments, **named))
        try:
            return cast(T, await job.result())
        finally:
            job.cancel()

    def _start(self, work: Callable[[Job], Awaitable[Any]], turns: int = 1) -> Job:
        """Start a job, and a task that cancels it if the client disconnects.

        ASGI reports a disconnect only to a handler that is waiting on `receive`.
        """
        job = self.service.start(work, self.owner, self.size, self.request.state.line, turns)
        # A turn ends a little after its client has left, and only then does the request's line have its counts.
        self.request.state.at_end.push_async_callback(asyncio.wait, [job.task])

        async def listen() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        listener = asyncio.create_task(listen())
        job.task.add_done_callback(lambda _: listener.cancel())
        return job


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


async def _key(caller: PlainCaller, session_id: Annotated[str, Path(pattern=SESSION_ID)]) -> Key:
    caller.request.state.line.session = session_id
    return Key(caller.owner, session_id)


KeyInPath = Annotated[Key, Depends(_key)]
