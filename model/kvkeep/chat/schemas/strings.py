"""Turns the schema of a string into a terminal for its bare text, which has no quotes and no escapes."""

from collections.abc import Mapping
from typing import Any

from kvkeep.chat.schemas.lark import ANY, quoted, regex

KEYWORDS = ("const", "minLength", "maxLength", "pattern", "format")
_DAYS = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DATE = rf"(\d{{4}}-({_DAYS})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL, _OCTET, _HEX = (
    r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?",
    r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)",
    "[0-9a-fA-F]",
)
_GROUP, _CLOCK = _HEX + "{1,4}", r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# The formats that llguidance knows in JSON. Some of these allow only a format's usual spellings.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*(#[\w.~:/?@!$&'()*+,;=-]*)?",
}


class UnenforceableError(ValueError):
    """A schema has a keyword that the grammar cannot enforce."""


def is_free(schema: Mapping[str, Any]) -> bool:
    return not any(key in schema for key in KEYWORDS)


def bare_text(schema: Mapping[str, Any], is_lenient: bool) -> str:
    """Return a terminal for the unquoted text of a string that fits `schema`.

    An unknown format is skipped with `is_lenient`, and is otherwise an error.
    """
    if "const" in schema:
        return quoted(schema["const"])
    parts, name = [ANY], str(schema.get("format"))
    shortest, longest = (value if type(value := schema.get(key)) is int else None for key in ("minLength", "maxLength"))
    if shortest or longest is not None:
        parts.append(f"/(?s:.{{{shortest or 0},{'' if longest is None else longest}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        parts.append(regex(_anchored(pattern)))
    if name in FORMATS:
        parts.append(regex(FORMATS[name]))
    elif "format" in schema and not is_lenient:
        raise UnenforceableError(f"Unknown format: {name:.80}")
    return " & ".join(parts)


def _anchored(pattern: str) -> str:
    """Convert a schema's `pattern`, which may match anywhere in a string, to a pattern for the whole string."""
    has_end = pattern.endswith("$") and (len(pattern) - len(pattern[:-1].rstrip("\\"))) % 2 == 1
    before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern.startswith("^"), has_end))
    return f"{before}(?:{pattern[: -1 if has_end else None].removeprefix('^')}){after}"
