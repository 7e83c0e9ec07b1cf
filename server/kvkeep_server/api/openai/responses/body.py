"""The body of POST /v1/responses, and its translation to a chat's history."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from kvkeep.chat.json_messages import in_order_of_calls, read_messages
from kvkeep.chat.messages import Message
from kvkeep.chat.replies import fields
from kvkeep.errors import InputError
from kvkeep_server.api.openai.chat_fields import ChatFields
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Receipt, StoredResponse

TEXT_PARTS, PLAIN = ("input_text", "output_text", "text"), {"type": "text"}
REPEATED = {"max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning", "tool_choice"}


class Tool(fields.Function):
    type: Literal["function"]


class NamedChoice(fields.Named):
    type: Literal["function"]

    def for_chat(self) -> fields.NamedChoice:
        return fields.NamedChoice(type="function", function=self)


class AllowedChoice(fields.Tolerant):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(fail_fast=True)


class TextFormat(fields.JsonSchema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None


class Text(fields.Tolerant):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponseBody(ChatFields):
    input: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(
        [], description="Text, or messages, function calls and their outputs."
    )
    instructions: str | None = Field(None, description="The system message. Send it with each request.")
    previous_response_id: str | None = Field(None, description="Go on from this response.")
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = Field([], fail_fast=True, description="Of the type function.")
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    text: Text = Text()
    truncation: Literal["auto", "disabled"] = Field("auto", description="disabled refuses to evict any of the input.")
    # Nothing is encrypted, and the session keeps the reasoning, so asking for that is harmless.
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field({}, max_length=16)
    store: bool = Field(True, description="false keeps it off the disk. Its id then cannot be used.")

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        kinds = [("tools", tool.get("type")) for tool in self.tools if tool.get("type") != "function"]
        kinds += [("include", each) for each in self.include if each != "reasoning.encrypted_content"]
        for param, kind in kinds:
            raise _unsupported(param, f"{param} has {kind!r:.80}")

    def choice(self) -> fields.ToolChoice:
        if isinstance(choice := self.tool_choice, AllowedChoice):
            allowed = fields.AllowedTools(mode=choice.mode, tools=[each.for_chat() for each in choice.tools])
            return fields.AllowedChoice(type="allowed_tools", allowed_tools=allowed)
        return choice.for_chat() if isinstance(choice, NamedChoice) else choice

    def format(self) -> fields.ResponseFormat | None:
        given = self.text.format
        return fields.ResponseFormat(type=given.type, json_schema=given) if given else None

    def history(self, previous: StoredResponse | None) -> list[Message]:
        """Make the whole history. The previous response's instructions and tools are not carried over."""
        messages = _without_instructions(previous.messages, previous.receipt) if previous else []
        if given := _as_chat_messages(self.input):
            new = read_messages(given, "input")
            messages += in_order_of_calls(messages[-1], new, given) if messages else new
        if not messages:
            raise InputError("input is empty; send some text", "input")
        if not self.instructions:
            return messages
        # Many templates show only one system message.
        own = [messages.pop(0).content] if messages[0].role == "system" else []
        return [Message("system", "\n\n".join([self.instructions, *own])), *messages]

    def to_remember(self) -> dict[str, Any]:
        """The fields that a response repeats. The instructions and the tools are not among them: its chat has those."""
        format = self.text.format.model_dump(by_alias=True, exclude_unset=True) if self.text.format else PLAIN
        strict = [tool.get("strict") for tool in self.tools]
        own = {"text": {"format": format}, "instructions_length": len(self.instructions or ""), "strict": strict}
        return self.model_dump(include=REPEATED) | own


def _without_instructions(messages: Sequence[Message], receipt: Receipt) -> list[Message]:
    if messages[0].role != "system":
        return list(messages)
    length = json.loads(receipt.request)["instructions_length"]
    own = messages[0].content[length and length + 2 :]
    return [messages[0]._replace(content=own), *messages[1:]] if own else list(messages[1:])


def _as_chat_messages(items: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A reply's reasoning, text and calls are items of their own here, and one message in a chat."""
    messages: list[dict[str, Any]] = []
    thoughts: list[str] = []  # of the reply whose text or calls come next
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        where, kind = f"input[{index}]", item.get("type", "message")
        if kind == "message":
            content = _text(item, "content", where)
            messages.append({"role": item.get("role"), "pin": item.get("pin"), "content": content})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": item})
        elif kind == "function_call_output":
            content = _text(item, "output", where)
            messages.append({"role": "tool", "content": content, "tool_call_id": item.get("call_id")})
        elif kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            thoughts += [text for part in parts if isinstance(part, dict) and isinstance(text := part.get("text"), str)]
        else:
            raise _unsupported("input", f"{where} has the type {kind!r:.80}")
        if thoughts and kind != "reasoning":
            messages[-1].setdefault("reasoning_content", "\n\n".join(thoughts))
            thoughts.clear()
    return messages


def _text(item: dict[str, Any], key: str, where: str) -> Any:
    if not isinstance(parts := item.get(key), list):
        return parts
    for part in parts:
        if not isinstance(part, dict) or part.get("type") not in TEXT_PARTS:
            kind = part.get("type") if isinstance(part, dict) else None
            raise _unsupported("input", f"{where} has a part of the type {kind!r:.80}")
    return [part | {"type": "text"} for part in parts]


def _unsupported(param: str, problem: str) -> ApiError:
    remedy = "it takes text, function tools, their calls and their outputs"
    return ApiError(400, "unsupported_parameter", f"{problem}, which kvkeep does not support; {remedy}", param)
