"""The middleware that gives each request an id, checks its Host and API key, logs it and counts it."""

import contextlib
import hashlib
import hmac
import re
import time
import uuid
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvkeep_server.errors import ApiError, as_api_error
from kvkeep_server.hosts import takes_host
from kvkeep_server.logs.formats import request_id
from kvkeep_server.logs.request_line import RequestLine
from kvkeep_server.service import Service

OPEN_PATHS = re.compile(r"/|/health|/metrics|/docs|/openapi\.json|/playground/.*")
TURN_PATHS = re.compile(r"/generate|/score|/v1/((chat/)?completions|responses|messages)")
QUIET_PATHS = ("/health", "/metrics")  # probes and scrapers call these by any name, and they show no session
# Beside the routes, the log may show these: the pages, and what clients with a wrong base URL commonly ask for.
OTHER_PATHS = (
    "/docs",
    "/openapi.json",
    "/playground",
    "/favicon.ico",
    "/api/tags",
    "/api/show",
    "/props",
    "/completion",
)


class Gate:
    """The middleware, written as plain ASGI because Starlette's BaseHTTPMiddleware hides disconnects.

    It puts three things in the request's state: its `owner`, its `line` for the log, and `at_end`, an exit stack that
    is closed once the whole response has been sent.
    """

    def __init__(self, app: ASGIApp, service: Service, routes: Iterable[str]) -> None:
        """`routes` are the paths of the app's routes."""
        self._app, self._metrics, self._settings = app, service.metrics, service.settings
        self._keys = [_digest(key.get_secret_value().encode()) for key in service.settings.api_key]
        self._segments = {segment for path in (*routes, *OTHER_PATHS) for segment in path.split("/")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, state, began = Headers(scope=scope), scope.setdefault("state", {}), time.perf_counter()
        given = headers.get("x-request-id", "")
        request_id.set(current := given if re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", given) else uuid.uuid4().hex[:16])
        line, has_begun = RequestLine(scope["method"], scope["path"].removeprefix(scope.get("root_path", ""))), False

        async def send_with_id(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                line.status, has_begun = line.status or message["status"], True
                MutableHeaders(scope=message)["X-Request-ID"] = current
            await send(message)

        async with contextlib.AsyncExitStack() as at_end:
            at_end.callback(self._record, line, began)
            state.update(owner=self._owner(headers), line=line, at_end=at_end)
            try:
                self._check_access(line.path, headers.get("host", ""), state["owner"])
                await self._app(scope, receive, send_with_id)
            except Exception as error:  # it goes no further, since the web server would log its message
                failure = as_api_error(error)
                failure.note_in(line)
                line.status = failure.status_code
                if not has_begun:
                    await failure.response()(scope, receive, send_with_id)

    def _check_access(self, path: str, host: str, owner: str | None) -> None:
        if path not in QUIET_PATHS and not takes_host(self._settings, host):
            problem = f"this server has no API key, so it does not answer to the Host {host!r:.80}"
            remedy = "use localhost, or start it with --api-key, --allow-host or --public"
            raise ApiError(403, "foreign_host", f"{problem}; {remedy}")
        if owner is None and not OPEN_PATHS.fullmatch(path):
            problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
            raise ApiError(401, "invalid_api_key", problem)

    def _record(self, line: RequestLine, began: float) -> None:
        if line.method == "POST" and TURN_PATHS.fullmatch(line.path):
            self._metrics.count_request(500 if line.code == "store_failed" else line.status or 500)
        line.write(time.perf_counter() - began, self._segments, is_probe=line.path in QUIET_PATHS)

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
