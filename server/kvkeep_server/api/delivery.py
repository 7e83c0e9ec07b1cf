"""The two ways to deliver a reply: whole, or as server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kvkeep.session.events import Event, Whole
from kvkeep_server.errors import ApiError, as_api_error
from kvkeep_server.turns.job import Job, wait_for

KEEP_ALIVE_SECONDS = 2.0
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}  # for the OpenAPI schema


async def whole(job: Job) -> list[Whole]:
    """Wait for a reply's end, and return each of its choices."""
    choices = dict[int, list[Event]]()
    try:
        await job.result()
    finally:
        job.cancel()
    async for choice, event in job.stream():
        choices.setdefault(choice, []).append(event)
    return [Whole.of(events) for _, events in sorted(choices.items())]


class EventStream(StreamingResponse):
    """A server-sent event response that sends each of `events` and then [DONE], or an error event if they raise."""

    ENDING = "data: [DONE]\n\n"
    KEEP_ALIVE = ": keep-alive\n\n"

    def __init__(self, request: Request, job: Job, events: AsyncIterator[dict[str, Any]]) -> None:
        self._job, self._line = job, request.state.line
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._encode(events), headers=headers, media_type="text/event-stream")

    @classmethod
    async def start(cls, request: Request, job: Job, events: AsyncIterator[dict[str, Any]]) -> "EventStream":
        """Return the stream once the job has been accepted, so that a refusal can still get its own HTTP status."""
        try:
            await job.accepted(KEEP_ALIVE_SECONDS)
        except asyncio.CancelledError:
            job.cancel()
            raise
        return cls(request, job, events)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._line.status = 499
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._job.cancel()

    async def _encode(self, events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[str]:
        try:
            # A proxy or a client gives up on a silent connection, and a prompt can take minutes to read.
            silent_since = self._job.arrived_at
            while not await wait_for(self._job.has_output, silent_since + KEEP_ALIVE_SECONDS - time.perf_counter()):
                yield self.KEEP_ALIVE
                silent_since = time.perf_counter()
            async for event in events:
                yield self._event(event)
        except Exception as error:
            failure = as_api_error(error)
            failure.note_in(self._line)
            self._line.status = failure.status_code
            yield f"event: error\ndata: {json.dumps(self._error(failure))}\n\n"
        else:
            self._line.status = 200
            yield self.ENDING

    def _event(self, event: dict[str, Any]) -> str:
        return f"data: {_to_json(event)}\n\n".translate(_LINE_BREAKS)

    def _error(self, failure: ApiError) -> dict[str, Any]:
        return failure.body()


_to_json = json.JSONEncoder(ensure_ascii=False).encode  # with any option, `dumps` makes an encoder in each call
# JSON leaves these as they are, but many clients split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
