"""Create, retrieve and delete a response."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError

from kvkeep.chat.history import History
from kvkeep.chat.replies.fields import FormFields, definitions
from kvkeep.chat.replies.parts import Part
from kvkeep.session.events import Done, Event, Started, Whole
from kvkeep_server.api.caller import PlainCaller, PolicyCaller
from kvkeep_server.api.delivery import STREAMS, EventStream, whole
from kvkeep_server.api.openai.fields import OpenAIRoute
from kvkeep_server.api.openai.responses import output
from kvkeep_server.api.openai.responses.body import ResponseBody, Tool
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Receipt, StoredResponse
from kvkeep_server.sessions.by_history import ChatTarget
from kvkeep_server.store.base import Key
from kvkeep_server.turns.job import Job

router = APIRouter(prefix="/v1/responses", route_class=OpenAIRoute)
TOOLS = TypeAdapter(list[Tool])


@router.post("", responses=STREAMS)
async def create_response(body: ResponseBody, caller: PolicyCaller) -> Response:
    """OpenAI's Responses API, with text, function tools and structured output."""
    body.refuse_unsupported()
    service, previous = caller.service, body.previous_response_id
    earlier = await service.by_id.response(Key(caller.owner, previous), "previous_response_id") if previous else None
    history, tools = History.of(body.history(earlier)), _tools(body)
    request = body.chat_request(
        caller,
        history,
        FormFields(body.format(), tools, body.choice(), body.parallel_tool_calls),
        effort=None,
        may_evict=body.truncation != "disabled",
        continue_final_message=False,
        max_tokens=body.max_output_tokens,
    )
    sampling, may_store = request.generation.sampling, body.store and service.settings.store_chats
    asked = body.to_remember() | {"created_at": int(time.time()), "model": body.served_name(caller)}
    asked |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "store": body.store}
    receipt = Receipt(json.dumps(asked))
    pending = StoredResponse(history.messages, definitions(tools), receipt)
    stored = ChatTarget(caller.owner, may_store, receipt=receipt, previous=previous)
    job = caller.generate(stored if body.store else ChatTarget(caller.owner, may_store=False), request)
    writer = _Writer(job, pending, None if body.store else f"resp_{secrets.token_hex(6)}")
    if body.stream:
        return await ResponseStream.start(caller.request, job, writer.events())
    return _json(writer.finished((await whole(job))[0]))


@router.get("/{response_id}")
async def get_response(response_id: str, caller: PlainCaller, stream: bool = False) -> Response:
    if stream:
        raise ApiError(400, "unsupported_parameter", "a stored response cannot be streamed; leave out stream", "stream")
    stored = await caller.service.by_id.response(Key(caller.owner, response_id), "response_id")
    return _json(output.response(response_id, stored, stored.messages[-1]))


@router.delete("/{response_id}")
async def delete_response(response_id: str, caller: PlainCaller) -> dict[str, Any]:
    """Make a response's id unusable. Its chat, with all the text, is deleted with the last response in it."""
    await asyncio.shield(caller.service.by_id.delete_response(Key(caller.owner, response_id)))
    return {"id": response_id, "object": "response", "deleted": True}


def _tools(body: ResponseBody) -> list[Tool]:
    """Check the tools only now, so that a built-in tool is refused by its type and not for its lack of a name."""
    try:
        return TOOLS.validate_python(body.tools)
    except ValidationError as error:
        faults = [each | {"loc": ("body", "tools", *each["loc"])} for each in error.errors()]
        raise RequestValidationError(faults) from None


def _json(fields: dict[str, Any]) -> Response:
    return Response(json.dumps(fields), media_type="application/json")


@dataclass(frozen=True)
class _Writer:
    """Formats the events of one request."""

    job: Job
    pending: StoredResponse  # without its reply
    unstored_id: str | None

    @property
    def _id(self) -> str:
        return self.unstored_id or str(self.job.exchange_id)

    def finished(self, reply: Whole) -> dict[str, Any]:
        done = reply.done
        counts = done.prompt.total, done.prompt.cached, done.completion_tokens, done.reasoning_tokens
        stored = self.pending._replace(receipt=Receipt(self.pending.receipt.request, *counts, done.finish_reason))
        own = {"cache": done.cache.model_dump(), "session_id": self.job.session_id}
        return output.response(self._id, stored, reply.message) | own

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        items, events = output.Items(self._id), list[Event]()
        async for _, event in self.job.stream():
            events.append(event)
            for each in self._format(items, event):
                yield each
        finished = self.finished(Whole.of(events))
        yield {"type": f"response.{finished['status']}", "response": finished}

    def _format(self, items: output.Items, event: Event) -> Iterable[dict[str, Any]]:
        if isinstance(event, Started):
            begun = output.response(self._id, self.pending, None)
            return [{"type": f"response.{name}", "response": begun} for name in ("created", "in_progress")]
        if isinstance(event, Done):
            return items.end(event.finish_reason)
        return items.add([event]) if isinstance(event, Part) else ()


class ResponseStream(EventStream):
    """A stream whose events have names and numbers, and which has no [DONE]."""

    ENDING = ""
    _sent = 0

    def _event(self, event: dict[str, Any]) -> str:
        self._sent += 1
        return f"event: {event['type']}\n" + super()._event(event | {"sequence_number": self._sent - 1})

    def _error(self, failure: ApiError) -> dict[str, Any]:
        body = failure.body()
        return body | body["error"] | {"type": "error", "sequence_number": self._sent}
