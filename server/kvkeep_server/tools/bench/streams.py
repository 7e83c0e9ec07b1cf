"""Times the events of streamed replies from `/generate`.

This uses bare sockets, because the client shares the CPU with the server that it times. An HTTP library would take a
tenth of a core to read a small model's tokens.
"""

import contextlib
import json
import selectors
import socket
import time
from collections.abc import Sequence
from typing import Any

from kvkeep.errors import KvkeepError

EVENT = b"\ndata: {"


class Stream:
    def __init__(self, port: int, body: dict[str, Any]) -> None:
        content = json.dumps(body | {"stream": True}).encode()
        head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}"
        self.socket, self._received = socket.create_connection(("127.0.0.1", port)), bytearray()
        self.socket.sendall(f"{head}\r\n\r\n".encode() + content)
        self.times: list[float] = []  # at which each event arrived

    def receive(self) -> None:
        data, now = self.socket.recv(1 << 16), time.perf_counter()
        unsearched = max(0, len(self._received) - len(EVENT) + 1)
        self._received += data
        if not data or self._received.find(b"\nevent: error", max(0, unsearched - 8)) >= 0:
            raise KvkeepError(f"the server ended a reply early: {self._received[-500:].decode(errors='replace')}")
        self.times += [now] * self._received.count(EVENT, unsearched)


def arrivals(port: int, bodies: Sequence[dict[str, Any]], count: int) -> list[list[float]]:
    """Send all the requests at once, and return when their tokens arrived. Hang up once each has `count` or more."""
    with contextlib.ExitStack() as stack:
        selector, streams = stack.enter_context(selectors.DefaultSelector()), []
        for body in bodies:
            streams.append(stream := Stream(port, body))
            selector.register(stack.enter_context(stream.socket), selectors.EVENT_READ, (stream, body["max_tokens"]))
        while any(len(stream.times) < count for stream in streams):
            for key, _ in selector.select():
                stream, most = key.data
                stream.receive()
                if len(stream.times) >= most:
                    del stream.times[most:]  # the last event has no token
                    selector.unregister(stream.socket)
    return [stream.times for stream in streams]


def total_rate(streams: list[list[float]]) -> float:
    """Return the tokens a second of all the streams together, from the time at which the last of them began."""
    start, end = max(times[0] for times in streams), max(times[-1] for times in streams)
    # Each stream is timed from one of its own tokens, so that no part of a step counts as a whole one.
    running = ([each for each in times if each >= start] for times in streams)
    return sum((len(times) - 1) / (end - times[0]) for times in running if times and times[0] < end)
