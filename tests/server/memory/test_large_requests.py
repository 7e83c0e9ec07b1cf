"""A large request is refused early or is worked on beside the event loop, and what it leaves in memory is counted."""

import gc
import json
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvkeep.chat.history import History
from kvkeep.chat.json_messages import in_order_of_calls
from kvkeep.chat.messages import Call, Message
from kvkeep.chat.rendering import template
from kvkeep.chat.rendering.encoder import Encoder
from kvkeep.errors import LimitError
from kvkeep_server import json_limits, limits
from kvkeep_server.memory import session_logs
from serving import serve, wait_until

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PATHS = ["/generate", CHAT, RESPONSES, MESSAGES]
QUICK = {"policy": "window:window=16", "skim": 16}


def body(path, messages, **more):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": 1} | QUICK | more
    return {"messages": messages, "max_tokens": 1} | QUICK | more


def chatter(count, text="one two three"):
    return [{"role": ("user", "assistant")[at % 2], "content": f"{text} {at}"} for at in range(count | 1)]


def calls(path, ids):
    """A question, one reply with a call for each id, and their results in reverse."""
    if path == RESPONSES:
        made = [{"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in ids]
        results = [{"type": "function_call_output", "call_id": id, "output": "r"} for id in ids[::-1]]
    elif path == MESSAGES:
        made = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "f", "input": {}} for id in ids]}
        ]
        results = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": id} for id in ids[::-1]]}]
    else:
        made = [{"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "f"}} for id in ids]}]
        results = [{"role": "tool", "tool_call_id": id, "content": "r"} for id in ids[::-1]]
    return [*chatter(1), *made, *results]


@pytest.mark.parametrize("path", PATHS)
def test_what_is_past_a_limit_is_refused_and_leaves_nothing(server, path, monkeypatch):
    toolkit = server.service.toolkit
    monkeypatch.setattr(toolkit, "limits", replace(toolkit.limits, messages=100))
    refused = {
        "JSON values": body(path, chatter(1), junk=[0] * limits.BODY_VALUES),
        "keys in one object": body(path, chatter(1), junk=dict.fromkeys(range(limits.OBJECT_KEYS + 1))),
        "tool call's id": body(path, calls(path, ["a" * 7_000_000])[:2]),
        "new messages": body(path, calls(path, [str(at) for at in range(50)])),
        "policy has": body(path, chatter(1), policy="sink:" + "a=1," * 5000),
    }
    before = server.metric("session_log_bytes")
    for words, each in refused.items():
        response = server.post(path, json=each)
        assert response.status_code == 413 and words in response.text, response.text[:300]
    assert server.metric("session_log_bytes") == before
    wait_until(lambda: server.metric("request_body_bytes") == 0)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_others_go_on_while_a_huge_history_is_converted(server, monkeypatch, path):
    has_begun, may_end, real = threading.Event(), threading.Event(), History.of

    def held(messages, *more, **named):
        if len(messages) > 100:
            has_begun.set()
            assert may_end.wait(60)
        return real(messages, *more, **named)

    monkeypatch.setattr(History, "of", held)
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.post, path, json=body(path, chatter(limits.MESSAGES + 1)))
        assert has_begun.wait(60)
        for padding in ("", "a" * 70_000):
            server.ok(path, **body(path, chatter(1), metadata={padding: ""}))
        assert not huge.done()
        may_end.set()
        assert huge.result().status_code == 413


def test_calls_that_render_as_too_many_tokens_are_never_tokenised_whole(server, monkeypatch):
    monkeypatch.setattr(Encoder, "encode", None)
    response = server.post(CHAT, json=body(CHAT, calls(CHAT, [str(at) for at in range(4000)])))
    assert response.status_code == 413 and "tokens or more" in response.text


def test_results_are_sorted_without_comparing_each_id_with_all_others():
    class Id(str):
        comparisons, __hash__ = 0, str.__hash__

        def __eq__(self, other):
            Id.comparisons += 1
            return super().__eq__(other)

    numbers = [str(at) for at in range(500)]
    reply = Message("assistant", "", calls=tuple(Call("f", "{}", Id(each)) for each in numbers))
    results, given = [Message("tool", each) for each in numbers], [{"tool_call_id": Id(each)} for each in numbers]
    assert in_order_of_calls(reply, results[::-1], given[::-1]) == results and Id.comparisons <= 2 * len(numbers)


def test_a_template_that_takes_quadratic_time_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(template, "MOST_LOOKUPS", 1000)
    source = "{% for one in messages %}{% for other in messages %}{{ other.role }}{% endfor %}{% endfor %}"
    quadratic = template.Template(tmp_path, source)
    with pytest.raises(LimitError, match="takes too long"):
        quadratic.render(chatter(33))
    assert quadratic.render(chatter(31)) and quadratic.render(chatter(31))


def test_references_cannot_multiply_a_stored_reply(server, monkeypatch):
    reference = {"type": "item_reference", "id": server.ok(RESPONSES, **body(RESPONSES, "Hi"))["output"][0]["id"]}
    monkeypatch.setattr("kvkeep_server.api.openai.responses.stored_items.MOST_REFERRED_BYTES", 2000)
    for count, status in ((3, 200), (30, 413)):
        assert server.post(RESPONSES, json=body(RESPONSES, [reference] * count + chatter(1))).status_code == status


def test_a_streams_body_counts_until_the_stream_ends(server):
    with server.endless(prompt="a" * 1000, **QUICK):
        assert server.metric("request_body_bytes") > 1000
    wait_until(lambda: server.metric("request_body_bytes") == 0)


def test_values_are_counted_as_a_parser_would(monkeypatch):
    def value(depth):
        text = "".join(chance.choices('"\\[]{},:a\u00e9', k=chance.randrange(5)))
        inner = [value(depth - 1) for _ in range(chance.randint(1, 3))] if depth else []
        return chance.choice([inner, {f"{text}{at}": each for at, each in enumerate(inner)}]) if inner else text

    def count(each):
        inner = each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
        return sum(1 + count(one) for one in inner)

    monkeypatch.setattr(json_limits, "PIECE_BYTES", 7)
    chance = random.Random(0)
    for encoding in ["utf-8", "utf-16"] * 25:
        monkeypatch.setattr(json_limits, "MOST_AT_ONCE", chance.choice([-1000, 1000]))  # either parser
        data = json.dumps(given := value(3), ensure_ascii=False).encode(encoding)
        assert json_limits.parse_json(data, "body", count(given)) == given
        with pytest.raises(LimitError):
            json_limits.parse_json(data, "body", count(given) - 1)


HISTORIES = {
    "tiny messages": lambda: chatter(500),
    "wide characters": lambda: chatter(8, "\u4e00" * 1000 + "\U0001f600"),
    "long ids": lambda: calls(CHAT, [f"{at}" + "a" * 50_000 for at in range(20)]),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_the_count_of_a_chats_bytes_covers_what_deleting_it_frees(model, name):
    with serve(model, reuse_prefixes=False) as server:
        tracemalloc.start()
        try:
            reply = server.ok(CHAT, **body(CHAT, HISTORIES[name]()))
            counted, _ = server.metric("session_log_bytes"), gc.collect()
            [resident] = server.service.memory.named.values()
            before, _ = tracemalloc.get_traced_memory()
            server.service.directory._clear(resident)
            gc.collect()
            freed = before - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert reply and freed <= counted < 4 * freed


def test_named_sessions_logs_are_bounded_too_and_come_back(model, monkeypatch):
    monkeypatch.setattr(session_logs, "MOST_BYTES", 200_000)
    with serve(model) as server:
        server.ok(CHAT, **body(CHAT, chatter(1)))
        for at in range(6):
            server.ok("/generate", **body("/generate", calls(CHAT, [f"{at}" + "a" * 60_000]), session_id=f"s{at}"))
        wait_until(lambda: server.metric("session_log_bytes") < 280_000)
        assert server.metric("sessions") == 3
        assert len(server.get("/sessions/s0/messages").json()["messages"][1]["tool_calls"][0]["id"]) == 60_001


def test_a_huge_session_does_not_displace_the_small_ones(model, monkeypatch):
    monkeypatch.setattr(session_logs, "MOST_BYTES", 100_000)
    with serve(model) as server:
        ids = [server.ok(CHAT, **body(CHAT, chatter(count, f"t{count}")))["session_id"] for count in (1, 500, 3)]
        wait_until(lambda: server.metric("session_log_bytes") < 100_000)
        assert [server.get(f"/sessions/{id}").status_code for id in ids] == [200] * 3
