"""Rearranges messages whose roles a chat template would drop or refuse. All their text is kept, in order."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from kvkeep.chat.rendering.template import Fields, Template
from kvkeep.chat.rendering.tool_style import RESULT_CLOSING, RESULT_OPENING, ToolStyle, call_id


@dataclass
class Group:
    """A message, and the texts that are to be added to its content. They are joined only once, in linear time."""

    first: dict[str, Any]
    texts: list[str] = field(default_factory=list)

    def joined(self) -> dict[str, Any]:
        return self.first | {"content": "".join([self.first["content"], *self.texts])} if self.texts else self.first


@dataclass(frozen=True)
class ShownRoles:
    """Which system messages and tool results a template renders. kvkeep gives the others another role."""

    system: bool  # at the start
    second_system: bool
    later_system: bool
    stray_result: bool  # one that follows no call

    @classmethod
    def of(cls, template: Template) -> "ShownRoles":
        def shows(*roles: str, in_order: bool = False) -> bool:
            messages = [{"role": role, "content": f"text_{index}"} for index, role in enumerate(roles)]
            messages = [each | {"tool_call_id": call_id(0)} if each["role"] == "tool" else each for each in messages]
            text = template.probe(messages, has_tools="tool" in roles)
            places = [text.find(each["content"]) for each in messages]
            return min(places) >= 0 and (not in_order or places == sorted(places))

        return cls(
            shows("system", "user"),
            shows("system", "system", "user"),
            shows("user", "assistant", "system", "user", in_order=True),
            shows("user", "assistant", "tool"),
        )

    def arrange(self, messages: Fields, style: ToolStyle) -> Fields:
        """Turn the messages that the template would not render into user messages.

        Leading system messages are merged if the template renders only one.
        """
        groups: list[Group] = []
        is_opening, follows_call, follows_result = True, False, False
        for message in _one_call_each(messages) if style.has_calls and not style.format.betweens else messages:
            role = message["role"]
            is_opening &= role == "system"
            follows_call = "tool_calls" in message or (follows_call and role == "tool")
            is_unshown_result = role == "tool" and not (style.has_tools and (follows_call or self.stray_result))
            if is_unshown_result:
                message = {"role": "user", "content": RESULT_OPENING + message["content"] + RESULT_CLOSING}
            elif role == "system" and not (self.system if is_opening else self.later_system):
                message = message | {"role": "user"}
            if follows_result and message["role"] == "user":
                groups[-1].texts += ["\n", message["content"]]
            elif is_opening and groups and not self.second_system:
                groups[-1].texts += ["\n\n", message["content"]]
            else:
                groups.append(Group(message))
            follows_result = is_unshown_result
        return [group.joined() for group in groups]


def alternating(messages: Fields, blank: str) -> Fields:
    """Return the messages with user and assistant roles alternating, user first, as some templates require.

    Consecutive user messages are merged. A missing message is filled in with the content `blank`. Tool calls and their
    results count as part of the assistant's reply.
    """
    groups: list[Group] = []
    is_users_turn = True
    for message in messages:
        role = message["role"]
        if role == "user" and groups and groups[-1].first["role"] == "user":
            groups[-1].texts += ["\n\n", message["content"]]
            continue
        if role != "system" and (role == "user") != is_users_turn:
            groups.append(Group({"role": "user" if is_users_turn else "assistant", "content": blank}))
        if role != "system":
            is_users_turn = role == "assistant" and "tool_calls" not in message
        groups.append(Group(message))
    arranged = [group.joined() for group in groups]
    has_user = any(each["role"] == "user" for each in arranged)
    return arranged if has_user else [*arranged, {"role": "user", "content": blank}]


def _one_call_each(messages: Fields) -> Fields:
    """Split a reply with several calls into one message for each, followed by that call's result.

    This is for templates that allow only one call in a message.
    """
    split: Fields = []
    later_calls: list[Any] = []
    for index, message in enumerate(messages):
        split.append(message)
        if len(calls := message.get("tool_calls", ())) > 1:
            results = list(takewhile(lambda each: each["role"] == "tool", messages[index + 1 : index + 1 + len(calls)]))
            split[-1], later_calls = message | {"tool_calls": calls[:1]}, calls[1 : len(results)]
        elif later_calls:
            split.append({"role": "assistant", "content": "", "tool_calls": [later_calls.pop(0)]})
    return split
