"""A /v1 chat is a session: it is stored once it is worth it, and outlives memory pressure and the process."""

import contextlib
import time
from pathlib import Path

import numpy as np
import openai
import pytest

from kvkeep_server.sessions import chats
from kvkeep_server.store import snapshot_format
from kvkeep_server.store.base import StoreError
from serving import serve, serve_process, wait_until
from tiny import chat_checkpoint, random_tokens, tiny_chat

POLICY = "sink:window=48"
NEW_TOKENS = len("_user\nnext_\n_assistant\n") + 3  # the message, the last sampled token, and the two that close it


class Chat:
    def __init__(self, opening="Be brief.", policy=POLICY, **fields):
        self.messages, self.fields = [{"role": "system", "content": opening}], {"policy": policy} | fields

    def say(self, server, text="next", **fields):
        self.messages.append({"role": "user", "content": text})
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
            options = {"max_tokens": 6, "temperature": 0, "logprobs": True, "logit_bias": {"2": -100}}
            reply = client.chat.completions.create(
                model="any", messages=self.messages, **options, extra_body=self.fields | fields
            )
        self.messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        self.id, self.read = (
            reply.session_id,
            reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens,
        )
        return [each.logprob for each in reply.choices[0].logprobs.content]

    def talk(self, server, turns=3):
        return [self.say(server) for _ in range(turns)]


def chat_of(session_id):
    return session_id.partition("_")[0]


def listed(server):
    return {each["session_id"]: each for each in server.get("/sessions?chats=true").json()["sessions"]}


@pytest.mark.slow
@pytest.mark.parametrize("policy", [POLICY, "h2o:budget=64"])
@pytest.mark.long
def test_a_chat_goes_on_after_kill_9_and_reads_only_the_new_message(store, policy):
    with serve(tiny_chat()) as server:
        expected = Chat(policy=policy).talk(server, 21)
    chat = Chat(policy=policy)
    with serve_process(chat_checkpoint(), "--store", store) as server:
        chat.talk(server, 20)
        server.process.kill()
    earlier_id = chat.id
    with serve(tiny_chat(), store=store) as server:
        assert (chat.say(server), chat.read, chat_of(chat.id)) == (expected[-1], NEW_TOKENS, chat_of(earlier_id))


def test_a_chat_is_stored_once_it_is_continued_and_has_outgrown_its_cache(store):
    with serve(tiny_chat(), store=store) as server:
        once, small, long = Chat("Once."), Chat("Small.", "sink:window=400"), Chat("Long.")
        once.say(server, "x" * 300)
        small.talk(server)
        began = time.time()
        long.talk(server)
        server.generate("a", session_id="named")
        sessions = listed(server)
        found = {name: (each["chat"], each["stored"]) for name, each in sessions.items()}
        assert found == {once.id: (True, False), small.id: (True, False), long.id: (True, True), "named": (False, True)}
        assert began - 0.01 < sessions[long.id]["created"] < sessions[long.id]["updated"] < time.time()
        assert [each["session_id"] for each in server.get("/sessions").json()["sessions"]] == ["named"]
        first = server.get("/sessions?chats=true&limit=3").json()
        rest = server.get("/sessions", params={"chats": True, "after": first["next"]}).json()
        assert [each["session_id"] for each in first["sessions"] + rest["sessions"]] == sorted(sessions)


@pytest.mark.parametrize("turns", [1, 4], ids=["in memory", "stored"])
def test_the_session_routes_take_a_chats_id(turns):
    with serve(tiny_chat()) as server:
        (chat := Chat()).talk(server, turns)
        path = f"/sessions/{chat.id}"
        transcript = server.get(f"{path}/messages").json()["messages"]
        assert [{"role": each["role"], "content": each["content"]} for each in transcript] == chat.messages
        assert (
            server.put("/sessions/copy", content=server.get(f"{path}/export").content).json()["cache"]
            == server.get(path).json()["cache"]
        )
        assert server.ok(f"{path}/fork", session_id="fork")["cache"]["position"] == transcript[-1]["end"]
        expected, earlier_id = chat.say(server), chat.id
        assert server.post(f"{path}/rewind", json={"messages": 1}).json()["error"]["code"] == "session_changed"
        server.ok(f"/sessions/{chat.id}/rewind", messages=len(transcript))
        del chat.messages[-2:]
        assert (chat.say(server), chat_of(chat.id)) == (expected, chat_of(earlier_id)) and chat.read <= NEW_TOKENS
        path = f"/sessions/{chat.id}"
        assert [server.delete(path).status_code, server.get(path).status_code] == [200, 404]
        chat.say(server)
        assert chat_of(chat.id) != chat_of(earlier_id) and chat.read > 2 * NEW_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("way", ["field", "flag", "later"])
