"""A turn takes memory as its reply grows, and the cap holds all the while."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep.cache.sizing import allocated_bytes
from kvkeep_server.memory.cap import Memory
from serving import events, serve, wait_until
from tiny import POLICIES, random_tokens, tiny

LONG = {"max_position_embeddings": 2048}


def size_of(entries, spec="full"):
    return allocated_bytes(tiny(**LONG).backend, POLICIES.parse(spec).resolve(2048), entries)


@pytest.fixture
def sizes(monkeypatch):
    """What was charged, and what the caches really took, whenever either changed."""
    charge, found = Memory.charge, []

    def watch(memory, *arguments):
        charge(memory, *arguments)
        found.extend([memory.allocated, sum(resident.session.nbytes for resident in memory.residents)])

    monkeypatch.setattr(Memory, "charge", watch)
    return found


def test_a_short_turn_costs_the_same_whatever_its_max_tokens(sizes):
    with serve(tiny(**LONG)) as client:
        client.ok("/generate", prompt="Hi", max_tokens=32_000, stop=list("abcdefghijklmnop"), seed=0)
    assert max(sizes) == size_of(192)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["auto:budget=900", "full", "h2o:budget=900"])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.long
def test_replies_that_outgrow_the_cap_together_wait_or_replay_and_give_the_same_tokens(policy, named, sizes):
    def replies(client):
        def reply(index):
            name = f"s{index}" if named else None
            return client.generate(random_tokens(20, index), max_tokens=1000, policy=policy, session_id=name)

        with ThreadPoolExecutor(5) as pool:
            return [(each["logprobs"], each["cache"]) for each in pool.map(reply, range(5))]

    with serve(tiny(**LONG)) as client:
        expected = replies(client)
    sizes.clear()
    cap = 3 * size_of(1024, policy) // 2
    with serve(tiny(**LONG), cache_memory=cap) as client:
        assert replies(client) == expected
    assert cap / 2 < max(sizes) <= cap


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_replies_with_fixed_state_wait_or_replay_within_the_cap_too(family, sizes):
    model = tiny(family, **LONG)

    def replies(client, threads):
        def reply(index):
            return client.generate(random_tokens(300, index), max_tokens=300, policy="full", session_id=f"s{index}")

        with ThreadPoolExecutor(threads) as pool:
            return [each["logprobs"] for each in pool.map(reply, range(3))]

    with serve(model) as client:
        expected = replies(client, 1)
    sizes.clear()
    cap = 2 * allocated_bytes(model.backend, POLICIES.parse("full"), 512) + 4 * model.backend.state_bytes
    with serve(model, cache_memory=cap) as client:
        assert replies(client, 3) == expected
    assert cap / 2 < max(sizes) <= cap


def test_a_client_that_leaves_a_turn_whose_cache_was_taken_keeps_what_it_got():
    with serve(tiny(**LONG), cache_memory=size_of(2048), policy="window:window=1900") as client:
        with contextlib.ExitStack() as streams:
            streams.enter_context(client.endless(prompt=random_tokens(600)))
            with client.endless(session_id="young", temperature=0) as young:
                wait_until(lambda: any(not each.resident.charged for each in client.service.admission._paused))
                first = next(events(young))["token_ids"]
            wait_until(lambda: client.metric("num_requests_running") == 1)
        stream = client.get("/sessions/young/tokens").json()["token_ids"]
        assert client.get("/sessions/young").json()["last_turn"]["aborted"] and stream[2:3] == first
        assert client.generate("", session_id="young")["logprobs"] == client.generate(stream)["logprobs"]
