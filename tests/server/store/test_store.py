import contextlib
import random
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

from kvkeep_server.residents import archive
from kvkeep_server.residents.archive import open_store
from kvkeep_server.store.base import Commit, ConflictError, ExchangeRow, Key, StoreError, Version
from serving import events, serve, serve_process, wait_until
from tiny import checkpoint, random_tokens, tiny

TOKENS = random_tokens(60)
KEY = Key("", "s")
POLICIES = ["sink:first=4,window=16", "snapkv:budget=24"]


def two_turns(client, second=None):
    client.generate(TOKENS, session_id="s", policy=POLICIES[0])
    return (second or client).generate(TOKENS, session_id="s", policy=POLICIES[1])


def go_on(client):
    reply = client.generate(TOKENS[:30], session_id="s")
    return reply["logprobs"], reply["cache"]


@pytest.fixture(scope="module")
def unbroken():
    with serve(tiny()) as client:
        two_turns(client)
        return go_on(client)


def test_a_session_comes_back_from_its_snapshot(store, unbroken, tokens_read):
    with serve(tiny(), store=store) as client:
        two_turns(client)
    tokens_read.clear()
    with serve(tiny(), store=store) as client:
        assert go_on(client) == unbroken and sum(tokens_read) == 30 + 8


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_int4_kv_comes_back_from_its_snapshot_and_so_does_a_fork(family, tmp_path, tokens_read):
    model, store = tiny(family, kv="int4"), str(tmp_path / "s.db")
    with serve(model) as client, serve(model, store=store) as stored:
        two_turns(client)
        two_turns(stored)
        assert stored.post("/sessions/s/fork", json={"session_id": "f"}).is_success
        expected = go_on(client)
    tokens_read.clear()
    with serve(model, store=store) as client:
        assert go_on(client) == expected and client.generate(TOKENS[:30], session_id="f")["logprobs"] == expected[0]
        assert sum(tokens_read) == 2 * (30 + 8)


@pytest.mark.slow
def test_a_snapshot_is_taken_after_every_2048_tokens(store, tokens_read):
    with serve(tiny(), store=store) as first, serve(tiny(), store=store) as second:
        for _ in range(5):
            first.generate(random_tokens(992), session_id="s", policy=POLICIES[1])
        first.generate(TOKENS, session_id="s", max_tokens=0)
        tokens_read.clear()
        second.generate([5], session_id="s", max_tokens=0)
        assert sum(tokens_read) == 1 + len(TOKENS) + 1


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit", "another model", "another session"])
def test_a_bad_snapshot_is_replaced_by_a_replay(damage, tmp_path, unbroken, caplog):
    location, elsewhere = str(tmp_path / "s.db"), str(tmp_path / "other.db")
    with serve(tiny(), store=location) as client:
        two_turns(client)
    with serve(tiny(seed=int(damage == "another model")), store=elsewhere) as client:
        two_turns(client)
    store = open_store(location)
    life, other = store.version(KEY).life, open_store(elsewhere)
    good = store.load_part(KEY, life, "snapshot")
    bad = {"empty": b"", "cut short": good[:-100], "one bit": good[:900] + bytes([good[900] ^ 1]) + good[901:]}
    store.save_part(KEY, life, "snapshot", bad.get(damage, other.load_part(KEY, other.version(KEY).life, "snapshot")))
    with serve(tiny(), store=location) as client:
        assert go_on(client) == unbroken and "replays its log" in caplog.text


@pytest.mark.slow
def test_another_precision_replays_and_another_context_is_refused(store):
    with serve(tiny(), store=store) as client:
        two_turns(client)
    with serve(tiny("gpt2"), store=store) as client:
        response = client.post("/generate", json={"prompt": "a", "session_id": "s"})
        assert (response.status_code, response.json()["error"]["code"]) == (409, "other_model")
    with serve(tiny(kv="int8"), store=store) as client, serve(tiny(kv="int8")) as fresh:
        history = client.get("/sessions/s/tokens").json()["token_ids"]
        fresh.generate(history[:68], session_id="s", policy=POLICIES[0], max_tokens=0)
        fresh.generate(history[68:], session_id="s", policy=POLICIES[1], max_tokens=0)
        assert go_on(client) == go_on(fresh)


