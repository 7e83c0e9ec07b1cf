"""Reads the server-sent events of a streamed reply. All the tools use it."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

Event = dict[str, Any]


def events(response: httpx.Response) -> Iterator[Event]:
    """Yield each event's JSON. An error event has the key `error`. Comments and the final [DONE] are skipped."""
    pending = b""
    for received in response.iter_bytes():
        found, pending = _parse(pending + received)
        yield from found


async def events_async(response: httpx.Response) -> AsyncIterator[Event]:
    pending = b""
    async for received in response.aiter_bytes():
        found, pending = _parse(pending + received)
        for event in found:
            yield event


def _parse(data: bytes) -> tuple[list[Event], bytes]:
    """Return the events of the whole lines, and the unfinished last line."""
    # httpx's own line reader also breaks at U+2028 and other characters that a model may write.
    *lines, unfinished = data.split(b"\n")
    return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")], unfinished
