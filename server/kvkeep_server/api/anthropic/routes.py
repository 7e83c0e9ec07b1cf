"""POST /v1/messages, and its count_tokens."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response

from kvkeep_server.api.anthropic.body import MessagesBody
from kvkeep_server.api.anthropic.output import MessageWriter
from kvkeep_server.api.caller import JsonRoute, PolicyCaller
from kvkeep_server.api.delivery import STREAMS, EventStream, whole
from kvkeep_server.api.names import ChatName, served_name
from kvkeep_server.errors import ApiError, OverflowApiError, as_api_error
from kvkeep_server.sessions.by_history import ChatTarget

ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "api_error"}  # the others have OpenAI's names


def error_body(failure: ApiError) -> dict[str, Any]:
    body = failure.body()
    body["error"]["type"] = ERROR_TYPES.get(failure.status_code, body["error"]["type"])
    if failure.code == "context_length_exceeded" or isinstance(failure, OverflowApiError):
        body["error"]["message"] = f"prompt is too long: {failure.detail}"  # clients look for these words
    return body


class AnthropicRoute(JsonRoute):
    """A route whose errors have Anthropic's types, and whose bad input is a 400."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except Exception as error:
                failure = as_api_error(error)
                failure.note_in(request.state.line)
                status = 400 if failure.status_code == 422 else failure.status_code
                return Response(json.dumps(error_body(failure)), status, failure.headers, "application/json")

        return handle


class MessageStream(EventStream):
    """A stream whose events have names, and which has no [DONE]."""

    ENDING = ""
    KEEP_ALIVE = 'event: ping\ndata: {"type": "ping"}\n\n'

    def _event(self, event: dict[str, Any]) -> str:
        return f"event: {event['type']}\n" + super()._event(event)

    def _error(self, failure: ApiError) -> dict[str, Any]:
        return error_body(failure)


router = APIRouter(prefix="/v1", route_class=AnthropicRoute)


@router.post("/messages", responses=STREAMS)
async def messages(body: MessagesBody, caller: PolicyCaller, name: ChatName) -> Response:
    """Generate a reply in Anthropic's format. A history that continues a chat on this server reuses its cache."""
    service, request = caller.service, await caller.convert(body.request, caller, is_named=bool(name))
    job = caller.generate(ChatTarget(caller.owner, body.store and service.settings.store_chats, name), request)
    shows_thoughts = body.thinking.display != "omitted"
    writer = MessageWriter(job, served_name(service, body.model), request.generation.stop, shows_thoughts)
    if body.stream:
        return await MessageStream.start(caller.request, job, writer.stream())
    [reply] = await whole(job)
    return Response(json.dumps(writer.whole(reply)), media_type="application/json")


@router.post("/messages/count_tokens")
async def count_tokens(body: MessagesBody, caller: PolicyCaller) -> dict[str, int]:
    """Count the prompt tokens that this body would have if it were sent to /v1/messages."""
    request = await caller.convert(body.request, caller, is_named=False)
    return {"input_tokens": await caller.run(caller.service.operations.count_tokens, request)}
