"""Converts a response's input items to a chat's messages.

In the Responses API, a reply's reasoning, text and calls are separate items. In a chat they are one message.
"""

import json
from typing import Any

from kvkeep.chat.json_messages import custom_arguments
from kvkeep_server.api.openai.tools import function_name
from kvkeep_server.api.unused_fields import MOST_WARNINGS, left_out
from kvkeep_server.errors import ApiError

Json = dict[str, Any]
TEXT_PARTS = ("input_text", "output_text")
CALLS, RESULTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")
# These would change the next reply. They are refused until a reply follows them, and then left out like any other.
ORDERS = {
    "configuration_update": "send its settings as fields of the request",
    "compaction_trigger": "the policy bounds the cache, so leave it out",
}


def kind_of(item: Json) -> str:
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


class ItemReader:
    """Converts one request's items to `messages`. An item that the model cannot read is left out, with a warning."""

    def __init__(self, items: list[Json]) -> None:
        self.messages: list[Json] = []  # in the form of a chat completion's
        self.tools: list[Any] = []  # those that items add to the request's own
        self._warnings: dict[str, None] = {}
        self._thoughts: list[str] = []  # of the reply whose text or calls come next
        replies = (at for at, item in enumerate(items) if item.get("role") == "assistant" or kind_of(item) in CALLS)
        last_reply = max(replies, default=-1)
        for index, item in enumerate(items):
            kind = kind_of(item)
            if kind in ORDERS and index > last_reply:
                problem = f"input[{index}] has the type {kind!r}, which kvkeep cannot honour"
                raise ApiError(400, "unsupported_parameter", f"{problem}; {ORDERS[kind]}", "input")
            if kind == "item_reference" and index == len(items) - 1:
                problem = f"input[{index}] is an item_reference to {item.get('id')!r:.80}, which is not stored"
                raise ApiError(400, "invalid_input", f"{problem}; send the item itself", "input")
            self._read(kind, item)

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)[:MOST_WARNINGS]

    def _read(self, kind: str, item: Json) -> None:
        if kind == "message":
            self._add({"role": item.get("role"), "pin": item.get("pin"), "content": _content(item.get("content"))})
        elif kind in CALLS:
            self._add_call(item, custom_arguments(item.get("input", "")) if kind == CALLS[1] else item.get("arguments"))
        elif kind in RESULTS:
            output = item.get("output")
            content = json.dumps(output, ensure_ascii=False) if isinstance(output, dict) else _content(output)
            self._add({"role": "tool", "content": content, "tool_call_id": item.get("call_id")})
        elif kind == "reasoning":
            self._thoughts += (texts := _texts(item.get("content")) or _texts(item.get("summary")))
            if item.get("encrypted_content") and not texts:
                self._warnings[left_out("encrypted reasoning", "kvkeep cannot read it")] = None
        elif kind in ("additional_tools", "tool_search_output"):
            self.tools += tools if isinstance(tools := item.get("tools") or [], list) else [tools]
        else:
            reason = "it is not stored" if kind == "item_reference" else "kvkeep cannot read it"
            self._warnings[left_out(f"an item of the type {kind!r:.80}", reason)] = None

    def _add(self, message: Json) -> None:
        self.messages.append(message)
        self._attach_thoughts()

    def _add_call(self, item: Json, arguments: Any) -> None:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        name = function_name(name, item.get("namespace")) if isinstance(name := item.get("name"), str) else name
        call = {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}
        self.messages[-1].setdefault("tool_calls", []).append(call)
        self._attach_thoughts()

    def _attach_thoughts(self) -> None:
        if self._thoughts:
            self.messages[-1].setdefault("reasoning_content", "\n\n".join(self._thoughts))
            self._thoughts.clear()


def _content(parts: Any) -> Any:
    if not isinstance(parts, list):
        return parts
    return [
        part | {"type": "text"} if type(part) is dict and part.get("type") in TEXT_PARTS else part for part in parts
    ]


def _texts(parts: Any) -> list[str]:
    found = (part.get("text") for part in parts if isinstance(part, dict)) if isinstance(parts, list) else ()
    return [text for text in found if isinstance(text, str)]
