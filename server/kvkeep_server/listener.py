"""The uvicorn server. Turns that outlast the shutdown drain end with an error event, not a dropped connection."""

import asyncio
import socket
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvkeep_server.app import create_app
from kvkeep_server.process import freeze_heap, tune_process
from kvkeep_server.service import Service
from kvkeep_server.settings import Settings

LAST_WORD_SECONDS = 4  # extra time after the drain, to commit interrupted turns and tell their clients
KEEP_ALIVE_SECONDS = 75  # above a load balancer's usual 60 s, so that the balancer closes first
HEADER_BYTES = 256 << 10
UNREAD_SECONDS = 120  # that a client may leave what was sent to it unread, or unacknowledged


class TimedConnection(HttpToolsProtocol):
    """An HTTP connection that is closed if a request's headers are too large or take too long to arrive.

    uvicorn itself times only the silence between two requests, and takes headers of any size.
    """

    def __init__(self, read_seconds: float, **options: Any) -> None:
        super().__init__(**options)
        self._read_seconds = read_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._heading_bytes: int | None = None  # received since a request began, until its headers are complete

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._heading_bytes = 0

    def on_headers_complete(self) -> None:
        self._heading_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        was_in_headers = self._heading_bytes is not None  # otherwise most of `data` may be the last request's body
        super().data_received(data)
        if was_in_headers and self._heading_bytes is not None:
            self._heading_bytes += len(data)
            if self._heading_bytes > HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The URL and the headers have more than {HEADER_BYTES} bytes; shorten them.")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
        self._close_if_waiting_after(self._read_seconds)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._close_if_waiting_after(KEEP_ALIVE_SECONDS + self._read_seconds)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def shutdown(self) -> None:
        """Shut down as uvicorn does, but close at once if a request's body is still arriving."""
        super().shutdown()
        if self.cycle and self.cycle.more_body:
            self.transport.close()

    def _close_if_waiting_after(self, seconds: float) -> None:
        def close() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, close)


class Listener(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        tune_process()
        app = create_app(settings)
        freeze_heap()
        self._service: Service = app.state.service
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            log_config=None,  # its records go to the handler of `configure_logs`
            access_log=False,  # uvicorn's log would include query strings, and lack request ids
            timeout_graceful_shutdown=settings.drain_seconds + LAST_WORD_SECONDS,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            http=partial(TimedConnection, settings.read_seconds),  # type: ignore[arg-type]
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._service.settings.drain_seconds, self._service.interrupt)
        await super().shutdown(sockets)