def test_a_chat_can_be_kept_off_the_disk(way):
    with serve(tiny_chat(), store_chats=way != "flag") as server:
        chat = Chat()
        chat.talk(server, 3 * (way == "later"))
        assert server.metric("stored_sessions") == (way == "later")
        chat.say(server, **{} if way == "flag" else {"store": False})
        chat.talk(server)
        assert chat.read == NEW_TOKENS and server.metric("stored_sessions") == 0


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False])
def test_memory_pressure_drops_a_chats_cache_and_never_its_log(stored, monkeypatch):
    with serve(tiny_chat()) as server:
        expected = Chat().talk(server, 9)
    with serve(tiny_chat(), cache_memory=120_000) as server:
        (chat := Chat(store=stored, skim=0)).talk(server, 8)
        earlier_id = chat.id
        for number in range(12):
            Chat(f"Other {number}.").say(server)
        assert not any(resident.key.session_id == chat_of(chat.id) for resident in server.service.memory.residents)
        # The whole history would now be refused as one prompt.
        monkeypatch.setattr(server.service.toolkit, "limits", type(server.service.toolkit.limits)(tokens=99))
        assert (chat.say(server), chat_of(chat.id)) == (expected[-1], chat_of(earlier_id))
        assert (chat.read == NEW_TOKENS) == stored


@pytest.mark.slow
def test_a_stored_chat_is_found_when_memory_has_forgotten_it_and_by_another_server(store, monkeypatch):
    monkeypatch.setattr(chats, "MOST_CHATS", 1)
    with serve(tiny_chat(), store=store) as one, serve(tiny_chat(), store=store) as other:
        (chat := Chat()).talk(one)
        Chat("Another.").say(one)
        for server in (one, other, one, other):
            chat.say(server)
            assert chat.read == NEW_TOKENS
        assert one.metric("stored_sessions") == 1


def test_at_the_limit_the_oldest_chats_go_before_anything_is_refused(store):
    with serve(tiny_chat(), store=store, max_sessions=2) as server:
        old, new, last = Chat("Old."), Chat("New."), Chat("Last.")
        for chat in (old, new):
            chat.talk(server)
        server.generate("a", session_id="one")
        assert set(listed(server)) == {new.id, "one"}
        server.generate("a", session_id="two")
        assert server.post("/generate", json={"prompt": "a", "session_id": "three"}).status_code == 429
        last.talk(server)
        assert last.read == NEW_TOKENS and {name: each["stored"] for name, each in listed(server).items()} == {
            "one": True,
            "two": True,
            last.id: False,
        }


def test_a_chat_goes_on_while_the_store_fails_and_is_stored_whole_afterwards(store, monkeypatch):
    def fail(*arguments):
        raise StoreError("down")

    with serve(tiny_chat(), store=store) as server:
        (chat := Chat()).talk(server)
        with monkeypatch.context() as patch:
            for method in ("version", "append", "find_chats"):
                patch.setattr(server.service.archive.store, method, fail)
            chat.talk(server, 2)
            assert chat.read == NEW_TOKENS
        chat.say(server)
    with serve(tiny_chat(), store=store) as server:
        assert len(server.get(f"/sessions/{chat.id}/messages").json()["messages"]) == len(chat.messages)


@pytest.mark.parametrize(
    ("family", "policy"), [("llama", "sink:window=400"), ("llama", "h2o:budget=400"), ("gpt2", "sink:window=60")]
)
@pytest.mark.long
def test_each_turns_snapshot_writes_little_and_restores_exactly(family, policy, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_format, "SHARD_BYTES", 20_000)
    model, location, written = tiny_chat(family), str(tmp_path / "s.db"), []
    encode = snapshot_format.encode_shard
    monkeypatch.setattr(snapshot_format, "encode_shard", lambda *given: written.append(encode(*given)) or written[-1])
    with serve(model) as server:
        expected = Chat(policy=policy).talk(server, 40)
    chat = Chat(policy=policy)
    with serve(model, store=location) as server:
        chat.talk(server, 20)
        written.clear()
        for turn in range(20, 40):
            server.service.memory.named[next(iter(server.service.memory.named))].session.unload()
            assert (chat.say(server), chat.read) == (expected[turn], NEW_TOKENS)
        cache_bytes = server.get(f"/sessions/{chat.id}").json()["cache"]["bytes"]
    assert family == "gpt2" or sum(map(len, written)) / 20 < cache_bytes / 4
    assert sum(path.stat().st_size for path in Path(f"{location}-parts").rglob("snapshot-*")) < 2.3 * max(
        cache_bytes, 64 * model.backend.entry_bytes
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["delete", "rewind"])
def test_what_is_deleted_leaves_the_stores_files_while_the_server_runs(store, way, tmp_path):
    secret = "The password is swordfish, and nobody must know."
    traces = secret.encode(), np.array(tiny_chat().tokenizer.encode(secret), "<u4").tobytes()

    def found():
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        with contextlib.suppress(FileNotFoundError):
            return {trace for path in files for trace in traces if trace in path.read_bytes()}
        return set(traces)

    with serve(tiny_chat(), store=store) as server:
        server.generate(random_tokens(2100), session_id="s")
        server.ok("/generate", session_id="s", messages=[{"role": "user", "content": secret}], max_tokens=1)
        wait_until(lambda: len(found()) == 2)
        server.delete("/sessions/s") if way == "delete" else server.ok("/sessions/s/rewind", position=9)
        wait_until(lambda: not found(), 30)
