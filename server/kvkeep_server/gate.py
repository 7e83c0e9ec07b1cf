"""The middleware that gives each request an id, checks its Host and API key, logs it and counts it."""

import contextvars
import hashlib
import hmac
import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvkeep_server.errors import ApiError
from kvkeep_server.hosts import takes_host
from kvkeep_server.service import Service

OPEN_PATHS = re.compile(r"/|/health|/metrics|/docs|/openapi\.json|/playground/.*")
TURN_PATHS = re.compile(r"/generate|/score|/v1/((chat/)?completions|responses|messages)")
QUIET_PATHS = ("/health", "/metrics")  # probes and scrapers call these by any name, and they show no session
request_id = contextvars.ContextVar[str | None]("request_id", default=None)
logger = logging.getLogger("kvkeep")


def _add_request_id(record: logging.LogRecord) -> bool:
    if current := request_id.get():
        record.msg = f"[{current}] {record.msg}"
    return True


logger.addFilter(_add_request_id)


class Gate:
    """The middleware, written as plain ASGI because Starlette's BaseHTTPMiddleware hides disconnects.

    It sets `owner` in the request's state, and reads two fields that handlers may set there. `status` is the final
    status of a streamed response, whose HTTP status is sent before the outcome is known. `code` is an error's code.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._metrics, self._settings = app, service.metrics, service.settings
        self._keys = [_digest(key.get_secret_value().encode()) for key in service.settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, state, began = Headers(scope=scope), scope.setdefault("state", {}), time.perf_counter()
        given = headers.get("x-request-id", "")
        request_id.set(current := given if re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", given) else uuid.uuid4().hex[:16])
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                state.setdefault("status", message["status"])
                MutableHeaders(scope=message)["X-Request-ID"] = current
            await send(message)

        try:
            state["owner"] = self._owner(headers)
            if path not in QUIET_PATHS and not takes_host(self._settings, host := headers.get("host", "")):
                problem = f"this server has no API key, so it does not answer to the Host {host!r:.80}"
                remedy = "use localhost, or start it with --api-key, --allow-host or --public"
                await ApiError(403, "foreign_host", f"{problem}; {remedy}").response()(scope, receive, send_with_id)
            elif state["owner"] is None and not OPEN_PATHS.fullmatch(path):
                problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
                await ApiError(401, "invalid_api_key", problem).response()(scope, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        finally:
            status = state.get("status", 500)
            if scope["method"] == "POST" and TURN_PATHS.fullmatch(path):
                self._metrics.count_request(500 if state.get("code") == "store_failed" else status)
            if path not in QUIET_PATHS or status != 200:
                logger.info("%s %.200r %d %.3fs", scope["method"], path, status, time.perf_counter() - began)

    def _owner(self, headers: Headers) -> str | None:
        """Return the digest of the request's API key, or None if the key is missing or wrong.

        If the server has no keys, every request's owner is the empty string.
        """
        if not self._keys:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = [key] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")[:1]  # Anthropic's clients send that
        digests = [_digest(each.strip().encode("latin-1")) for each in given]
        return next((digest for digest in digests for each in self._keys if hmac.compare_digest(digest, each)), None)


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]
