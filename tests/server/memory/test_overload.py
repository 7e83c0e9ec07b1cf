import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvkeep.text.tokenizer import Tokenizer
from kvkeep_server.memory.cap import Memory
from serving import events, serve, wait_until
from tiny import random_tokens, tiny

POLICIES = ["sink:first=4,window=16", "h2o:budget=20"]
SESSION_BYTES = 20 * 500


def converse(client, sessions):
    def turn(index, seed):
        reply = client.generate(
            random_tokens(25, 1000 * seed + index), session_id=f"s{index}", policy=POLICIES[index % 2]
        )
        return reply["logprobs"], reply["cache"]

    with ThreadPoolExecutor(30) as pool:
        return [list(pool.map(turn, range(sessions), [seed] * sessions)) for seed in range(2)]


@pytest.mark.slow
@pytest.mark.long
def test_200_sessions_through_a_cap_that_holds_20(monkeypatch):
    with serve(tiny()) as client:
        uncapped = converse(client, 200)
    charge, sizes = Memory.charge, []

    def watch(memory, *arguments):
        charge(memory, *arguments)
        sizes.extend([memory.allocated, sum(resident.session.nbytes for resident in memory.residents)])

    monkeypatch.setattr(Memory, "charge", watch)
    with serve(tiny(), cache_memory=20 * SESSION_BYTES) as client:
        assert converse(client, 200) == uncapped
        assert 19 * SESSION_BYTES < max(sizes) <= 20 * SESSION_BYTES and client.metric("stored_sessions") == 200
        for index in range(200):
            client.delete(f"/sessions/s{index}")
        assert client.metric("cache_allocated_bytes") == client.metric("cache_bytes") == 0


def test_the_least_recently_used_session_gives_way():
    with serve(tiny(), cache_memory=3 * SESSION_BYTES, policy=POLICIES[0]) as client:
        for name in "abcad":
            client.generate("hello", session_id=name)
        assert {key.session_id for key in client.service.memory.named} == set("acd")


def test_a_turn_that_could_never_finish_is_refused_at_once():
    with serve(tiny(), cache_memory=SESSION_BYTES) as client:
        response = client.post("/generate", json={"prompt": "a", "policy": "full"})
        assert response.status_code == 413 and "--cache-memory is 10000" in response.json()["error"]["message"]


def test_a_full_queue_refuses_and_a_waiting_client_may_leave():
    with serve(tiny(), max_running=1, max_queue=2) as client, ThreadPoolExecutor(2) as pool:
        with client.endless():
            with pytest.raises(httpx.ReadTimeout):
                client.post("/generate", json={"prompt": "a", "session_id": "left"}, timeout=0.3)
            wait_until(lambda: client.metric("requests_total", outcome="aborted") == 1)
            waiting = [pool.submit(client.generate, "a") for _ in range(2)]
            wait_until(lambda: client.metric("num_requests_waiting") == 2)
            for stream in (False, True):
                response = client.post("/generate", json={"prompt": "a", "stream": stream})
                assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert all(len(each.result()["token_ids"]) == 8 for each in waiting)
        assert client.get("/sessions/left").status_code == 404
        assert client.metric("requests_total", outcome="overloaded") == 2


@pytest.mark.slow
def test_a_flood_of_long_prompts_does_not_starve_short_turns():
    with serve(tiny(), max_running=4, max_queue=8) as client, ThreadPoolExecutor(12) as pool:
        long = "a" * 250_000

        def flood(index):
            return client.post("/generate", json={"prompt": long, "session_id": f"f{index}"}).status_code

        floods = []
        for index in range(8):
            floods.append(pool.submit(flood, index))
            wait_until(
                lambda: (
                    floods[-1].done()
                    or sum(client.metric(f"num_requests_{each}") for each in ("running", "waiting")) == len(floods)
                )
            )
        wait_until(lambda: sum(each.done() for each in floods) == 2)
        assert [len(client.generate("hi")["token_ids"]) for _ in range(5)] == [8] * 5
        assert sorted(each.result() for each in floods if each.done()) == [429, 429]
        for index in range(8):
            client.delete(f"/sessions/f{index}")


def test_a_stalled_engine_turns_health_to_503(client, faulty):
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(faulty.release.set)
        turn = pool.submit(client.generate, random_tokens(30), policy="faulty:budget=16,fault=hang")
        wait_until(lambda: client.get("/health").status_code == 503)
        assert client.head("/health").status_code == 503
        assert client.metric("num_requests_running") == 1
    assert turn.result()["cache"]["entries"] <= 16 and client.get("/health").status_code == 200


