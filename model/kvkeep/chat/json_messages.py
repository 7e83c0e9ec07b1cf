"""Reads messages from the JSON form that clients send."""

import json
import re
from collections.abc import Mapping
from itertools import compress, count, filterfalse, groupby, repeat
from typing import Any, cast

from kvkeep.chat.messages import Call, Message, Role
from kvkeep.errors import InputError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
REASONING = ("reasoning_content", "reasoning")  # the second is vLLM's and OpenRouter's name
UNUSUAL = ("name", "pin", "tool_calls", "function_call", "refusal", "audio", *REASONING)
SURROGATE = re.compile("[\ud800-\udfff]")


def read_messages(given: Any, param: str = "messages", unseen: set[str] | None = None) -> list[Message]:
    """Convert a request's JSON messages to `Message`s. Raises InputError if one is malformed.

    Unknown fields are ignored, because clients send a reply back with all the fields that it came with.

    Content that is not text is refused, unless the set `unseen` is given. Such content is then left out and named in
    that set, and is refused only in a user message that ends the history. Refusing it elsewhere would block the chat
    for good, since clients resend it with each turn.

    A request may have tens of thousands of messages. So plain ones are read a field at a time across all messages,
    which avoids a Python-level loop, and only the others are read one by one.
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
    for key in set().union(*given).intersection(UNUSUAL):
        unusual.update(compress(count(), column(key)))
    if unseen is not None and _has_surrogate("".join(filterfalse(str.isascii, compress(contents, roles)))):
        unusual.update(index for index, role in enumerate(roles) if role and _has_surrogate(contents[index]))
    last = next((at for at in reversed(range(len(given))) if given[at].get("role") not in ("system", "developer")), 0)
    rows = zip(roles, contents, *map(repeat, Message._field_defaults.values()), strict=False)
    messages = cast(list[Message], list(map(tuple.__new__, repeat(Message), rows)))
    for index in sorted(unusual):
        is_question = index == last and given[index].get("role") == "user"
        try:
            messages[index] = _read_message(given[index], None if is_question else unseen)
        except InputError as error:
            raise InputError(f"{param}[{index}] {error}", param) from None
    for index in (index for index in unusual if len(messages[index].calls) > 1):
        after = slice(index + 1, index + 1 + len(messages[index].calls))
        messages[after] = in_order_of_calls(messages[index], messages[after], given[after])
    return messages


def in_order_of_calls(reply: Message, following: list[Message], given: list[Any]) -> list[Message]:
    """Return `following` with its leading tool results sorted into the order of the reply's calls.

    The model does not see the client's ids, so only the order says which call a result answers. `given` has the same
    messages as JSON.
    """
    places = {call.id: index for index, call in reversed(list(enumerate(reply.calls)))}
    role, results = next(groupby(following, key=lambda message: message.role), ("", ()))
    answered = [fields.get("tool_call_id") for fields in given[: len(list(results))]]
    if role != "tool" or not all(isinstance(each, str) and each in places for each in answered):
        return following
    order = sorted(range(len(answered)), key=lambda index: places[answered[index]])
    return [*(following[index] for index in order), *following[len(order) :]]


def custom_arguments(text: Any) -> str:
    """Wrap a custom tool's input as JSON arguments. The model sees such a tool as a function of one string, `input`."""
    return json.dumps({"input": text}, ensure_ascii=False)


def _read_message(fields: Mapping[str, Any], unseen: set[str] | None) -> Message:
    role, content = fields.get("role"), fields.get("content")
    calls = fields.get("tool_calls") or [{"function": each} for each in [fields.get("function_call")] if each]
    name, pin = fields.get("name") or "", fields.get("pin") or False
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"has the role {role!r:.80}; use one of {', '.join(ROLES)}")
    if calls and (role != "assistant" or type(calls) is not list):
        raise InputError("has tool_calls, which must be a list, in a message of the assistant's")
    if content is None and role != "assistant" and unseen is None:
        raise InputError("has no content; give it some text")
    if not isinstance(name, str):
        raise InputError(f"has the name {name!r:.80}; give a string")
    if not isinstance(pin, bool):
        raise InputError(f"has the pin {pin!r:.80}; give true or false")
    if fields.get("audio"):
        _leave_out("audio", unseen)
    content = content or fields.get("refusal") or "" if content in (None, "") else content
    text = content if isinstance(content, str) else _join_parts(content, unseen)
    thoughts = (each for each in map(fields.get, REASONING) if role == "assistant" and each and isinstance(each, str))
    name = "" if ROLES[role] == "tool" else name  # the name on a result is the tool's, which only some clients send
    message = Message(ROLES[role], text, name, pin, tuple(map(_read_call, calls)), next(thoughts, ""))
    return message if unseen is None else _mended(message, unseen)


def _read_call(fields: Any) -> Call:
    custom = fields.get("custom") if type(fields) is dict else None
    function = custom or fields.get("function") if type(fields) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str:
        raise InputError('has tool_calls of another form than {"id", "function": {"name", "arguments"}}; correct them')
    arguments = custom_arguments(custom.get("input", "")) if custom else function.get("arguments") or "{}"
    text = arguments if type(arguments) is str else json.dumps(arguments, ensure_ascii=False)
    return Call(function["name"] or "unnamed", text, str(fields.get("id", "")))


def _join_parts(parts: Any, unseen: set[str] | None) -> str:
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise InputError("has content that is neither a string nor a list of parts")
    texts = []
    for part in parts:
        kind = str(part.get("type"))[:80]
        if kind not in ("text", "refusal"):
            _leave_out(f"a part of the type {kind!r}", unseen)
            texts.append(f"[{kind} left out]")  # so that the model can say that it has not seen it
        elif isinstance(part.get(kind), str):
            texts.append(part[kind])
        else:
            raise InputError(f"has a part without its text; give it a string named {kind}")
    return "\n".join(texts)


def _leave_out(what: str, unseen: set[str] | None) -> None:
    if unseen is None:
        raise InputError(f"has {what}, and kvkeep reads only text; send that")
    unseen.add(what)


def _has_surrogate(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def _mended(message: Message, unseen: set[str]) -> Message:
    """Return the message with each lone surrogate replaced by U+FFFD, and note that in `unseen`.

    JavaScript clients leave a lone surrogate where they cut a text in the middle of an emoji.
    """

    def mend(text: str) -> str:
        if text.isascii() or not _has_surrogate(text):
            return text
        unseen.add("a lone surrogate")
        return SURROGATE.sub("\ufffd", text)

    calls = tuple(Call(mend(call.name), mend(call.arguments), call.id) for call in message.calls)
    return Message(message.role, mend(message.content), mend(message.name), message.pin, calls, mend(message.reasoning))
