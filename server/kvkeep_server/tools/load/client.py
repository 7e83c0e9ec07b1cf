"""The load generator's HTTP client, and the result of one turn."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from kvkeep.errors import InputError
from kvkeep_server.tools.events import events_async

# Stays under the usual limit of 1,024 open files. Further turns wait for a connection, and the wait counts
# towards their latency.
MOST_CONNECTIONS = 512

# These match the `outcome` labels of the server's `requests_total` metric.
Outcome = Literal["finished", "refused", "overloaded", "failed"]


@dataclass
class Result:
    """The outcome of one turn. Times are measured from when the turn was due to be sent, not from when it was."""

    outcome: Outcome
    status: int | None = None
    problem: str = ""
    retry_after: float = 0.0
    prompt_tokens: int = 0
    token_times: list[float] = field(default_factory=list)
    first_answer_seconds: float | None = None  # None if the turn never got past its thought
    seconds: float = 0.0
    reasoning_tokens: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # the reply's


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"--url: {error}; write it like http://127.0.0.1:8000", "url") from error
        if self._url.scheme not in ("http", "https") or not self._url.host or (self._url.port or 0) > 65535:
            raise InputError(f"--url {url!r:.80} is not an HTTP address; write it like http://127.0.0.1:8000", "url")
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise InputError("--api-key must be printable ASCII, with no space at either end", "api_key")
        self.address = str(self._url.copy_with(userinfo=b""))
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout
        self._tls = httpx.create_ssl_context()
        self._idle: list[httpx.AsyncClient] = []
        self._room = asyncio.Semaphore(MOST_CONNECTIONS)

    async def tokenize(self, text: str) -> list[int]:
        """Tokenise text on the server. This is a run's first request, so its errors diagnose a bad URL or API key."""
        try:
            async with asyncio.timeout(self._timeout), self._connection() as http:
                response = await http.post("/tokenize", json={"prompt": text})
        except (httpx.HTTPError, TimeoutError) as error:
            reason = self._reason(error)
            raise InputError(f"cannot reach {self.address} ({reason}); start `kvkeep serve`, or set --url") from error
        if response.status_code == 401:
            raise InputError(f"{self.address} needs a key that it knows; set --api-key", "api_key")
        try:
            return [int(token) for token in response.json()["token_ids"]]
        except (ValueError, KeyError, TypeError) as error:
            answer = f"/tokenize gave {_problem(response)}"
            raise InputError(f"{self.address} is not a ready kvkeep server ({answer}); check --url", "url") from error

    async def generate(self, session: str, body: dict[str, Any], due: float) -> Result:
        # Send the session id as a header and not in the body, since load balancers route by the header.
        headers = {"X-Session-ID": session}
        try:
            async with (
                asyncio.timeout(due + self._timeout - time.perf_counter()),
                self._connection() as http,
                http.stream("POST", "/generate", json=body | {"stream": True}, headers=headers) as response,
            ):
                if response.status_code == 200:
                    return await _read_stream(response, due)
                await response.aread()
                return _turned_away(response)
        except (httpx.HTTPError, TimeoutError) as error:
            return Result("failed", problem=self._reason(error))
        except (ValueError, KeyError, TypeError):
            return Result("failed", problem="the stream is not kvkeep's")

    async def delete(self, session: str) -> bool:
        """Delete a session, retrying while it or the server is busy. Returns whether the session is gone."""
        try:
            async with asyncio.timeout(self._timeout), self._connection() as http:
                while True:
                    response = await http.delete(f"/sessions/{session}", headers={"X-Session-ID": session})
                    if response.status_code not in (409, 429):
                        return response.is_success or response.status_code == 404
                    await asyncio.sleep(0.1)
        except (httpx.HTTPError, TimeoutError):
            return False

    async def close(self) -> None:
        for http in self._idle:
            await http.aclose()

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[httpx.AsyncClient]:
        """Borrow a connection.

        Each connection has its own httpx client, because a shared pool scans all its connections on every request.
        """
        async with self._room:
            http = self._idle.pop() if self._idle else self._connect()
            try:
                yield http
            finally:
                self._idle.append(http)

    def _connect(self) -> httpx.AsyncClient:
        # Idle connections expire well before the server closes them, so that no request races with that close.
        # Proxy settings in the environment are ignored, since a proxy would be measured along with the server.
        return httpx.AsyncClient(
            base_url=self._url,
            headers=self._headers,
            verify=self._tls,
            timeout=None,
            limits=httpx.Limits(keepalive_expiry=2),
            trust_env=False,
        )

    def _reason(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no full answer in {self._timeout:g} s"
        return _one_line(str(error) or type(error).__name__)


async def _read_stream(response: httpx.Response, due: float) -> Result:
    result = Result("failed", 200, "the stream ended before the turn did")
    async for event in events_async(response):
        now = time.perf_counter() - due
        if "error" in event:
            result.problem = f"in mid-stream: {_one_line(event['error']['message'])}"
        elif event.get("done"):
            result.outcome, result.problem, result.seconds = "finished", "", now
            not_read = event["usage"].get("prompt_tokens_details", {}).get("cached_tokens", 0)
            result.cache = event.get("cache", {})
            result.reasoning_tokens = event["usage"].get("completion_tokens_details", {}).get("reasoning_tokens", 0)
            not_read += result.cache.get("skimmed", 0)
            result.prompt_tokens = int(event["usage"]["prompt_tokens"] - not_read)
        else:
            result.token_times += [now] * len(event["token_ids"])
            # Only a model that may think sends `content`. With any other, the answer begins at the first token.
            if result.first_answer_seconds is None and event.get("content") != "":
                result.first_answer_seconds = now
    return result


def _turned_away(response: httpx.Response) -> Result:
    status, wait = response.status_code, response.headers.get("Retry-After", "")
    outcome: Outcome = "overloaded" if status in (429, 503) else "refused" if 400 <= status < 500 else "failed"
    return Result(outcome, status, _problem(response), float(wait) if wait.isdecimal() else 0.0)


def _problem(response: httpx.Response) -> str:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = response.reason_phrase
    return f"{response.status_code}: {_one_line(message)}"


def _one_line(text: object) -> str:
    """Make a server's message safe to print in a terminal: truncate it, and replace control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in str(text)[:300])
