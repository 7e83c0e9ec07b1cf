"""The public library. The oracle is the HTTP server."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from unittest import mock

import numpy as np
import pytest

import kvkeep
from kvkeep.runtime.session import TurnOptions
from kvkeep.session.fields import GenerateFields
from serving import serve, wait_until
from tiny import chat_checkpoint, tiny_chat

SAMPLED = {"max_tokens": 12, "seed": 4, "top_p": 0.9, "ignore_eos": True, "logprobs": True}
ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def runtime():
    with kvkeep.load(chat_checkpoint(), device="cpu", threads=1) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def server():
    with serve(tiny_chat()) as client:
        yield client


def test_turns_forks_files_and_scores_equal_the_servers(runtime, server, tmp_path):
    def check(session, name, **fields):
        expected = server.ok("/generate", session_id=name, **SAMPLED | fields)
        reply = session.generate(**SAMPLED | fields).model_dump(mode="json")
        assert reply | {"timing": None} == {field: expected[field] for field in reply} | {"timing": None}

    session = runtime.session()
    check(session, "a", messages=[{"role": "system", "content": "Be brief."}, *HELLO], policy="sink:window=24")
    check(session, "a", prompt=[5, 6, 7], stop=["zz"], repetition_penalty=1.3)
    server.ok("/sessions/a/fork", session_id="b", policy="h2o:budget=60")
    check(session.fork(policy="h2o:budget=60"), "b", messages=HELLO)
    check(session, "a", prompt="", rebuild=True, policy="keydiff:budget=64")
    assert [each.model_dump() for each in session.messages] == server.get("/sessions/a/messages").json()["messages"]

    session.save(tmp_path / "library.kvkeep")
    (tmp_path / "server.kvkeep").write_bytes(server.get("/sessions/a/export").content)
    assert server.put("/sessions/c", content=(tmp_path / "library.kvkeep").read_bytes()).status_code == 200
    check(runtime.open(tmp_path / "server.kvkeep"), "c", messages=HELLO)
    score = runtime.score("Any text at all", policy="window:window=4")
    assert score.model_dump(mode="json") == server.ok("/score", prompt="Any text at all", policy="window:window=4")


def test_the_options_are_the_fields_of_generate():
    assert {"prompt", *TurnOptions.__annotations__} == {"policy", *GenerateFields.model_fields}


def test_a_stream_joins_to_the_whole_reply(runtime):
    whole, stream = runtime.session().generate("a", **SAMPLED), runtime.session().stream("a", **SAMPLED)
    deltas = list(stream)
    assert "".join(delta.text for delta in deltas) == whole.text == stream.reply.text
    assert [each for delta in deltas for each in delta.logprobs] == whole.logprobs
    assert list(stream) == []


@pytest.mark.parametrize("way", ["break", "close", "keep", "raise"])
def test_leaving_a_stream_early_leaves_the_session_whole(runtime, way):
    session, policy = runtime.session("h2o:budget=24"), "h2o:budget=24"
    if way == "break":
        for delta in session.stream("go", **ENDLESS):  # noqa: B007
            break
    elif way == "raise":
        with pytest.raises(ZeroDivisionError), session.stream("go", **ENDLESS) as stream:
            delta = next(stream)
            raise ZeroDivisionError
    else:
        delta = next(stream := session.stream("go", **ENDLESS))
        if way == "close":
            stream.close()
    reply = session.generate("on", **SAMPLED)
    assert session.token_ids[2] == delta.token_ids[0]
    assert runtime.session(policy).generate(session.token_ids[:-12], **SAMPLED).logprobs == reply.logprobs


def test_threads_share_batches_and_get_the_tokens_that_they_would_alone(runtime):
    def ask(number):
        return runtime.session().generate(f"thread {number}", **SAMPLED | {"max_tokens": 200}).logprobs

    decoder = runtime._toolkit.model.decoder
    with mock.patch.object(decoder, "read", wraps=decoder.read) as read, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, range(4)))
    assert max(len(call.args[0]) for call in read.call_args_list) > 1
    assert together == list(map(ask, range(4)))


def test_threads_take_turns_on_one_session(runtime):
    session = runtime.session()
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: session.generate("ab", **SAMPLED), range(8)))
    assert sorted(reply.cache.position for reply in replies) == list(range(14, 9 * 14, 14))


def test_rewinding_and_replying_again(runtime):
    session = runtime.session("snapkv:budget=32")
    first = session.generate(messages=HELLO, **SAMPLED)
    second = session.generate(messages=HELLO, **SAMPLED)
    session.rewind(messages=3)
    assert session.generate(**SAMPLED).logprobs == second.logprobs
    session.rewind(messages=2)
    assert session.cache == first.cache
    session.rewind(position=0)
    assert (session.cache, session.token_ids, session.messages) == (None, [], [])
    assert session.generate(messages=HELLO, **SAMPLED).cache == first.cache


def test_a_policy_object_needs_no_plug_in_file(runtime):
    class Oldest(kvkeep.ScoredPolicy):
        name: Literal["oldest"] = "oldest"

        def score(self, entries):
            return -entries.positions.float()

    reply = runtime.session(Oldest(budget=16)).generate(np.arange(3, 60), max_tokens=np.int64(2), stop=("zz",))
    assert reply.cache.policy["name"] == "oldest" and reply.cache.evicted


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda runtime: runtime.session("lru"), "unknown policy"),
        (lambda runtime: runtime.session().generate("a", max_token=3), "unknown field 'max_token'"),
        (lambda runtime: runtime.session().stream("a", temperature=-1), "temperature"),
        (lambda runtime: runtime.session().generate("a", messages=HELLO), "both prompt and messages"),
        (lambda runtime: runtime.session().generate(), "prompt is empty"),
        (lambda runtime: runtime.session().rewind(messages=1), "the session has 0"),
        (lambda runtime: runtime.session().save("/no/such/folder/a"), "cannot write"),
        (lambda runtime: runtime.open("/no/such/file"), "cannot read"),
        (lambda runtime: runtime.open(__file__), "not a kvkeep session file"),
        (lambda runtime: runtime.score("a"), "at least 2"),
        (lambda runtime: kvkeep.load(chat_checkpoint(), weights="int3"), "use one of auto, int8"),
    ],
)
def test_bad_input_is_named(runtime, act, words):
    with pytest.raises(kvkeep.InputError, match=words):
        act(runtime)


def test_closing_stops_turns_and_sessions_can_still_be_saved(runtime, tmp_path):
    with kvkeep.load(chat_checkpoint(), device="cpu", threads=1) as closing:
        session = closing.session()
        next(stream := session.stream("go", **ENDLESS))
    with pytest.raises(kvkeep.KvkeepError, match="stopped"):
        list(stream)
    with pytest.raises(kvkeep.KvkeepError, match="closed"):
        session.generate("more")
    session.save(tmp_path / "late.kvkeep")
    assert runtime.open(tmp_path / "late.kvkeep").token_ids == session.token_ids != []


def test_a_private_file_stays_private_when_it_is_saved_again(runtime, tmp_path):
    (path := tmp_path / "private.kvkeep").touch(0o600)
    (session := runtime.session()).generate("a", **SAMPLED)
    session.save(path)
    assert (path.stat().st_mode & 0o777, runtime.open(path).token_ids) == (0o600, session.token_ids)


def test_a_session_keeps_its_engine_alive_and_no_longer():
    before = set(threading.enumerate())
    session = kvkeep.load(chat_checkpoint(), device="cpu", threads=1).session()
    (engine,) = set(threading.enumerate()) - before
    gc.collect()
    assert session.generate("a", **SAMPLED).token_ids
    del session
    wait_until(lambda: gc.collect() >= 0 and not engine.is_alive())


@pytest.mark.slow
def test_it_imports_no_web_framework_and_python_can_exit_in_mid_stream():
    script = f"""
import sys, kvkeep
assert "torch" not in sys.modules and all(getattr(kvkeep, name) for name in kvkeep.__all__)
next(stream := kvkeep.load({chat_checkpoint()!r}).session().stream("a", **{ENDLESS}))
print(sorted({{"fastapi", "starlette", "uvicorn", "kvkeep_server", "prometheus_client"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")
