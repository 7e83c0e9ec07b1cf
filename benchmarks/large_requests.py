"""Requests for `stress.py large`, each at or far past one of the server's limits."""

from collections.abc import Iterator
from typing import Any

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PATHS = "/generate", CHAT, RESPONSES, MESSAGES
QUICK = {"policy": "sink:window=64", "skim": 64}  # so that a request which is taken has little to read
ASK = [{"role": "user", "content": "Hi"}]
Json = dict[str, Any]


def _body(path: str, messages: list[Any], **more: Any) -> Json:
    own = {"input": messages, "max_output_tokens": 8} if path == RESPONSES else {"messages": messages, "max_tokens": 8}
    return own | QUICK | more


def _chatter(count: int, text: str) -> list[Json]:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at in range(count | 1)]


def _calls(path: str, ids: list[str], arguments: str = "{}") -> list[Json]:
    """A question, one reply with a call for each id, and their results in reverse."""
    made: list[Json]
    if path == RESPONSES:
        made = [{"type": "function_call", "call_id": id, "name": "f", "arguments": arguments} for id in ids]
        return ASK + made + [{"type": "function_call_output", "call_id": id, "output": "r"} for id in ids[::-1]]
    if path == MESSAGES:
        made = [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]
        results = [{"type": "tool_result", "tool_use_id": id} for id in ids[::-1]]
        return [*ASK, {"role": "assistant", "content": made}, {"role": "user", "content": results}]
    made = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": "r"} for id in ids[::-1]]
    return [*ASK, {"role": "assistant", "tool_calls": made}, *results]


def _with_schema(path: str, schema: Json) -> Json:
    format = {"type": "json_schema", "schema": schema}
    field = {RESPONSES: {"text": {"format": format}}, MESSAGES: {"output_format": format}}
    return _body(path, ASK, **field.get(path, {"response_format": format}))


def large_requests(text: str) -> Iterator[tuple[str, str, Json]]:
    """Yield each request's name, path and body."""
    for path in PATHS:
        yield "a? 20,000 times", path, _with_schema(path, {"type": "string", "pattern": "a?" * 20_000})
        yield "16,000 calls", path, _body(path, _calls(path, list(map(str, range(16_000)))))
        yield "200,000 messages", path, _body(path, _chatter(200_000, "a"))
        yield "10,000 messages", path, _body(path, _chatter(10_000, "one two three"))
        yield "an id of 7 MB", path, _body(path, _calls(path, ["a" * 7_000_000])[:2])
    yield "a? 200,000 times", CHAT, _with_schema(CHAT, {"type": "string", "pattern": "a?" * 200_000})
    yield "a schema that never compiles", CHAT, _with_schema(CHAT, {"type": "integer", "multipleOf": 99_999_989})
    yield "an ambiguous grammar", CHAT, _body(CHAT, ASK, grammar="root ::= root root | [a-z]")
    yield "160,000 calls", CHAT, _body(CHAT, _calls(CHAT, list(map(str, range(160_000))))[:2])
    yield "2,000,000 messages", CHAT, _body(CHAT, _chatter(2_000_000, "a"))
    yield "32,000 messages", CHAT, _body(CHAT, _chatter(32_000, "a"))
    yield "1,100,000 lists", CHAT, _body(CHAT, ASK, user=[[0]] * 550_000)
    yield "arguments of 2,000,000 lists", CHAT, _body(CHAT, _calls(CHAT, ["a"], f"[{'[],' * 2_000_000}0]"))
    yield "500,000 unknown fields", "/generate", dict.fromkeys(range(500_000), 0)
    yield "200,000 tools", MESSAGES, _body(MESSAGES, ASK, tools=[{"type": "x"}] * 200_000)
    yield "250,000 characters", "/tokenize", {"prompt": text[:250_000], "with_pieces": True}
