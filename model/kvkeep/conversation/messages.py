"""A chat's messages, and reading them from the JSON form that clients send."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kvkeep.errors import InputError

Role = Literal["system", "user", "assistant"]
ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
NOT_TEXT = ("tool_calls", "function_call", "audio")


class Message(NamedTuple):
    role: Role
    content: str


def read_messages(given: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Unknown fields are ignored, because clients send a reply back with all the fields that it came with."""
    if not given:
        raise InputError("messages is empty; send at least one message", "messages")
    return [_read_message(fields, f"messages[{index}]") for index, fields in enumerate(given)]


def _read_message(fields: Mapping[str, Any], name: str) -> Message:
    role, content = fields.get("role"), fields.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"{name} has the role {role!r:.80}; use one of {', '.join(ROLES)}", "messages")
    if field := next(filter(fields.get, NOT_TEXT), None):
        raise InputError(f"{name} has {field}, and kvkeep reads only text; leave it out", "messages")
    if content is None:
        raise InputError(f"{name} has no content; give it some text", "messages")
    return Message(ROLES[role], content if isinstance(content, str) else _join_parts(content, name))


def _join_parts(parts: Sequence[Mapping[str, Any]], name: str) -> str:
    for part in parts:
        if part.get("type") != "text":
            problem = f"{name} has a part of type {part.get('type')!r:.80}, and kvkeep reads only text"
            raise InputError(f"{problem}; send parts of type 'text'", "messages")
        if not isinstance(part.get("text"), str):
            raise InputError(f"{name} has a part without its text; give it a string named text", "messages")
    return "\n".join(part["text"] for part in parts)