def test_a_session_needs_the_plug_ins_that_it_used(client):
    client.generate("a", session_id="s", policy="faulty")
    with serve(tiny(), store=client.service.settings.store) as plain:
        assert "--plugin" in plain.post("/generate", json={"prompt": "a", "session_id": "s"}).json()["error"]["message"]
        assert plain.get("/sessions/s").status_code == plain.delete("/sessions/s").status_code == 200


def test_a_stale_copy_notices(store, unbroken):
    with serve(tiny(), store=store) as first, serve(tiny(), store=store) as second:
        first.generate("an earlier session of the same name", session_id="s")
        second.delete("/sessions/s")
        two_turns(second, first)
        assert go_on(second) == unbroken


def test_two_servers_cannot_both_commit_at_one_position(store, unbroken):
    with serve(tiny(), store=store) as first, serve(tiny(), store=store) as second:
        first.generate(TOKENS, session_id="s", policy=POLICIES[0])
        gate = threading.Event()
        first.service.engine.call(lambda: gate.wait(30))
        with first.endless(session_id="s", max_tokens=3) as loser:
            second.generate(TOKENS, session_id="s", policy=POLICIES[1])
            gate.set()
            assert list(events(loser))[-1]["error"]["code"] == "session_changed"
        assert go_on(first) == unbroken


def test_of_racing_writers_one_wins_each_revision(store):
    def write(name):
        own, won = open_store(store), []
        for revision in range(1, 40):
            with contextlib.suppress(ConflictError):
                own.append(KEY, Commit(Version("life", revision, "{}"), turn := f"{name}:{revision}".encode()))
                won.append((revision, turn))
        return won

    with ThreadPoolExecutor(4) as pool:
        winners = sorted(each for won in pool.map(write, "abcd") for each in won)
    assert winners == list(enumerate(open_store(store).load(KEY)[1], 1)) and len(winners) == 39


@pytest.mark.slow
def test_a_full_disk_fails_that_turn_alone(store, unbroken, caplog):
    with serve(tiny(), store=store) as client:

        def limit_size(full):
            if "://" in store:
                redis.Redis.from_url(store).config_set("maxmemory", int(full))
            else:
                client.service.archive.store.db.execute(f"PRAGMA max_page_count = {1 if full else 10**6}")

        before = two_turns(client)["cache"]
        limit_size(True)
        for name in ("s", "new"):
            response = client.post("/generate", json={"prompt": random_tokens(3000), "session_id": name})
            assert (response.status_code, response.json()["error"]["code"]) == (503, "store_failed")
        assert client.get("/sessions/s").json()["cache"] == before and client.get("/sessions/new").status_code == 404
        assert "the session store" in caplog.text and client.metric("requests_total", outcome="failed") == 2
        limit_size(False)
        assert go_on(client) == unbroken


def test_a_snapshot_that_fails_fails_no_turn_and_is_not_tried_on_every_one(client, monkeypatch):
    tries = []

    def overflow(*arguments):
        tries.append(arguments)
        raise OverflowError

    monkeypatch.setattr(client.service.archive.store, "save_part", overflow)
    for count in (2100, 5, 5):
        client.generate(random_tokens(count), session_id="s", policy="sink")
    assert len(tries) == 1


