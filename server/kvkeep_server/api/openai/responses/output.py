"""A reply as OpenAI's response object, whole or as a stream of events."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from kvkeep.chat.messages import Message
from kvkeep.chat.replies.parts import CallStarted, Part, Reasoning, Text, parts_of
from kvkeep_server.api.openai.responses.body import TOOLS
from kvkeep_server.api.openai.tools import InputReader, Toolset
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Receipt, StoredResponse

Json = dict[str, Any]
# For each kind of item: how its id begins, and the name of the events for its text.
KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "content": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
    "custom": ("ctc", "custom_tool_call_input"),
}


def response(id: str, stored: StoredResponse, reply: Message | None) -> Json:
    """Make a response object. Without `reply`, it is still in progress."""
    (opening, *_), tools_json, receipt = stored
    asked = json.loads(receipt.request)
    length, strict = asked.pop("instructions_length"), asked.pop("strict")
    functions = zip(json.loads(tools_json or "[]"), strict, strict=False)
    tools = asked.get("tools") or [{"type": "function", "strict": own} | each["function"] for each, own in functions]
    fields = asked | {"id": id, "object": "response", "status": "in_progress", "output": [], "usage": None}
    fields |= {"error": None, "incomplete_details": None, "instructions": opening.content[:length] or None}
    unset = {"parameters": None, "strict": None}
    fields["tools"] = [unset | tool if tool["type"] == "function" else tool for tool in tools]
    if reply is None:
        return fields
    fields["status"] = {"stop": "completed", "length": "incomplete"}.get(receipt.outcome, "cancelled")
    fields["incomplete_details"] = {"reason": "max_output_tokens"} if receipt.outcome == "length" else None
    fields["usage"] = {
        "input_tokens": receipt.prompt_tokens,
        "input_tokens_details": {"cached_tokens": receipt.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": receipt.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": receipt.reasoning_tokens},
        "total_tokens": receipt.prompt_tokens + receipt.completion_tokens,
    }
    return fields | {"output": items_of(id, reply, toolset_of(receipt), receipt.outcome)}


def failed(begun: Json, done: list[Json], failure: ApiError) -> Json:
    """Return a failed response object, given the in-progress object `begun` and the items that were `done`."""
    if failure.code == "context_length_exceeded":
        code = failure.code
    elif failure.status_code == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if failure.status_code in (400, 413) else "server_error"
    return begun | {"status": "failed", "output": done, "error": {"code": code, "message": failure.detail}}


def toolset_of(receipt: Receipt) -> Toolset:
    """Rebuild enough of a stored response's `Toolset` from its receipt to format its calls for the client."""
    return Toolset(TOOLS.validate_python(json.loads(receipt.request).get("tools", [])))


def items_of(response_id: str, reply: Message, tools: Toolset, outcome: str = "stop") -> list[Json]:
    items = Items(response_id, tools)
    list(items.add(parts_of(reply)))
    list(items.end(outcome))
    return items.done


class Items:
    """Builds a response's output items from its reply's parts, and yields the streaming events for each step."""

    def __init__(self, response_id: str, tools: Toolset) -> None:
        self._suffix, self._tools = response_id.removeprefix("resp_"), tools
        self.done: list[Json] = []
        self._kind: str | None = None  # of the open item
        self._texts: list[str] = []
        self._call: Json = {}  # the fields that name the open item, if it is a call
        self._input = InputReader()

    def add(self, parts: Iterable[Part]) -> Iterator[Json]:
        for part in parts:
            if isinstance(part, CallStarted):
                yield from self._close("completed")
                name, namespace, is_custom = self._tools.origin(part.name)
                self._call = {"call_id": part.id, "name": name} | ({"namespace": namespace} if namespace else {})
                self._input = InputReader()
                yield from self._open("custom" if is_custom else "call")
                continue
            kind = "reasoning" if isinstance(part, Reasoning) else "content" if isinstance(part, Text) else self._kind
            if kind and kind != self._kind:
                yield from self._close("completed")
                self._call = {}
                yield from self._open(kind)
            if text := self._input.take(part.text) if kind == "custom" else part.text:
                self._texts.append(text)
                yield self._text_event("delta", delta=text)

    def end(self, outcome: str) -> Iterator[Json]:
        if self._kind is None:  # clients expect a message, even an empty one
            yield from self._open("content")
        yield from self._close("completed" if outcome == "stop" else "incomplete")

    def _open(self, kind: str) -> Iterator[Json]:
        self._kind, self._texts = kind, []
        yield self._event("output_item.added", item=self._item("in_progress"))
        if not self._call:
            yield self._event("content_part.added", item_id=self._id(), content_index=0, part=self._part())

    def _close(self, status: str) -> Iterator[Json]:
        if self._kind is None:
            return
        text, item = "".join(self._texts), self._item(status)
        if self._kind == "call":
            yield self._text_event("done", arguments=text, name=self._call["name"])
        elif self._kind == "custom":
            yield self._text_event("done", input=text)
        else:
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", item_id=self._id(), content_index=0, part=self._part())
        yield self._event("output_item.done", item=item)
        self.done.append(item)

    def _id(self) -> str:
        return f"{KINDS[str(self._kind)][0]}_{self._suffix}_{len(self.done)}"

    def _part(self) -> Json:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._texts)}
        return {"type": "output_text", "text": "".join(self._texts), "annotations": []}

    def _item(self, status: str) -> Json:
        item, parts = {"id": self._id(), "status": status}, [] if status == "in_progress" else [self._part()]
        if self._kind == "call":
            return item | {"type": "function_call", "arguments": "".join(self._texts)} | self._call
        if self._kind == "custom":
            return item | {"type": "custom_tool_call", "input": "".join(self._texts)} | self._call
        if self._kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        return item | {"type": "message", "role": "assistant", "content": parts}

    def _text_event(self, step: str, **fields: Any) -> Json:
        fields |= {} if self._call else {"content_index": 0}
        fields |= {"logprobs": []} if self._kind == "content" else {}
        return self._event(f"{KINDS[str(self._kind)][1]}.{step}", item_id=self._id(), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "output_index": len(self.done), **fields}
