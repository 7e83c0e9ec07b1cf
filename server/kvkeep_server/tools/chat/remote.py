"""The terminal chat's HTTP client. It owns one session on the server, and deletes it when the chat ends."""

import contextlib
import json
import secrets
from collections.abc import Generator, Iterator
from typing import Any, Self

import httpx

from kvkeep.errors import InputError
from kvkeep_server.tools.events import events


class RefusedError(InputError):
    """The server was reached, but it refused the request or did not finish the reply."""


class RemoteSession:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url, self._id, self.begun = url, f"chat-{secrets.token_hex(8)}", False
        # The key may come from the server's environment variable, which can list several. Use the first.
        headers = (
            {b"Authorization": f"Bearer {api_key.split(',')[0].strip()}".encode(errors="replace")} if api_key else {}
        )
        with self._reaching():
            root = url.rstrip("/").removesuffix("/v1")
            self._http = httpx.Client(base_url=root, headers=headers, timeout=httpx.Timeout(None, connect=5))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.closing(self._http), contextlib.suppress(InputError):
            self.forget()

    def model(self) -> str:
        with self._reaching():
            return _checked(self._http.get("/v1/models", timeout=10)).json()["data"][0]["id"]

    def turn(self, **body: Any) -> Generator[dict[str, Any], None, None]:
        """Run a turn, and yield the events that /generate streams. Closing the generator stops the turn."""
        self.begun = True
        # Send ASCII-escaped JSON. Terminal input may not be valid UTF-8, and the server has a clear error for that.
        content = json.dumps({"session_id": self._id, "stream": True} | body)
        with self._reaching(), self._http.stream("POST", "/generate", content=content) as response:
            is_done = False
            for event in events(_checked(response)):
                if "error" in event:
                    raise RefusedError(event["error"]["message"])
                is_done = event.get("done", False)
                yield event
        if not is_done:
            raise RefusedError("the reply broke off; try again")

    def cache(self) -> dict[str, Any] | None:
        """Return the server's description of the session's cache, or None if no turn has been kept yet."""
        with self._reaching():
            response = self._http.get(f"/sessions/{self._id}")
            return None if response.status_code == 404 else _checked(response).json()["cache"]

    def resolve(self, policy: str | None) -> dict[str, Any]:
        """Have the server check a policy and fill in its defaults, using a throwaway turn outside the session."""
        with self._reaching():
            body = json.dumps({"prompt": "a", "max_tokens": 0, "policy": policy})
            return _checked(self._http.post("/generate", content=body)).json()["cache"]["policy"]

    def forget(self) -> None:
        if self.begun:
            with self._reaching():
                self._http.delete(f"/sessions/{self._id}", timeout=10)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        """Turn a connection error or a malformed response into an InputError that says no server answers."""
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError, KeyError, TypeError) as error:
            problem = f"no kvkeep server answers at {self.url} ({error or type(error).__name__})"
            raise InputError(f"{problem}; start `kvkeep serve`, or give --url", "url") from error


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    raise RefusedError(json.loads(response.read())["error"]["message"])