def test_calls_behind_one_that_timed_out_fail_with_it(client, monkeypatch):
    tries, release = [], threading.Event()

    def hang(key):
        tries.append(key)
        release.wait(60)
        raise StoreError("timed out")

    monkeypatch.setattr(archive, "HUNG_SECONDS", 0)
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(client.service.archive.store, "version", hang)
        turns = [pool.submit(client.post, "/generate", json={"prompt": "a", "session_id": name}) for name in "abcd"]
        wait_until(lambda: client.metric("num_requests_waiting") == 4)
        release.set()
        assert [turn.result().status_code for turn in turns] == [503] * 4 and len(tries) == 1
    assert client.generate("a", session_id="a")["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("in_memory", [True, False])
def test_a_fork_takes_no_memory_and_goes_on_from_a_snapshot(store, unbroken, tokens_read, in_memory):
    with serve(tiny(), store=store) as client:
        two_turns(client)
        if in_memory:
            before = client.metric("cache_allocated_bytes")
            client.ok("/sessions/s/fork", session_id="copy")
            assert client.metric("cache_allocated_bytes") == before
    with serve(tiny(), store=store) as client:
        if not in_memory:
            client.ok("/sessions/s/fork", session_id="copy")
        tokens_read.clear()
        reply = client.generate(TOKENS[:30], session_id="copy")
        assert (reply["logprobs"], reply["cache"]) == unbroken and sum(tokens_read) == 30 + 8


def test_servers_may_start_together_on_a_new_file(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(30):
            for opened in pool.map(open_store, [str(tmp_path / f"{attempt}.db")] * 4):
                assert opened.db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
                opened.close()


@pytest.mark.parametrize(
    ("statement", "words"),
    [("PRAGMA user_version = 4", "later kvkeep"), ("PRAGMA application_id = 0", "another program")],
)
def test_a_file_that_is_not_ours_is_left_alone(statement, words, tmp_path):
    path = tmp_path / "s.db"
    open_store(str(path)).close()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute(statement)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=words):
        open_store(str(path))
    assert path.read_bytes() == before


@pytest.mark.slow
def test_kill_9_loses_no_acknowledged_turn(tmp_path):
    flags, sessions = ("--store", tmp_path / "s.db", "--cache-memory", "40kB"), range(6)
    acknowledged, chance = [{} for _ in sessions], random.Random(0)

    def turn(client, index, number):
        body = {"session_id": f"s{index}", "policy": POLICIES[index % 2], "expect_position": 300 * number}
        return client.generate(random_tokens(292, 1000 * index + number), **body)["logprobs"]

    def converse(client, index):
        with contextlib.suppress(httpx.TransportError):
            stored = client.get(f"/sessions/s{index}").json().get("cache", {"position": 0})["position"]
            assert stored % 300 == 0 and stored // 300 > max(acknowledged[index], default=-1)
            for number in range(stored // 300, 500):
                acknowledged[index][number] = turn(client, index, number)

    for _ in range(3):
        with serve_process(checkpoint(), *flags) as client, ThreadPoolExecutor(6) as pool:
            before = list(map(len, acknowledged))
            running = [pool.submit(converse, client, index) for index in sessions]
            wait_until(lambda before=before: all(map(int.__gt__, map(len, acknowledged), before)))
            time.sleep(chance.uniform(0, 0.4))
            client.process.kill()
            for each in running:
                each.result()
    with serve(tiny()) as client:
        for index, turns in enumerate(acknowledged):
            expected = {number: turn(client, index, number) for number in range(max(turns) + 1)}
            assert turns.items() <= expected.items()


@pytest.mark.slow
def test_sigterm_lets_streams_finish_within_a_limit(tmp_path):
    flags = ("--store", tmp_path / "s.db", "--drain-seconds", 4)
    with serve_process(checkpoint(), *flags) as client:
        with client.endless(session_id="long") as long, client.endless(session_id="short", max_tokens=200) as short:
            client.process.send_signal(signal.SIGTERM)
            assert list(events(short))[-1]["usage"]["completion_tokens"] == 200
            assert list(events(long))[-1]["error"]["code"] == "shutting_down"
        client.process.wait(30)
        assert "Traceback" not in client.log()
    with serve(tiny(), store=str(tmp_path / "s.db")) as client:
        assert [each["last_turn"]["aborted"] for each in client.get("/sessions").json()["sessions"]] == [True, False]


def test_both_stores_find_chats_by_the_start_of_a_key_or_a_digest(store):
    with contextlib.closing(open_store(store)) as opened:
        for owner, id, digest in [("a", "one", "d123"), ("a", "two", "d456"), ("b", "three", "d123")]:
            version = Version(f"life-{id}", 1, "{}", f"key-{id}:")
            opened.append(Key(owner, id), Commit(version, b"", exchanges=[ExchangeRow(f"{id}_1", digest, b"{}")]))
        wanted = {"d123": ["one"], "d4": ["two"], "d": ["one", "two"], "key-t": ["two"], "d1234": [], "123": []}
        assert {each: [key.session_id for key in opened.find_chats("a", [each], 4)] for each in wanted} == wanted
