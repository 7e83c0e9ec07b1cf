"""Prepares messages for the chat template. Each one's content is escaped, and wrapped in marks that show where the
template has put it.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvkeep.chat.messages import Message
from kvkeep.chat.rendering.encoder import Encoder
from kvkeep.chat.rendering.tool_style import (
    CALL_ID,
    RESULT_CLOSING,
    RESULT_OPENING,
    ToolStyle,
    instructions,
    template_call,
)

# The marks are lone surrogates, which are refused in input, and each has its message's index.
OPEN, CLOSE, END = "\ud801", "\ud802", "\ud803"
MARK = re.compile(f"([{OPEN}{CLOSE}])([0-9]+){END}")
NO_SYSTEM_MESSAGE = Message("system", "")  # holds the place for tools in a chat that has none


@dataclass(frozen=True)
class Marker:
    """Turns messages into the dictionaries that a chat template takes."""

    encoder: Encoder
    style: ToolStyle
    named_roles: Collection[str]  # the template shows these roles' names. For others they go before the content.
    keeps_space: bool  # a reply keeps its trailing whitespace

    def mark(self, messages: Sequence[Message], tools: list[Any]) -> list[dict[str, Any]]:
        """Mark the messages. `tools` are those that the template cannot render. The system message gets them."""
        marked = [self._marked(message, index) for index, message in enumerate(messages)]
        if tools:
            marked[0]["content"] += ("\n\n" if messages[0].content else "") + instructions(tools)
        elif messages and messages[0] is NO_SYSTEM_MESSAGE:
            del marked[0]  # so that the template's own system message applies
        return marked if self.style.has_tools else _results_as_user_messages(marked)

    def _marked(self, message: Message, index: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": str(message.role)}
        content = message.content
        if message.name and message.role in self.named_roles:
            fields["name"] = self.encoder.escape(message.name)
        elif message.name:
            content = f"{message.name}: {content}" if content else f"{message.name}:"
        content = self.encoder.escape(content, tags_too=message.role == "tool")
        if message.role == "tool":
            fields["tool_call_id"] = CALL_ID
        calls = [self.encoder.escape_value([call.name, call.parsed_arguments()]) for call in message.calls]
        if calls and self.style.has_calls:
            # No mark can follow the last call. The renderer looks for the token that ends the message.
            calls[0][0] = f"{OPEN}{index}{END}{calls[0][0]}"
            opened = f"{OPEN}{index}{END}{content.strip()}" if content.strip() else ""
            return fields | {"content": opened, "tool_calls": [template_call(*call) for call in calls]}
        if calls:
            written = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
            content = "\n".join(filter(None, [content.strip(), self.style.format.write(written)]))
        return fields | {"content": _mark(content, index, message.role == "assistant" and self.keeps_space)}


def _results_as_user_messages(marked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn tools' results into the user's messages. They join a user's text after them, since roles must alternate."""
    joined, follows_result = list[dict[str, Any]](), False
    for message in marked:
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": RESULT_OPENING + message["content"] + RESULT_CLOSING}
        if follows_result and message["role"] == "user":
            joined[-1]["content"] += "\n" + message["content"]
        else:
            joined.append(message)
        follows_result = is_result
    return joined


def _mark(content: str, index: int, to_the_end: bool) -> str:
    """Wrap a message's content in numbered marks, inside any outer whitespace so that the template can still trim it.

    With `to_the_end`, the closing mark goes after the trailing whitespace. A stream is cut at that mark, and must not
    lose the whitespace.
    """
    start = len(content) - len(content.lstrip())
    stop = len(content) if to_the_end else max(start, len(content.rstrip()))
    return f"{content[:start]}{OPEN}{index}{END}{content[start:stop]}{CLOSE}{index}{END}{content[stop:]}"
