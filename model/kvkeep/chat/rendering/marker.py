"""Prepares messages for the chat template. Each one's content is escaped, and wrapped in marks that show where the
template has put it.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvkeep.chat.formats.notation import Json
from kvkeep.chat.messages import Call, Message
from kvkeep.chat.rendering.encoder import Encoder
from kvkeep.chat.rendering.reasoning import ReasoningPlace
from kvkeep.chat.rendering.roles import ShownRoles
from kvkeep.chat.rendering.template import Fields
from kvkeep.chat.rendering.tool_style import ToolStyle, call_id, instructions, template_call

# The marks are lone surrogates, which are refused in input, and each has its message's index. CALL is in the name
# of a reply's first call.
OPEN, CLOSE, CALL, END = "\ud801", "\ud802", "\ud803", "\ud804"
MARK = re.compile(f"([{OPEN}{CLOSE}{CALL}])([0-9]+){END}")
BLANK = f"{OPEN}{10**9}{END}"  # content that leaves no text, and that a template does not refuse as empty
NO_SYSTEM_MESSAGE = Message("system", "")  # holds the place for tools in a chat that has none


@dataclass(frozen=True)
class Marker:
    """Turns messages into the dictionaries that a chat template takes."""

    encoder: Encoder
    style: ToolStyle
    shown_roles: ShownRoles
    reasoning_place: ReasoningPlace
    named_roles: Collection[str]  # the template shows these roles' names. For others they go before the content.
    keeps_space: bool  # a reply keeps its trailing whitespace

    def mark(self, messages: Sequence[Message], tools: list[Any]) -> Fields:
        """Convert messages to the template's dictionaries, with marks around each message's content.

        `tools` are given only if the template has no variable for them, and go into the system message.
        """
        marked, results = list[dict[str, Any]](), 0
        for index, message in enumerate(messages):
            marked.append(
                self._marked(message, index) | ({"tool_call_id": call_id(results)} if message.role == "tool" else {})
            )
            results = results + 1 if message.role == "tool" else 0
        if tools and self.style.takes_tools_in_message:
            marked[0]["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        elif tools:
            marked[0]["content"] += ("\n\n" if messages[0].content else "") + instructions(tools)
        elif messages and messages[0] is NO_SYSTEM_MESSAGE:
            del marked[0]  # so that the template's own system message applies
        return self.shown_roles.arrange(marked, self.style)

    def _marked(self, message: Message, index: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": str(message.role)}
        content, opening = message.content, f"{OPEN}{index}{END}"
        if message.name and message.role in self.named_roles:
            fields["name"] = self.encoder.escape(message.name)
        elif message.name:
            content = f"{message.name}: {content}" if content else f"{message.name}:"
        content = self.encoder.escape(content, tags_too=message.role == "tool")
        calls = [self.encoder.escape_value([call.name, self._arguments(call)]) for call in message.calls]
        if calls and self.style.has_calls:
            # No mark can follow the last call. The renderer looks for the token that ends the message.
            calls[0][0] = f"{CALL}{index}{END}{calls[0][0]}"
            fields["content"] = opening + content.strip() if content.strip() else ""
            fields["tool_calls"] = [template_call(number, *call) for number, call in enumerate(calls)]
        else:
            content = "\n".join(filter(None, [content.strip(), self.style.format.write(calls)])) if calls else content
            fields["content"] = _mark(content, index, message.role == "assistant" and self.keeps_space)
        if not (thought := message.reasoning.lstrip()):
            return fields
        space = message.reasoning.removesuffix(thought)
        return self.reasoning_place.add(fields, space + opening + self.encoder.escape(thought))

    def _arguments(self, call: Call) -> Any:
        """Return a call's arguments for the template.

        Those of a call that was cut short are raw text, which only a JSON notation can show. Other notations get `{}`.
        """
        arguments = call.parsed_arguments()
        return arguments if isinstance(arguments, dict) or isinstance(self.style.format.notation, Json) else {}


def _mark(content: str, index: int, to_the_end: bool) -> str:
    """Wrap a message's content in numbered marks, inside any outer whitespace so that the template can still trim it.

    With `to_the_end`, the closing mark goes after the trailing whitespace. A stream is cut at that mark, and must not
    lose the whitespace.
    """
    start = len(content) - len(content.lstrip())
    stop = len(content) if to_the_end else max(start, len(content.rstrip()))
    return f"{content[:start]}{OPEN}{index}{END}{content[start:stop]}{CLOSE}{index}{END}{content[stop:]}"
