"""The line that the log has for each request."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kvkeep.policies.base import Policy
from kvkeep_server.logs.formats import as_text
from kvkeep_server.logs.redaction import LEFT_OUT, is_own_name

MOST_SEGMENTS = 8  # of a path
logger = logging.getLogger("kvkeep")


@dataclass
class RequestLine:
    """What is known about one request so far. The layers that serve the request fill it in, and the gate writes it."""

    method: str = ""
    path: str = ""
    status: int | None = None  # a stream's is how it ended, since its HTTP status is sent before that is known
    session: str | None = None  # a valid id
    policy: Policy | None = None
    tokens: Counter[str] = field(default_factory=Counter)  # the sums over its turns
    code: str | None = None  # this and the next two describe its error
    param: str | None = None
    reason: str | None = None

    def write(self, seconds: float, route_segments: Collection[str], is_probe: bool) -> None:
        """Log the line. A path is shown only as far as it consists of `route_segments` and the session's id."""
        status = self.status or 500
        level = logging.ERROR if status >= 500 else logging.WARNING if 400 <= status < 499 else logging.INFO
        level = logging.DEBUG if is_probe and status == 200 else level
        if not logger.isEnabledFor(level):
            return
        segments = self.path.split("/", MOST_SEGMENTS)
        path = "/".join(each if each in route_segments or each == self.session else LEFT_OUT for each in segments)
        fields: dict[str, Any] = {
            "method": self.method,
            "path": path,
            "status": status,
            "seconds": round(seconds, 3),
            "session": self.session,
            "policy": self.policy and _spec(self.policy),
            **self.tokens,
            "error": self.code,
            "param": self.param if self.param and is_own_name(self.param) else None,  # not an unknown field's name
            "reason": self.reason,
        }
        fields = {name: value for name, value in fields.items() if value is not None}
        logger.log(level, "%s", as_text(fields), extra={"fields": fields})


def _spec(policy: Policy) -> str:
    """Return the policy's spec, without the values that are free text, as a plug-in's may be."""

    def shown(value: object) -> object:
        return value if isinstance(value, int | float) or (isinstance(value, str) and is_own_name(value)) else LEFT_OUT

    parameters = ",".join(f"{name}={shown(value)}" for name, value in policy.spec().items() if name != "name")
    return f"{policy.name}:{parameters}" if parameters else policy.name
