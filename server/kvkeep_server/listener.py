"""The uvicorn server. Turns that outlast the shutdown drain end with an error event, not a dropped connection."""

import asyncio
import socket

import uvicorn

from kvkeep_server.app import create_app
from kvkeep_server.service import Service
from kvkeep_server.settings import Settings

LAST_WORD_SECONDS = 4  # extra time after the drain, to commit interrupted turns and tell their clients


class Listener(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        app = create_app(settings)
        self._service: Service = app.state.service
        config = uvicorn.Config(
            app,
            host=settings.host,
            port=settings.port,
            access_log=False,  # uvicorn's log would include query strings, and lack request ids
            timeout_graceful_shutdown=settings.drain_seconds + LAST_WORD_SECONDS,
            timeout_keep_alive=75,  # above a load balancer's usual 60 s, so that the balancer closes first
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._service.settings.drain_seconds, self._service.interrupt)
        await super().shutdown(sockets)
