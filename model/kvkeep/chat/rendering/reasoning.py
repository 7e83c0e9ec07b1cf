"""Finds where a chat template looks for a reply's reasoning, and puts it there."""

from dataclasses import dataclass
from typing import Any

from kvkeep.chat.rendering.template import Template
from kvkeep.chat.rendering.tool_style import call_id, template_call

FIELDS = ("reasoning_content", "thinking", "reasoning", "content")  # Mistral's templates take it as a part of the last


@dataclass(frozen=True)
class ReasoningPlace:
    """The field of a message from which a template takes the reasoning."""

    field: str = FIELDS[0]
    allows_content: bool = True  # a message with calls may have content too. gpt-oss's template refuses that.

    @classmethod
    def of(cls, template: Template) -> "ReasoningPlace":
        def shows(field: str, content: str) -> bool:
            reply = {"role": "assistant", "content": content, "tool_calls": [template_call(0, "b", {})]}
            result = {"role": "tool", "content": "c", "tool_call_id": call_id(0)}
            messages = [{"role": "user", "content": "a"}, cls(field).add(reply, "some_thought"), result]
            before, shown, _ = template.probe(messages, has_tools=True).partition("some_thought")
            # A template that knows no parts prints the list of them.
            return bool(shown) and not before.endswith(("'", '"'))

        field = next((field for field in FIELDS if shows(field, "")), None)
        return cls(field, shows(field, "d")) if field else cls()

    def add(self, message: dict[str, Any], reasoning: str) -> dict[str, Any]:
        content = message["content"]
        if self.field == "content":
            parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
            return message | {"content": parts if content else parts[:1]}
        if content and "tool_calls" in message and not self.allows_content:
            return message | {"content": "", self.field: f"{reasoning}\n\n{content}"}
        return message | {self.field: reasoning}
