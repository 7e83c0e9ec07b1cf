"""Create, retrieve and delete a response."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError

from kvkeep.conversation.messages import Message, Receipt
from kvkeep.conversation.replies.parsing import ReplyParser
from kvkeep.conversation.requests import DropReceipt
from kvkeep.errors import UnknownReceiptError
from kvkeep_server.api.openai.fields import OpenAIRoute
from kvkeep_server.api.openai.responses import output
from kvkeep_server.api.openai.responses.body import ResponseBody, Tool
from kvkeep_server.api.reading import Caller, PlainCaller, PolicyCaller
from kvkeep_server.api.sending import STREAMS, EventStream, whole
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.chats import ChatTarget, session_of_receipt
from kvkeep_server.sessions.job import Job

router = APIRouter(prefix="/v1/responses", route_class=OpenAIRoute)
TOOLS = TypeAdapter(list[Tool])


@router.post("", responses=STREAMS)
async def create_response(body: ResponseBody, caller: PolicyCaller) -> Response:
    """OpenAI's Responses API, with text, function tools and structured output."""
    body.refuse_unsupported()
    service, previous = caller.service, body.previous_response_id
    earlier = await _messages_through(caller, previous, "previous_response_id") if previous else []
    request = body.chat_request(
        caller,
        body.history(earlier),
        _tools(body),
        body.choice(),
        body.format(),
        ("reasoning", body.reasoning.effort),
        continue_final_message=False,
        max_tokens=body.max_output_tokens,
    )
    asked = body.to_remember() | {"created_at": int(time.time()), "model": body.served_name(caller)}
    asked |= {"temperature": request.sampling.temperature, "top_p": request.sampling.top_p, "store": body.store}
    receipt = Receipt(secrets.token_hex(6), json.dumps(asked))
    parent = session_of_receipt(caller.owner, previous) if previous and body.store else None
    target = ChatTarget(caller.owner, body.store and service.settings.store_chats, parent=parent)
    job = service.start(target, replace(request, receipt=receipt if body.store else None), caller.size)
    assert request.history
    writer = _Writer(job, request.history.messages[0], receipt)
    if body.stream:
        return await ResponseStream.start(caller.request, job, writer.events())
    await whole(caller.request, job)
    return _json(writer.finished())


@router.get("/{response_id}")
async def get_response(response_id: str, caller: PlainCaller, stream: bool = False) -> Response:
    if stream:
        raise ApiError(400, "unsupported_parameter", "a stored response cannot be streamed; leave out stream", "stream")
    messages = await _messages_through(caller, response_id, "response_id")
    assert messages[-1].receipt
    return _json(output.response(messages[0], messages[-1].receipt, messages[-1]))


@router.delete("/{response_id}")
async def delete_response(response_id: str, caller: PlainCaller) -> dict[str, Any]:
    """Its id stops working. Its session, with all the text, is deleted together with the last response in it."""
    await _messages_through(caller, response_id, "response_id")
    key = session_of_receipt(caller.owner, response_id)
    await whole(caller.request, job := caller.service.start(key, DropReceipt(response_id)))
    assert job.planned.after
    receipts = (message.receipt for message in job.planned.after.transcript.messages)
    if not any(each and session_of_receipt(caller.owner, each.id) == key for each in receipts):
        with contextlib.suppress(ApiError):  # another request has just deleted it
            await asyncio.shield(caller.service.directory.delete(key))
    return {"id": response_id, "object": "response", "deleted": True}


async def _messages_through(caller: Caller, response_id: str, param: str) -> list[Message]:
    transcript = (await caller.service.chats.look_up(session_of_receipt(caller.owner, response_id))).transcript
    try:
        return transcript.messages[: transcript.find_receipt(response_id) + 1]
    except UnknownReceiptError:
        raise UnknownReceiptError(response_id, param) from None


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
    def __init__(self, job: Job, opening: Message, receipt: Receipt) -> None:
        """`receipt` stands in for the job's own if the response is not stored."""
        self._job, self._opening, self._unstored = job, opening, receipt._replace(id=f"resp_{receipt.id}")

    def finished(self) -> dict[str, Any]:
        planned = self._job.planned
        receipt = planned.filled(planned.receipt or self._unstored)
        own = {"cache": planned.cache().model_dump(), "session_id": self._job.session_id}
        return output.response(self._opening, receipt, planned.parsed.message()) | own

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        await self._job.planned_or_raise()
        receipt, parser = self._job.planned.receipt or self._unstored, ReplyParser(self._job.planned.form)
        items = output.Items(receipt.id)
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": output.response(self._opening, receipt, None)}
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
