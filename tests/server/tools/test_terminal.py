"""`kvkeep chat`, as a process, against a real server."""

import dataclasses
import os
import re
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from chat_formats import FAMILIES, model_of
from kvkeep_server.cli import app
from scripted import writing
from serving import KVKEEP, events, free_port, heed_ctrl_c, serve, wait_until


def chat(url, typed, *flags, **options):
    command = [KVKEEP, "chat", "--url", url, "--max-tokens", "20", *flags]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=60, **options)


def test_a_chat_shows_its_cache_switches_policy_and_leaves_no_session(server):
    typed = "hello\n/policy nonsense\n/policy sink:window=8\nagain\n/what\n/new\nanew\n/quit\nnever\n"
    done = chat(server.url, typed, "--policy", "full", "--system", "Be brief.", "--temperature", "0")
    assert done.returncode == 0 and "unknown policy 'nonsense'" in done.stderr
    figures = re.findall(r"^\[(\S+), (\d+) entries, \d+ evicted, first token \d+ ms, \d+ tokens/s", done.stdout, re.M)
    assert [policy for policy, _ in figures] == ["full", *["sink:first=19,window=8,recall=0"] * 2]
    assert figures[1][1] == "27"
    assert "unknown command /what" in done.stdout and not re.search("[\x00-\x08\x1b]", done.stdout)
    assert server.get("/sessions").json()["sessions"] == []


def test_no_server_is_one_line_and_loads_no_torch():
    done = chat(f"http://127.0.0.1:{free_port()}", "hello\n", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert done.returncode == 1 and "start `kvkeep serve`" in line
    assert "httpx" in done.stderr and " torch" not in done.stderr


def test_a_key_is_sent_and_ctrl_c_stops_only_the_reply(chat_model):
    # Without an end token a reply goes on until it is stopped.
    with serve(dataclasses.replace(chat_model(), end_tokens=frozenset()), api_key=["secret"]) as server:
        assert "API key" in chat(server.url, "hello\n").stderr
        command = [KVKEEP, "chat", "--url", server.url, "--api-key", "secret", "--max-tokens", "60000"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
        ) as process:
            process.stdin.write("hello\n")
            process.stdin.flush()
            wait_until(lambda: server.metric("generation_tokens_total") > 0)
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate("/policy\n", timeout=60)
    assert process.returncode == 0 and re.search(r"\[stopped\]\n\[auto:.* entries\]", output)


def test_a_clients_base_url_and_a_byte_that_is_no_text(server):
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    done = chat(f"{server.url}/v1/", "caf\udce9\nhello\n", env=strict, errors="surrogateescape")
    assert done.returncode == 0 and "surrogate" in done.stderr and "entries" in done.stdout


@pytest.mark.parametrize("name", ["gpt-oss", "Qwen3.5", "Gemma 4", "Ministral 3"])
def test_a_thought_comes_apart_from_the_answer_and_no_mark_shows(name):
    model, _ = model_of(name)
    reply = FAMILIES[name].answer.format("Yes.")
    with serve(model) as server, writing(model, reply, reply, reply):
        printed = CliRunner().invoke(app, ["chat", "--url", server.url], input="Well?\n").stdout
        body = {"messages": [{"role": "user", "content": "Well?"}]}
        whole = server.ok("/generate", **body)
        with server.stream("POST", "/generate", json=body | {"stream": True}) as response:
            streamed = list(events(response))
        thought_tokens = whole["usage"]["completion_tokens_details"]["reasoning_tokens"]
        assert server.metric("reasoning_tokens_total", policy="auto") == 3 * thought_tokens
        assert server.get("/health").json()["thinks"]
    *lines, figures = printed.splitlines()[1:]
    assert lines == ["[thinking]", "Hm.", "[answer]", "Yes."] and f"{thought_tokens} tokens of thought" in figures
    for field, text in {"text": reply, "reasoning_content": "Hm.", "content": "Yes."}.items():
        assert whole[field] == "".join(event[field] for event in streamed) == text


def test_no_think_gives_the_answer_alone():
    model, _ = model_of("Qwen3.5")  # its template opens a thought, unless told not to
    with serve(model) as server, writing(model, "Yes."):
        printed = CliRunner().invoke(app, ["chat", "--url", server.url, "--no-think"], input="Well?\n").stdout
    assert printed.splitlines()[1] == "Yes."
