"""Memory, the store's size, and connections."""

import asyncio
import contextlib
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvkeep_server import bodies
from kvkeep_server.memory import cap as memory
from kvkeep_server.residents.snapshots import Snapshots
from kvkeep_server.settings import Settings, read_settings
from kvkeep_server.store.base import StoreError
from kvkeep_server.store.sqlite import SqliteStore
from serving import serve, serve_process, wait_until
from tiny import checkpoint, random_tokens, tiny

ENTRY_BYTES = 384
BIG, SMALL = {"policy": "window:window=400"}, {"policy": "window:window=16"}


@pytest.fixture
def slow_snapshots(monkeypatch):
    """Those of the session `big` wait until the event is set. The list has an item for each that has begun."""
    begun, may_go, write = [], threading.Event(), Snapshots._write

    async def slowly(self, resident, *arguments):
        if resident.key.session_id == "big":
            begun.append(resident)
            while not may_go.is_set():
                await asyncio.sleep(0.01)
        await write(self, resident, *arguments)

    monkeypatch.setattr(Snapshots, "_write", slowly)
    monkeypatch.setattr(memory, "QUICKLY_SAVED", 100 * ENTRY_BYTES)
    yield begun, may_go
    may_go.set()


def test_a_short_turn_passes_one_that_waits_for_a_snapshot(slow_snapshots):
    begun, may_go = slow_snapshots
    with serve(tiny(), cache_memory=600 * ENTRY_BYTES) as client, ThreadPoolExecutor(1) as pool:
        client.generate(random_tokens(500), session_id="big", **BIG)
        long = pool.submit(client.generate, random_tokens(600), **BIG)
        wait_until(lambda: begun)
        assert client.generate("hi", **SMALL)["token_ids"] and not long.done()
        may_go.set()
        assert long.result()["token_ids"] and begun[0].stored


@pytest.mark.parametrize("is_being_saved", [False, True])
def test_a_short_turn_takes_a_large_caches_memory_without_its_snapshot(slow_snapshots, is_being_saved):
    begun, may_go = slow_snapshots
    with serve(tiny(), cache_memory=430 * ENTRY_BYTES) as client, ThreadPoolExecutor(1) as pool:
        first = client.generate(prompt := random_tokens(500), session_id="big", **BIG)
        if is_being_saved:
            pool.submit(client.generate, random_tokens(600), **BIG)
            wait_until(lambda: begun)
        assert client.generate("hi", **SMALL)["token_ids"]
        may_go.set()
        whole = [*prompt, *first["token_ids"], 9]
        assert client.generate([9], session_id="big")["logprobs"] == client.generate(whole, **BIG)["logprobs"]


def test_replays_take_the_long_lane(tmp_path):
    with serve(tiny(), store=str(tmp_path / "s.db")) as client:
        client.generate("a" * 60_000, session_id="s0", max_tokens=1, **SMALL)
        for at in range(1, 6):
            client.ok("/sessions/s0/fork", session_id=f"s{at}")
    with serve(tiny(kv="int8"), store=str(tmp_path / "s.db"), max_running=4) as client, ThreadPoolExecutor(6) as pool:
        replays = [pool.submit(client.generate, "a", session_id=f"s{at}") for at in range(6)]
        wait_until(lambda: client.service.admission.waiting == 4)
        assert client.generate("hi")["token_ids"] and not any(each.done() for each in replays)
        for at in reversed(range(6)):
            client.delete(f"/sessions/s{at}")


@pytest.mark.parametrize("how", ["switches", "is loaded"])
def test_a_cache_is_counted_twice_while_a_switch_copies_it_and_once_while_it_is_loaded(monkeypatch, how):
    with serve(tiny()) as client:
        message = {"prompt": "a" * 2100, "policy": "window:window=300"}
        held = client.ok("/generate", session_id="s", max_tokens=0, **message)["cache"]["bytes"]
        if how == "is loaded":
            client.service.memory.drop(*client.service.memory.residents)
        charge, sizes = memory.Memory.charge, []
        monkeypatch.setattr(memory.Memory, "charge", lambda *given: charge(*given) or sizes.append(given[0].allocated))
        client.generate("a" * 30, session_id="s", policy="window:window=310" if how == "switches" else None)
        after = client.metric("cache_allocated_bytes")
        assert max(sizes) == after + held * (how == "switches") and sizes[-2:] == [after, after]


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_past_its_size_the_store_loses_its_oldest_snapshots_and_no_turn(tmp_path):
    limit = 2 << 20
    with serve(tiny(), store=str(tmp_path / "s.db"), store_size=limit) as client:
        client.generate(random_tokens(2100), session_id="s0", **BIG)
        for at in range(1, 30):
            client.ok(f"/sessions/s{at - 1}/fork", session_id=f"s{at}")
            assert disk_bytes(tmp_path) <= limit
        kept = {key.session_id for key, _, _ in client.service.archive.store.usage().parts}
        assert 3 < len(kept) < 15 and kept == {f"s{at}" for at in range(30 - len(kept), 30)}
        assert client.generate("a", session_id="s1")["logprobs"] == client.generate("a", session_id="s29")["logprobs"]
        assert 0 < client.metric("store_snapshot_bytes") < client.metric("store_capacity_bytes") == limit


