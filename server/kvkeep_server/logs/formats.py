"""Writes log records as text or as JSON lines."""

import contextvars
import json
import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from kvkeep_server.logs.redaction import traceback_of
from kvkeep_server.settings import LogSettings

BARE_VALUE = re.compile(r"[A-Za-z0-9_.:,/=+-]+")
request_id = contextvars.ContextVar[str | None]("request_id", default=None)


def as_text(fields: Mapping[str, Any]) -> str:
    """Write fields as `name=value`. A value that could be taken for more than one is written as a JSON string."""
    texts = {name: str(value) for name, value in fields.items()}
    return " ".join(
        f"{name}={text if BARE_VALUE.fullmatch(text) else json.dumps(text)}" for name, text in texts.items()
    )


class TextFormatter(logging.Formatter):
    """A line of time, level, request id and message. Any further lines of a record are indented."""

    def format(self, record: logging.LogRecord) -> str:
        current = request_id.get()
        heading = f"{self.formatTime(record)} {record.levelname} " + (f"[{current}] " if current else "")
        lines = [*_message(record).splitlines(), *_traceback(record).splitlines()]
        return heading + "\n  ".join(lines)


class JsonFormatter(logging.Formatter):
    """One JSON object on one line, in ASCII. A record's `fields` are keys of that object."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", {})
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        line["message"] = "request" if fields else _message(record)
        optional = {"request_id": request_id.get(), "traceback": _traceback(record)}
        return json.dumps(line | {name: value for name, value in optional.items() if value} | fields)


def _message(record: logging.LogRecord) -> str:
    # Below its first line, asyncio's message or a Python warning shows the values involved, which may be a user's text.
    return record.getMessage() if record.name == "kvkeep" else record.getMessage().partition("\n")[0]


def _traceback(record: logging.LogRecord) -> str:
    return traceback_of(error) if record.exc_info and (error := record.exc_info[1]) else ""


def configure_logs(settings: LogSettings, own_only: bool = False) -> None:
    """Send the process's log to stderr. With `own_only`, other libraries' records keep the handlers that they have."""
    handler, own, level = logging.StreamHandler(), logging.getLogger("kvkeep"), settings.log_level.upper()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    handler.setLevel(level)
    own.setLevel(level)
    own.propagate = not own_only
    (own if own_only else logging.getLogger()).addHandler(handler)
    if not own_only:
        logging.captureWarnings(True)
        # It says where the server listens. Other libraries stay at warnings, since their debug lines can show data.
        logging.getLogger("uvicorn").setLevel(logging.INFO)
