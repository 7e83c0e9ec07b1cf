"""Reads messages from the JSON form that clients send."""

import json
from collections.abc import Mapping
from itertools import compress, count, groupby, repeat
from typing import Any, cast

from kvkeep.chat.messages import Call, Message, Role
from kvkeep.errors import InputError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
REASONING = ("reasoning_content", "reasoning")  # the second is vLLM's and OpenRouter's name
REFUSED = {"function_call": "send it as tool_calls", "audio": "kvkeep reads only text, so leave it out"}


def read_messages(given: Any, param: str = "messages") -> list[Message]:
    """Unknown fields are ignored, because clients send a reply back with all the fields that it came with.

    A client may send tens of thousands with each request. So the plain ones are read a column at a time, with no loop
    in Python, and only the others one by one.
    """
    if type(given) is not list or not set(map(type, given)) <= {dict}:
        raise InputError(f'{param} must be a list of objects, such as {{"role": "user", "content": "Hi"}}', param)
    if not given:
        raise InputError(f"{param} is empty; send at least one message", param)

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
    for key in set().union(*given).intersection(("name", "pin", "tool_calls", *REASONING, *REFUSED)):
        unusual.update(compress(count(), column(key)))
    rows = zip(roles, contents, *map(repeat, Message._field_defaults.values()), strict=False)
    messages = cast(list[Message], list(map(tuple.__new__, repeat(Message), rows)))
    for index in sorted(unusual):
        try:
            messages[index] = _read_message(given[index])
        except InputError as error:
            raise InputError(f"{param}[{index}] {error}", param) from None
    for index in (index for index in unusual if len(messages[index].calls) > 1):
        after = slice(index + 1, index + 1 + len(messages[index].calls))
        messages[after] = in_order_of_calls(messages[index], messages[after], given[after])
    return messages


def in_order_of_calls(reply: Message, following: list[Message], given: list[Any]) -> list[Message]:
    """Sort the results that follow a reply. The model sees no ids, so only the order says which call each answers."""
    ids = [call.id for call in reply.calls]
    role, results = next(groupby(following, key=lambda message: message.role), ("", ()))
    answered = [fields.get("tool_call_id") for fields in given[: len(list(results))]]
    if role != "tool" or not all(each in ids for each in answered):
        return following
    order = sorted(range(len(answered)), key=lambda index: ids.index(answered[index]))
    return [*(following[index] for index in order), *following[len(order) :]]


def _read_message(fields: Mapping[str, Any]) -> Message:
    role, content, calls = fields.get("role"), fields.get("content"), fields.get("tool_calls") or []
    name, pin = fields.get("name") or "", fields.get("pin") or False
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"has the role {role!r:.80}; use one of {', '.join(ROLES)}")
    if field := next(filter(fields.get, REFUSED), None):
        raise InputError(f"has {field}; {REFUSED[field]}")
    if calls and (role != "assistant" or type(calls) is not list):
        raise InputError("has tool_calls, which must be a list, in a message of the assistant's")
    if content is None and role != "assistant":
        raise InputError("has no content; give it some text")
    if not isinstance(name, str):
        raise InputError(f"has the name {name!r:.80}; give a string")
    if not isinstance(pin, bool):
        raise InputError(f"has the pin {pin!r:.80}; give true or false")
    text = "" if content is None else content if isinstance(content, str) else _join_parts(content)
    thoughts = (each for each in map(fields.get, REASONING) if role == "assistant" and each and isinstance(each, str))
    name = "" if role == "tool" else name  # the name on a tool's result is the tool's, which only some clients send
    return Message(ROLES[role], text, name, pin, tuple(map(_read_call, calls)), next(thoughts, ""))


def _read_call(fields: Any) -> Call:
    function = fields.get("function") if type(fields) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str or not function["name"]:
        raise InputError('has tool_calls of another form than {"id", "function": {"name", "arguments"}}; correct them')
    arguments = function.get("arguments") or "{}"
    text = arguments if type(arguments) is str else json.dumps(arguments, ensure_ascii=False)
    return Call(function["name"], text, str(fields.get("id", "")))


def _join_parts(parts: Any) -> str:
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise InputError("has content that is neither a string nor a list of parts")
    for part in parts:
        if part.get("type") != "text":
            problem = f"has a part of type {part.get('type')!r:.80}, and kvkeep reads only text"
            raise InputError(f"{problem}; send parts of type 'text'")
        if not isinstance(part.get("text"), str):
            raise InputError("has a part without its text; give it a string named text")
    return "\n".join(part["text"] for part in parts)
