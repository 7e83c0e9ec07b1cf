"""uvicorn, with a drain that ends in an error event instead of a cut connection."""

import asyncio
import socket

import uvicorn

from kvkeep_server.app import create_app
from kvkeep_server.service import Service
from kvkeep_server.settings import Settings

LAST_WORD_SECONDS = 4  # after the drain, for interrupted turns to be committed and their clients told


class Listener(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        app = create_app(settings)
        self._service: Service = app.state.service
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            access_log=False,  # it would hold query strings, and no request ids
            timeout_graceful_shutdown=settings.drain_seconds + LAST_WORD_SECONDS,
            timeout_keep_alive=75,  # longer than a balancer's usual minute, so that it closes first
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._service.settings.drain_seconds, self._service.interrupt)
        await super().shutdown(sockets)
