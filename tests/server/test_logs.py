"""The log says what each request did and why it failed, and never holds a user's text."""

import json
import logging
import signal

import pytest

from kvkeep_server.api.native import tokenize
from kvkeep_server.logs.formats import JsonFormatter, TextFormatter
from kvkeep_server.turns import replies
from serving import serve, serve_process, wait_until
from tiny import chat_checkpoint

SECRET = "xyzzy"
ASK = [{"role": "user", "content": f"My word is {SECRET}."}]
WINDOW = {"policy": "window:window=16", "ignore_eos": True}
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
PLUGIN = """
from typing import Literal
from kvkeep import ScoredPolicy

class Quoting(ScoredPolicy):
    name: Literal["quoting"] = "quoting"
    word: str = ""

    def score(self, entries):
        raise KeyError(self.word)
"""


class Lines(logging.Handler):
    """Has each record in both formats."""

    def __init__(self):
        super().__init__()
        self.objects, self.texts = [], []

    def emit(self, record):
        self.texts.append(TextFormatter().format(record))
        self.objects.append(json.loads(JsonFormatter().format(record)))

    def of(self, response):
        id = response.headers["X-Request-ID"]
        return wait_until(lambda: [each for each in self.objects if each.get("request_id") == id and "path" in each])[0]


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "kvkeep")
    logging.getLogger().addHandler(handler := Lines())
    yield handler
    logging.getLogger().removeHandler(handler)
    assert SECRET not in str([handler.objects, handler.texts, caplog.text])


def test_a_turns_line_agrees_with_its_reply(server, lines):
    evicted = 0
    for prompt in (SECRET * 9, "more"):
        response = server.post("/generate", json={"prompt": prompt, "session_id": "s", "max_tokens": 3} | WINDOW)
        line, reply = lines.of(response), response.json()
        assert (line["path"], line["status"], line["level"], line["session"]) == ("/generate", 200, "info", "s")
        assert (line["policy"].split(",")[0], line["tokens_generated"]) == ("window:window=16", 3)
        assert line["tokens_read"] == len(prompt)
        assert (evicted := evicted + line["tokens_evicted"]) == reply["cache"]["evicted"] > 0
    assert f"[{line['request_id']}] method=POST path=/generate status=200 " in lines.texts[-1]


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_chats_line_has_its_cached_tokens(server, lines, path):
    body = {"messages": [{"role": "user", "content": path + SECRET * 20}], "max_tokens": 2}
    first, again = (lines.of(server.post(path, json=body | {"stream": stream})) for stream in (False, True))
    assert first["tokens_cached"] < 20 and again["tokens_cached"] > 100 and again["policy"].startswith("auto:")
    assert first["tokens_read"] + first["tokens_cached"] == again["tokens_read"] + again["tokens_cached"]


def test_a_stream_that_was_left_has_its_counts(server, lines):
    with server.endless(**WINDOW) as stream:
        next(stream.iter_lines())
    line = lines.of(stream)
    assert (line["status"], line["level"], line["tokens_read"]) == (499, "info", 2) and line["tokens_generated"]


REFUSED = [
    ("/generate", {"prompt": "a", "temperature": -1}, "temperature", "greater_than_equal"),
    ("/generate", {"prompt": "a", SECRET: 1}, None, "extra_forbidden"),
    ("/generate", {"prompt": "a", "policy": SECRET}, "policy", "unknown policy ...; the known ones are"),
    ("/generate", {"prompt": "a", "grammar": SECRET}, "grammar", "it is neither GBNF nor Lark at ..."),
    ("/generate", {"prompt": "a", "grammar": f"start: {SECRET}"}, "grammar", "cannot be honoured (..."),
    ("/generate", {"prompt": "a", "max_tokens": 70_000}, "max_tokens", "has 70000 tokens, and the limit is 65536"),
    (CHAT, {"messages": [{"role": SECRET, "content": "a"}]}, "messages", "has the role ...; use one of"),
    (CHAT, {"messages": ASK, "n": SECRET}, "n", "int_type"),
    (CHAT, {"messages": ASK, "logit_bias": {SECRET: 1}}, "logit_bias", "logit_bias has the key ..."),
    ("/v1/responses", {"input": "a", "previous_response_id": SECRET}, "previous_response_id", "there is no response"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, "messages", "a block of the type"),
    (f"/{SECRET}/chat/completions?q={SECRET}", {}, None, "Not Found"),
    (f"/sessions/my%0A{SECRET}/search", {"query": "a"}, "session_id", "string_pattern_mismatch"),
]


@pytest.mark.parametrize(("path", "body", "param", "reason"), REFUSED)
def test_a_refusal_has_its_reason(server, lines, path, body, param, reason):
    line = lines.of(response := server.post(path, json=body))
    assert (line["status"], line["level"]) == (response.status_code, "warning")
    assert (line["error"], line.get("param")) == (response.json()["error"]["code"], param) and reason in line["reason"]


def test_ids_cannot_forge_a_line_or_a_field(server, lines):
    response = server.get("/sessions/a%0AERROR%20status=200", headers={"X-Request-ID": 'a" status=200'})
    assert lines.of(response)["path"] == "/sessions/..." and "status=200" not in "".join(lines.texts)
    assert lines.of(server.get("/sessions/mine", headers={"X-Request-ID": "own-1"}))["path"] == "/sessions/mine"
    assert "[own-1]" in lines.texts[-1]


@pytest.mark.parametrize(("module", "name"), [(replies, "plan_reply"), (tokenize, "_text_tokens")])
def test_a_crash_has_its_traceback_and_the_requests_id(server, lines, monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *given: int(SECRET))
    response = server.post("/generate" if module is replies else "/tokenize", json={"prompt": "a"})
    assert (lines.of(response)["level"], response.json()["error"]["code"]) == ("error", "internal_error")
    [crash] = [each for each in lines.objects if "Traceback" in each["message"]]
    assert crash["request_id"] == response.headers["X-Request-ID"]
    assert "test_logs.py" in crash["message"] and "ValueError" in crash["message"]


def test_a_plug_ins_error_and_parameters_are_not_quoted(model, lines, tmp_path):
    (tmp_path / "quoting.py").write_text(PLUGIN)
    with serve(model, plugin=[str(tmp_path / "quoting.py")]) as server:
        response = server.post("/generate", json={"prompt": "a" * 99, "policy": f"quoting:budget=32,word={SECRET}"})
        assert SECRET in response.text and "word=..." in lines.of(response)["policy"]
    assert "KeyError" in "".join(lines.texts)


def test_another_librarys_record_loses_its_values(caplog):
    record = logging.makeLogRecord({"name": "asyncio", "msg": f"Task failed\nfuture: {SECRET}", "levelname": "ERROR"})
    record.exc_info = ValueError, ValueError(SECRET), None
    for formatter in (TextFormatter(), JsonFormatter()):
        assert SECRET not in (text := formatter.format(record)) and "Task failed" in text and "ValueError" in text


@pytest.mark.slow
def test_the_flags_apply_to_every_line_of_the_process():
    with serve_process(chat_checkpoint(), "--log-format", "json", "--log-level", "WARNING", "--threads", 1) as client:
        client.ok(CHAT, messages=ASK, max_tokens=1)
        client.post(CHAT, json={"messages": []})
        client.process.send_signal(signal.SIGTERM)
        client.process.wait(30)
        [line] = map(json.loads, client.log().splitlines())
    assert (line["status"], line["reason"]) == (400, "... is empty; send at least one message")