def test_the_audit_measures_eviction_and_changes_nothing(shared_client):
    policies = ["full", "window:window=2", "sink:first=4,window=96"]
    with serve(tiny(), audit=1) as client:
        for policy in policies:
            body = {"prompt": random_tokens(100), "policy": policy, "max_tokens": 100, "temperature": 1, "seed": 1}
            audited = client.ok("/generate", **body)
            assert (
                audited["token_ids"] == shared_client.ok("/generate", **body)["token_ids"] and "logprobs" not in audited
            )
        wait_until(lambda: client.metric("eviction_cost_nats_count") == 3)
        full, window, sink = (client.metric("eviction_cost_nats_sum", policy=each.split(":")[0]) for each in policies)
        assert full == 0 < sink < window
        assert client.metric("cache_allocated_bytes") == client.metric("cache_prefix_bytes")
        assert client.metric("prompt_tokens_total") == 300


def test_the_audit_waits_for_idle_time():
    with serve(tiny(), audit=1) as client:
        with client.endless() as response:
            client.generate("hello", policy="full")
            assert len(list(zip(range(1500), events(response), strict=False))) == 1500
            assert client.metric("eviction_cost_nats_count") == 0
        wait_until(lambda: client.metric("eviction_cost_nats_count") == 1)


def test_the_audit_goes_on_when_idle_sessions_fill_the_cap():
    with serve(tiny(), audit=1, cache_memory=5 * SESSION_BYTES, policy=POLICIES[0]) as client:
        for index in range(8):
            client.generate("hello", session_id=f"s{index}")
            wait_until(lambda audits=index + 1: client.metric("eviction_cost_nats_count") == audits)


def test_no_turn_starts_on_a_cache_while_an_audit_is_saving_it(monkeypatch):
    with serve(tiny(), audit=1, cache_memory=5 * SESSION_BYTES, policy=POLICIES[0]) as client:
        snapshots, saving, may_save = client.service.snapshots, [], threading.Event()
        write = snapshots._write

        async def slowly(resident, *arguments):
            saving.append(resident.key.session_id)
            await asyncio.to_thread(may_save.wait, 30)
            await write(resident, *arguments)

        monkeypatch.setattr(snapshots, "_write", slowly)
        for index in range(1, 6):
            client.generate("hello", session_id=f"s{index}")
            wait_until(lambda audits=index: saving or client.metric("eviction_cost_nats_count") == audits)
            if saving:
                break
        with ThreadPoolExecutor(1) as pool:
            turn = pool.submit(client.generate, "more", session_id=saving[0])
            time.sleep(0.3)
            had_started = turn.done() or client.service.admission.running
            may_save.set()
            assert not had_started and turn.result()["token_ids"]


def test_short_turns_pass_one_that_waits_for_memory_but_do_not_keep_it_waiting():
    big = {"policy": "window:window=400"}
    with serve(tiny(), cache_memory=30 * SESSION_BYTES, policy=POLICIES[0]) as client, ThreadPoolExecutor(2) as pool:
        with client.endless(prompt=random_tokens(400), **big):
            waiting = pool.submit(client.generate, random_tokens(600), **big)
            wait_until(lambda: client.service.admission.waiting == 1)
            for _ in range(40):
                client.generate("hi", max_tokens=1)
            assert not waiting.done()
        assert waiting.result()["cache"]["entries"] == 400


def test_long_prompts_leave_room_for_short_turns_while_they_generate():
    with serve(tiny(), max_running=4) as client, ThreadPoolExecutor(1) as pool:
        with contextlib.ExitStack() as streams:
            for seed in range(1, 4):
                streams.enter_context(client.endless(prompt=random_tokens(600, seed)))
            fourth = pool.submit(client.generate, random_tokens(600))
            wait_until(lambda: client.service.admission.waiting == 1)
            assert client.generate("hi")["token_ids"] and not fourth.done()
        assert fourth.result()["token_ids"]


def test_large_texts_take_turns_and_are_never_tokenised_whole_only_to_be_refused(monkeypatch):
    sizes, release, encode = [], threading.Event(), Tokenizer.encode

    def held(tokenizer, text, **options):
        sizes.append(len(text))
        assert len(text) < 100 or release.wait(60)
        return encode(tokenizer, text, **options)

    with serve(tiny(), max_queue=2) as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(Tokenizer, "encode", held)
        assert client.post("/tokenize", json={"prompt": "a" * 1_999_000}).status_code == 413 and not sizes
        first = pool.submit(client.ok, "/tokenize", prompt="a" * 70_000)
        wait_until(lambda: sizes)
        for path in ("/tokenize", "/generate", "/score", "/v1/completions"):
            assert client.post(path, json={"prompt": "a" * 70_000}).status_code == 429
        assert client.generate("hi")["token_ids"]
        release.set()
        assert len(first.result()["token_ids"]) == 70_000
