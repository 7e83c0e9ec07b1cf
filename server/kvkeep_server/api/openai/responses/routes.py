"""Create, retrieve and delete a response, and list or count its input."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from kvkeep.chat.replies.fields import definitions
from kvkeep.chat.replies.parts import Part
from kvkeep.session.events import Done, Event, Started, Whole
from kvkeep_server.api.caller import Caller, PlainCaller, PolicyCaller
from kvkeep_server.api.delivery import STREAMS, EventStream, whole
from kvkeep_server.api.openai.fields import OpenAIRoute
from kvkeep_server.api.openai.responses import output
from kvkeep_server.api.openai.responses.body import Asked, ResponseBody
from kvkeep_server.api.openai.responses.stored_items import input_page, with_references_resolved
from kvkeep_server.api.openai.tools import Toolset
from kvkeep_server.errors import ApiError, as_api_error
from kvkeep_server.residents.exchanges import Receipt, StoredResponse
from kvkeep_server.sessions.by_history import ChatTarget
from kvkeep_server.store.base import Key
from kvkeep_server.turns.job import Job

MESSAGE_BYTES = 32  # a stored message takes about as long to go through as so much of a body
router = APIRouter(prefix="/v1/responses", route_class=OpenAIRoute)


@router.post("", responses=STREAMS)
async def create_response(body: ResponseBody, caller: PolicyCaller) -> Response:
    """OpenAI's Responses API, with text, tools and structured output."""
    service, previous = caller.service, body.previous_response_id
    request, messages, tools, asked = await _read(body, caller)
    sampling, may_store = request.generation.sampling, body.store and service.settings.store_chats
    asked |= {"created_at": int(time.time()), "model": body.served_name(caller)}
    asked |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "store": body.store}
    receipt = Receipt(json.dumps(asked))
    pending = StoredResponse(messages, definitions(tools.functions), receipt)
    stored = ChatTarget(caller.owner, may_store, receipt=receipt, previous=previous)
    job = caller.generate(stored if body.store else ChatTarget(caller.owner, may_store=False), request)
    writer = _Writer(job, pending, tools, body.store, f"resp_{secrets.token_hex(6)}")
    if body.stream:
        return await ResponseStream.start(caller.request, job, writer.events())
    return _json(writer.finished((await whole(job))[0]))


@router.post("/input_tokens")
async def count_input_tokens(body: ResponseBody, caller: PolicyCaller) -> dict[str, Any]:
    """Count the prompt tokens that this body would have if it were sent to /v1/responses."""
    count = await caller.run(caller.service.operations.count_tokens, (await _read(body, caller)).request)
    return {"object": "response.input_tokens", "input_tokens": count}


@router.get("/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    caller: PlainCaller,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    """List a stored response's whole history, including the earlier responses that it continued."""
    stored = await caller.service.by_id.response(Key(caller.owner, response_id), "response_id")
    return _json(await asyncio.to_thread(input_page, response_id, stored, order == "asc", after, limit))


@router.get("/{response_id}")
async def get_response(response_id: str, caller: PlainCaller, stream: bool = False) -> Response:
    if stream:
        raise ApiError(400, "unsupported_parameter", "a stored response cannot be streamed; leave out stream", "stream")
    stored = await caller.service.by_id.response(Key(caller.owner, response_id), "response_id")
    return _json(output.response(response_id, stored, stored.messages[-1]))


@router.delete("/{response_id}")
async def delete_response(response_id: str, caller: PlainCaller) -> dict[str, Any]:
    """Delete a response, and all its text that no other response has in its history."""
    await asyncio.shield(caller.service.by_id.delete_response(Key(caller.owner, response_id)))
    return {"id": response_id, "object": "response", "deleted": True}


async def _read(body: ResponseBody, caller: Caller) -> Asked:
    id = body.previous_response_id
    previous = await caller.service.by_id.response(Key(caller.owner, id), "previous_response_id") if id else None
    items, referred_size = await with_references_resolved(body.items, caller)
    reading = partial(body.read, caller, items, previous)
    caller.size += referred_size
    history_size = MESSAGE_BYTES * len(previous.messages) if previous else 0
    return await caller.service.threads.run_if_large(caller.size + history_size, reading)


def _json(fields: dict[str, Any]) -> Response:
    return Response(json.dumps(fields), media_type="application/json")


@dataclass(frozen=True)
class _Writer:
    """Formats one request's events as a response object, or as the Responses API's streaming events."""

    job: Job
    pending: StoredResponse  # without its reply
    tools: Toolset
    is_stored: bool
    unstored_id: str  # also for a response that fails before it has begun

    @property
    def _id(self) -> str:
        return self.job.exchange_id if self.is_stored and self.job.exchange_id else self.unstored_id

    def finished(self, reply: Whole) -> dict[str, Any]:
        done = reply.done
        counts = done.prompt.total, done.prompt.cached, done.completion_tokens, done.reasoning_tokens
        stored = self.pending._replace(receipt=Receipt(self.pending.receipt.request, *counts, done.finish_reason))
        own = {"cache": done.cache.model_dump(), "session_id": self.job.session_id}
        return output.response(self._id, stored, reply.message) | own

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        items, events = output.Items(self._id, self.tools), list[Event]()
        try:
            async for _, event in self.job.stream():
                events.append(event)
                for each in self._format(items, event):
                    yield each
        except Exception as error:
            failure, begun = as_api_error(error), output.response(self._id, self.pending, None)
            if not events:  # OpenAI's SDK takes no other event before this one
                yield {"type": "response.created", "response": begun}
            yield {"type": "response.failed", "response": output.failed(begun, items.done, failure)}
            raise failure from None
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