def test_logs_that_fill_the_store_refuse_turns_until_some_are_deleted(store):
    with serve(tiny(), store=store, store_size=1 << 20, skim=16) as client:
        for at in range(99):
            response = client.post("/generate", json={"prompt": "a" * 20_000, "session_id": f"s{at}", "max_tokens": 1})
            if response.status_code != 200:
                break
        assert 6 < at < 15 and (response.status_code, response.json()["error"]["code"]) == (429, "store_full")
        assert client.post("/sessions/s0/fork", json={"session_id": "copy"}).status_code == 429
        assert client.generate("one-off")["token_ids"] and client.metric("stored_sessions") <= at
        assert [client.get(f"/sessions/s{each}").json()["cache"]["position"] for each in range(at)] == [20_001] * at
        for each in range(3):
            client.delete(f"/sessions/s{each}")
        wait_until(lambda: client.post("/generate", json={"prompt": "a", "session_id": "s3"}).status_code == 200)


def test_a_read_only_store_fails_at_the_start(tmp_path, monkeypatch):
    SqliteStore(str(tmp_path / "s.db")).close()
    connect = sqlite3.connect  # as SQLite opens a file that it may not write, which root always may
    monkeypatch.setattr(sqlite3, "connect", lambda path, **more: connect(f"file:{path}?mode=ro", uri=True, **more))
    with pytest.raises(StoreError, match="readonly"):
        SqliteStore(str(tmp_path / "s.db"))


def test_a_kubernetes_services_address_is_no_port(monkeypatch, caplog):
    monkeypatch.setenv("KVKEEP_PORT", "tcp://10.0.0.1:80")
    assert read_settings(Settings, {}).port == 8000 and "ignoring KVKEEP_PORT" in caplog.text
    assert read_settings(Settings, {"port": "9"}).port == 9


def connect(client, sent=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    with contextlib.suppress(ConnectionError):
        connection.sendall(sent)
    return connection


def half_a_body(size):
    return f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2 * size}\r\n\r\n".encode() + b" " * size


def test_large_bodies_in_flight_are_bounded_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(bodies, "MOST_BYTES", 250_000)
    with serve(tiny()) as client, contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(connect(client, half_a_body(100_000)))
        wait_until(lambda: client.metric("request_body_bytes") == 200_000)
        refused = client.post("/tokenize", json={"prompt": "a" * 100_000})
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "too_many_bytes")
        assert client.generate("hi")["token_ids"]
        stack.close()
        wait_until(lambda: client.metric("request_body_bytes") == 0)
        client.ok("/tokenize", prompt="a" * 100_000)


@pytest.mark.slow
def test_silent_and_half_sent_connections_end_and_a_shutdown_is_quiet():
    with serve_process(checkpoint(), "--read-seconds", 1, "--threads", 1) as client, contextlib.ExitStack() as stack:
        sent = b"", b"POST /generate HTTP/1.1\r\nHo", half_a_body(1000), half_a_body(1000)
        silent, in_headers, in_body, dripping = (stack.enter_context(connect(client, each)) for each in sent)
        with client.endless() as stream:
            with pytest.raises(ConnectionError):
                for _ in range(100):
                    dripping.sendall(b" ")
                    time.sleep(0.1)
            assert silent.recv(1) == in_headers.recv(1) == b"" and b" 408 " in in_body.recv(1000)
            assert next(stream.iter_lines()), "a stream outlasts the limit"

        endless = stack.enter_context(connect(client, b"GET / HTTP/1.1\r\nA: " + b"a" * 4_000_000))
        assert b"the headers have more than" in endless.recv(1000)

        before = psutil.Process(client.process.pid).memory_info().rss
        for _ in range(60):
            stack.enter_context(connect(client, half_a_body(3_500_000)))
        assert psutil.Process(client.process.pid).memory_info().rss - before < 2 * bodies.MOST_BYTES
        client.process.send_signal(signal.SIGTERM)
        client.process.wait(20)
        assert "Traceback" not in client.log()


def test_no_turn_starts_on_a_cache_that_the_turn_before_it_is_having_saved(slow_snapshots):
    begun, may_go = slow_snapshots
    settings = {"cache_memory": 90 * ENTRY_BYTES, "max_running": 1, "reuse_prefixes": False}
    with serve(tiny(), **settings) as client, ThreadPoolExecutor(2) as pool:
        client.generate(random_tokens(70), session_id="big", policy="window:window=60")
        with client.endless(**SMALL):
            turns = []
            for body in ({"policy": "window:window=60"}, {"session_id": "big"}):
                turns.append(pool.submit(client.generate, "a", **body))
                wait_until(lambda: client.service.admission.waiting == len(turns))
        wait_until(lambda: begun)
        time.sleep(0.2)
        had_started = turns[1].done() or client.service.admission.running
        may_go.set()
        assert not had_started and all(each.result()["token_ids"] for each in turns)


def test_caches_leave_part_of_the_cap_for_working_memory_unless_one_needs_it_all(monkeypatch):
    monkeypatch.setattr(memory, "UNRESERVED_BYTES", 0)  # so that two thirds of this small cap are reserved
    with serve(tiny(), cache_memory=480 * ENTRY_BYTES) as client, ThreadPoolExecutor(2) as pool:
        for at in range(30):
            client.generate("a" * 30, session_id=f"s{at}", **SMALL)
        assert 120 * ENTRY_BYTES < client.metric("cache_allocated_bytes") <= 160 * ENTRY_BYTES
        growing = [pool.submit(client.generate, "a", max_tokens=450, **BIG) for _ in range(2)]
        assert growing[0].result()["cache"]["entries"] == growing[1].result()["cache"]["entries"] == 400
