"""Create, retrieve and delete a response."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError

from kvkeep.conversation.messages import Message
from kvkeep.conversation.replies.parsing import ReplyParser
from kvkeep_server.api.openai.fields import OpenAIRoute
from kvkeep_server.api.openai.responses import output
from kvkeep_server.api.openai.responses.body import ResponseBody, Tool
from kvkeep_server.api.reading import Caller, PlainCaller, PolicyCaller
from kvkeep_server.api.sending import STREAMS, EventStream, whole
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.chats import ChatTarget
from kvkeep_server.sessions.exchanges import Receipt
from kvkeep_server.sessions.job import Job
from kvkeep_server.store.base import Key

router = APIRouter(prefix="/v1/responses", route_class=OpenAIRoute)
TOOLS = TypeAdapter(list[Tool])


@router.post("", responses=STREAMS)
async def create_response(body: ResponseBody, caller: PolicyCaller) -> Response:
    """OpenAI's Responses API, with text, function tools and structured output."""
    body.refuse_unsupported()
    service, previous = caller.service, body.previous_response_id
    earlier, its_receipt = await _find(caller, previous, "previous_response_id") if previous else ([], None)
    request = body.chat_request(
        caller,
        body.history(earlier, its_receipt),
        _tools(body),
        body.choice(),
        body.format(),
        may_evict=body.truncation != "disabled",
        continue_final_message=False,
        max_tokens=body.max_output_tokens,
    )
    asked = body.to_remember() | {"created_at": int(time.time()), "model": body.served_name(caller)}
    asked |= {"temperature": request.sampling.temperature, "top_p": request.sampling.top_p, "store": body.store}
    receipt, may_store = Receipt(json.dumps(asked)), body.store and service.settings.store_chats
    target = (
        ChatTarget(caller.owner, may_store, None, receipt, previous) if body.store else ChatTarget(caller.owner, False)
    )
    job = service.start(target, request, caller.size)
    assert request.history
    writer = _Writer(job, request.history.messages[0], receipt, body.store)
    if body.stream:
        return await ResponseStream.start(caller.request, job, writer.events())
    await whole(caller.request, job)
    return _json(writer.finished())


@router.get("/{response_id}")
async def get_response(response_id: str, caller: PlainCaller, stream: bool = False) -> Response:
    if stream:
        raise ApiError(400, "unsupported_parameter", "a stored response cannot be streamed; leave out stream", "stream")
    messages, receipt = await _find(caller, response_id, "response_id")
    return _json(output.response(response_id, messages[0], receipt, messages[-1]))


@router.delete("/{response_id}")
async def delete_response(response_id: str, caller: PlainCaller) -> dict[str, Any]:
    """Its id stops working. Its session, with all the text, is deleted together with the last response in it."""
    await asyncio.shield(caller.service.chats.delete_response(Key(caller.owner, response_id)))
    return {"id": response_id, "object": "response", "deleted": True}


async def _find(caller: Caller, response_id: str, param: str) -> tuple[list[Message], Receipt]:
    chat, exchange = await caller.service.chats.find_response(Key(caller.owner, response_id), param)
    assert exchange.receipt
    return chat.tree.history(exchange).messages, exchange.receipt


def _tools(body: ResponseBody) -> list[Tool]:
    """They are checked only now, so that a built-in tool is refused by its type and not for its lack of a name."""
    try:
        return TOOLS.validate_python(body.tools)
    except ValidationError as error:
        raise RequestValidationError(
            [each | {"loc": ("body", "tools", *each["loc"])} for each in error.errors()]
        ) from None


def _json(fields: dict[str, Any]) -> Response:
    return Response(json.dumps(fields), media_type="application/json")


class _Writer:
    def __init__(self, job: Job, opening: Message, receipt: Receipt, is_stored: bool) -> None:
        self._job, self._opening, self._receipt = job, opening, receipt
        self._unstored_id = None if is_stored else f"resp_{secrets.token_hex(6)}"

    @property
    def _id(self) -> str:
        return self._unstored_id or self._job.chat.id

    def finished(self) -> dict[str, Any]:
        planned, receipt = self._job.planned, self._job.filled(self._receipt)
        own = {"cache": planned.cache().model_dump(), "session_id": self._job.session_id}
        return output.response(self._id, self._opening, receipt, planned.parsed.message()) | own

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        await self._job.planned_or_raise()
        parser, items = ReplyParser(self._job.planned.form), output.Items(self._id)
        for name in ("created", "in_progress"):
            begun = output.response(self._id, self._opening, self._receipt, None)
            yield {"type": f"response.{name}", "response": begun}
        async for token in self._job.tokens():
            for event in items.add(parser.add(token), output.call_ids(parser)):
                yield event
        for event in (*items.add(parser.end(), output.call_ids(parser)), *items.end(str(self._job.turn.outcome))):
            yield event
        yield {"type": f"response.{(finished := self.finished())['status']}", "response": finished}


class ResponseStream(EventStream):
    """Its events have names and numbers, and it has no [DONE]."""

    ENDING = ""
    _sent = 0

    def _event(self, event: dict[str, Any]) -> str:
        self._sent += 1
        return f"event: {event['type']}\n" + super()._event(event | {"sequence_number": self._sent - 1})

    def _error(self, failure: ApiError) -> dict[str, Any]:
        body = failure.body()
        return body | body["error"] | {"type": "error", "sequence_number": self._sent}
