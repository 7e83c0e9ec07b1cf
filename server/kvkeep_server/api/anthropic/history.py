"""Reads Anthropic's messages, which are lists of content blocks, as a chat's messages."""

import re
from collections.abc import Iterator
from typing import Any

from kvkeep.chat.json_messages import read_messages
from kvkeep.chat.messages import Message
from kvkeep.errors import InputError
from kvkeep_server.api.unused_fields import left_out

Block = dict[str, Any]
ROLES = ("user", "assistant", "system")
KINDS: dict[type, str] = {str: "a string", dict: "an object"}
# Claude Code begins its system prompt with this header, which is meant for the API. It differs from chat to chat.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class HistoryReader:
    """Reads one request's messages. A block that is not text is left out, and then named in `warnings`."""

    def __init__(self) -> None:
        self._left_out: dict[str, None] = {}
        self._unseen: set[str] = set()  # what `read_messages` has left out

    @property
    def warnings(self) -> list[str]:
        reason = "kvkeep reads only text, so the model did not see it"
        blocks = [f"a block of the type {kind!r:.80}" for kind in list(self._left_out)[:16]]
        return [left_out(what, reason) for what in (*blocks, *sorted(self._unseen))]

    def read(self, system: Any, given: Any) -> list[Message]:
        if type(given) is not list or not given:
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hi"}]', "messages")
        try:
            text = BILLING_LINE.sub("", self._text(system)) if system else ""
            messages = [{"role": "system", "content": text}] if text else []
        except InputError as error:
            raise InputError(f"system {error}", "system") from None
        for index, fields in enumerate(given):
            try:
                messages += self._messages(fields, is_last=index == len(given) - 1)
            except InputError as error:
                raise InputError(f"messages[{index}] {error}", "messages") from None
        return read_messages(messages, unseen=self._unseen)

    def _messages(self, fields: Any, is_last: bool) -> Iterator[dict[str, Any]]:
        """Convert one Anthropic message to OpenAI's form.

        Each tool result in it is yielded first, as its own message.
        """
        if type(fields) is not dict or fields.get("role") not in ROLES:
            raise InputError(f"needs a role; use one of {', '.join(ROLES)}")
        blocks, own = _blocks(fields.get("content")), {"role": fields["role"], "pin": fields.get("pin") is True}
        if fields["role"] == "assistant":
            yield own | self._reply(blocks)
            return
        results = [block for block in blocks if block["type"] == "tool_result"]
        for block in results:
            text = self._text(block.get("content") or "")
            has_failed = block.get("is_error") or block.get("status") == "failed"
            answers = {"role": "tool", "tool_call_id": _field(block, "tool_use_id", str)}
            yield own | answers | {"content": f"Error: {text}" if has_failed else text}
        if (others := [block for block in blocks if block["type"] != "tool_result"]) or not results:
            # A reply to the user's own newest message would be wrong without it. An older one must not block the chat.
            yield own | {"content": self._text(others, must_be_text=is_last and not results)}

    def _reply(self, blocks: list[Block]) -> dict[str, Any]:
        text, thoughts, calls = "", "", []
        for block in blocks:
            if block["type"] == "text":
                text += _field(block, "text", str)
            elif block["type"] == "thinking":
                thoughts += _field(block, "thinking", str)
            elif block["type"] == "tool_use":
                function = {"name": _field(block, "name", str), "arguments": _field(block, "input", dict)}
                calls.append({"id": _field(block, "id", str), "function": function})
            else:
                self._left_out[block["type"]] = None
        return {"content": text, "reasoning_content": thoughts, "tool_calls": calls}

    def _text(self, content: Any, must_be_text: bool = False) -> str:
        texts = []
        for block in _blocks(content):
            source = block["source"] if type(block.get("source")) is dict else {}
            if block["type"] == "text":
                texts.append(_field(block, "text", str))
            elif block["type"] == "search_result" or source.get("type") in ("text", "content"):
                texts += [block[name] for name in ("title", "source", "context") if type(block.get(name)) is str]
                body = source.get("data", source.get("content")) if source else block.get("content")
                texts.append(self._text(body, must_be_text))
                if type(block.get("citations")) is dict and block["citations"].get("enabled"):
                    self._left_out["citations"] = None
            elif must_be_text:
                raise InputError(f"has a block of the type {block['type']!r:.80}; kvkeep reads only text, so send that")
            else:
                self._left_out[block["type"]] = None
        return "\n".join(texts)


def _blocks(content: Any) -> list[Block]:
    if type(content) is str:
        return [{"type": "text", "text": content}]
    if type(content) is not list or not all(type(each) is dict and type(each.get("type")) is str for each in content):
        raise InputError("needs content that is a string, or a list of blocks that each have a type")
    return content


def _field(block: Block, name: str, kind: type) -> Any:
    if type(block.get(name)) is not kind or (name == "name" and not block[name]):
        raise InputError(f"has a {block['type']} block without its {name}; give {KINDS[kind]}")
    return block[name]
