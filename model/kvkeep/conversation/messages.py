"""A chat's messages, and reading them from the JSON form that clients send."""

from collections.abc import Mapping, Sequence
from itertools import compress, count, repeat
from typing import Any, Literal, NamedTuple, cast

from kvkeep.errors import InputError

Role = Literal["system", "user", "assistant"]
ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
NOT_TEXT = ("tool_calls", "function_call", "audio")


class Message(NamedTuple):
    role: Role
    content: str
    name: str = ""  # the speaker's
    pin: bool = False


def read_messages(given: Any) -> list[Message]:
    """Unknown fields are ignored, because clients send a reply back with all the fields that it came with.

    A client may send tens of thousands with each request. So the plain ones are read a column at a time, with no loop
    in Python, and only the others one by one.
    """
    if type(given) is not list or not set(map(type, given)) <= {dict}:
        raise InputError('messages must be a list of objects, such as {"role": "user", "content": "Hi"}', "messages")
    if not given:
        raise InputError("messages is empty; send at least one message", "messages")

    def column(key: str) -> list[Any]:
        return list(map(dict.get, given, repeat(key)))

    roles, contents, unusual = column("role"), column("content"), set[int]()
    if set(map(type, roles)) == set(map(type, contents)) == {str}:
        roles = list(map(ROLES.get, roles))
    else:
        pairs = zip(roles, contents, strict=True)
        roles = [ROLES.get(role) if type(role) is type(content) is str else None for role, content in pairs]
    if not all(roles):
        unusual.update(index for index, role in enumerate(roles) if not role)
    for key in set().union(*given).intersection(("name", "pin", *NOT_TEXT)):
        unusual.update(compress(count(), column(key)))
    rows = zip(roles, contents, repeat(""), repeat(False))
    messages = cast(list[Message], list(map(tuple.__new__, repeat(Message), rows)))
    for index in sorted(unusual):
        messages[index] = _read_message(given[index], f"messages[{index}]")
    return messages


def _read_message(fields: Mapping[str, Any], where: str) -> Message:
    role, content = fields.get("role"), fields.get("content")
    name, pin = fields.get("name") or "", fields.get("pin") or False
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"{where} has the role {role!r:.80}; use one of {', '.join(ROLES)}", "messages")
    if field := next(filter(fields.get, NOT_TEXT), None):
        raise InputError(f"{where} has {field}, and kvkeep reads only text; leave it out", "messages")
    if content is None:
        raise InputError(f"{where} has no content; give it some text", "messages")
    if not isinstance(name, str):
        raise InputError(f"{where} has the name {name!r:.80}; give a string", "messages")
    if not isinstance(pin, bool):
        raise InputError(f"{where} has the pin {pin!r:.80}; give true or false", "messages")
    return Message(ROLES[role], content if isinstance(content, str) else _join_parts(content, where), name, pin)


def _join_parts(parts: Any, where: str) -> str:
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise InputError(f"{where} has content that is neither a string nor a list of parts", "messages")
    for part in parts:
        if part.get("type") != "text":
            problem = f"{where} has a part of type {part.get('type')!r:.80}, and kvkeep reads only text"
            raise InputError(f"{problem}; send parts of type 'text'", "messages")
        if not isinstance(part.get("text"), str):
            raise InputError(f"{where} has a part without its text; give it a string named text", "messages")
    return "\n".join(part["text"] for part in parts)


def opening_length(messages: Sequence[Message]) -> int:
    """The number of system messages at the start."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
