"""Tokens that the server has just read are not read again. The oracle is a server that reuses nothing."""

import contextlib
import threading
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from front_end import App, user
from serving import serve, wait_until
from tiny import random_tokens, tiny_chat

POLICIES = ["sink:window=370", "sink:window=100", "h2o:budget=400", "fade:budget=200"]


@pytest.fixture(scope="module")
def plain():
    with serve(tiny_chat(), reuse_prefixes=False) as server:
        yield server


@pytest.fixture
def sharing():
    with serve(tiny_chat()) as server:
        yield server


def cached(reply):
    return reply["usage"].get("prompt_tokens_details", {}).get("cached_tokens", 0)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_shared_system_prompt_is_read_once(sharing, plain, policy):
    system = [{"role": "system", "content": "Be kind to everyone. " * 6}]
    for number in range(3):
        app, alone = (App(server, system, policy=policy) for server in (sharing, plain))
        for turn in range(2):
            for each in (app, alone):
                each.send(f"{number} asks {turn}")
            assert app.logprobs == alone.logprobs
            assert (app.cached >= app.cache["policy"]["first"] // 64 * 64 == 128) == bool(number or turn)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_a_repeated_or_longer_prompt_is_read_from_where_it_is_new_on_every_route(sharing, plain, policy):
    prompt = random_tokens(300)
    first = sharing.generate(prompt, policy=policy, max_tokens=70)
    again = sharing.generate(prompt, policy=policy, max_tokens=70, session_id="named")
    assert (cached(first), cached(again), again["logprobs"]) == (0, 299, first["logprobs"])
    longer = [*prompt, *first["token_ids"], 5, 6]
    body = {"prompt": longer, "policy": policy, "seed": 1, "logprobs": 0}
    reply = sharing.ok("/v1/completions", **body)
    assert cached(reply) == 369 and reply["choices"] == plain.ok("/v1/completions", **body)["choices"]
    assert sharing.metric("prompt_tokens_reused_total") == 299 + 369
    assert sharing.metric("prompt_tokens_total") == 300 + 1 + 3
    assert cached(sharing.ok("/v1/completions", **body, echo=True)) == 0  # scoring needs every token's logits


@pytest.mark.parametrize("policy", POLICIES)
def test_the_place_where_prompts_part_is_learned(sharing, policy):
    counts = [cached(sharing.generate(random_tokens(250) + [3 + each] * 90, policy=policy)) for each in range(3)]
    assert counts[2] == 192 and counts[1] == {POLICIES[0]: 192, POLICIES[1]: 104}.get(policy, 0)


@pytest.mark.parametrize("policy", ["full", "h2o:budget=400"])
@pytest.mark.parametrize("padding", [0, 70])
def test_the_count_does_not_confirm_a_guess_at_the_next_token(policy, padding):
    secret, counts = random_tokens(250), []
    for guess in (secret[150:153], [secret[150] + 1, 5, 6]):
        with serve(tiny_chat()) as server:
            tries = [[*secret[:150], *guess, *[filler] * padding] for filler in (7, 8, 9)]
            replies = [server.generate(prompt, policy=policy, max_tokens=1) for prompt in (secret, *tries)]
            counts.append(list(map(cached, replies)))
    assert counts[0] == counts[1] and max(counts[0]) >= 128


def test_a_guess_that_was_sent_first_is_not_confirmed_either(sharing):
    secret = random_tokens(250)
    guesses = [secret[:151], [*secret[:150], secret[150] + 1]]
    for prompt in (*guesses, secret):
        sharing.generate(prompt, policy="full", max_tokens=1)
    assert [cached(sharing.generate([*guess, 5, 6], policy="full", max_tokens=1)) for guess in guesses] == [151, 151]


@pytest.mark.parametrize("place", ["memory", "store"])
def test_another_chats_cache_is_used_in_blocks_and_a_chats_own_exactly(tmp_path, place):
    options = {"store": str(tmp_path / "sessions.db"), "reuse_prefixes": False}
    model, opening = tiny_chat(max_position_embeddings=2048), "Some notes. " * 90 + "My code is "
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serve(model, **options))
        owner = App(server, policy="full")
        for question in (opening + "48213", "Go on."):
            owner.send(question)
        if place == "store":
            stack.close()
            server = owner.server = stack.enter_context(serve(model, **options))
            server.get(f"/sessions/{owner.id}")
        for guess in ("9", "49", "4829"):
            other = App(server, policy="full")
            other.send(opening + guess)
            assert other.cached == 1088 and other.is_as_fresh()
            server.delete(f"/sessions/{other.id}")
        owner.messages = owner.messages[:-2]
        assert owner.send("Go on!") == len(owner.encode("!<|im_end|>\n<|im_start|>assistant\n"))


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
def test_a_retry_goes_on_from_what_was_read(sharing, plain, path):
    body = {"messages": [user("abc " * 500)], "policy": "h2o:budget=400", "max_tokens": 4, "seed": 0, "logprobs": True}
    decoder, steps, gate = sharing.service.model.decoder, [], threading.Event()
    read = decoder.read

    def read_some(chunks):
        steps.append(len(chunks[0].tokens))
        return (sum(steps) < 900 or gate.wait(30)) and read(chunks)

    with mock.patch.object(decoder, "read", side_effect=read_some):
        with sharing.stream("POST", path, json=body | {"stream": True}):
            wait_until(lambda: sum(steps) >= 900)
        wait_until(lambda: all(job.cancelled for job in sharing.service._jobs))
        gate.set()
        wait_until(lambda: sharing.metric("num_requests_running") == 0)
    reply, expected = sharing.ok(path, **body), plain.ok(path, **body)
    assert cached(reply) == sum(steps)
    assert [reply.get(key) for key in ("choices", "logprobs")] == [expected.get(key) for key in ("choices", "logprobs")]


@pytest.mark.parametrize("how", ["delete", "rewind"])
@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions", "/v1/responses"])
def test_erased_text_cannot_be_found_in_a_prefix_and_other_prefixes_stay(sharing, path, how):
    secret, other = [user("My code is 48213. " * 8)], random_tokens(100)
    body = {
        "/generate": {"messages": secret, "max_tokens": 2, "session_id": "mine"},
        "/v1/chat/completions": {"messages": secret, "max_tokens": 2},
        "/v1/responses": {"input": secret, "max_output_tokens": 2},
    }[path]
    sharing.generate(other, session_id="other")
    before = sharing.metric("cache_prefix_bytes")
    session = f"/sessions/{sharing.ok(path, **body)['session_id']}"
    assert sharing.metric("cache_prefix_bytes") > before
    erased = sharing.delete(session) if how == "delete" else sharing.post(f"{session}/rewind", json={"position": 0})
    assert erased.is_success and sharing.metric("cache_prefix_bytes") == before
    assert cached(sharing.ok("/generate", messages=secret, max_tokens=2)) == 0 < cached(sharing.generate(other))


def test_reuse_stays_within_one_key():
    with serve(tiny_chat(), api_key=["one", "two"]) as server:
        body = {"prompt": random_tokens(100), "max_tokens": 1}
        replies = [
            server.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"})
            for key in ("one", "two", "one")
        ]
        assert [cached(reply.json()) for reply in replies] == [0, 0, 100]


@pytest.mark.slow
def test_prefixes_count_against_the_cap_give_way_and_expire():
    capacity = 600 * tiny_chat().backend.entry_bytes
    with serve(tiny_chat(), cache_memory=capacity) as server:
        server.generate(random_tokens(100), policy="full")
        assert server.metric("cache_allocated_bytes") == server.metric("cache_prefix_bytes") > 99 * capacity / 600
        for seed in range(1, 9):
            server.generate(random_tokens(100, seed), policy="full", session_id=f"s{seed}")
            assert server.metric("cache_allocated_bytes") <= capacity
            assert 0 < server.metric("cache_prefix_bytes") <= capacity / 4
        assert (
            cached(server.generate(random_tokens(100, 8), policy="full")) == 99
        )  # although idle sessions fill the cap
        server.generate(random_tokens(500, 9), policy="full")
        assert server.metric("cache_prefix_bytes") == 0
    with serve(tiny_chat(), expire_seconds=0.3) as server:
        server.generate(random_tokens(100))
        wait_until(lambda: server.metric("cache_allocated_bytes") == 0)


REQUESTS = st.fixed_dictionaries(
    {
        "pieces": st.lists(st.integers(0, 1), min_size=1, max_size=4),
        "pins": st.sets(st.integers(0, 3), max_size=1),
        "skim": st.sampled_from([0, 0, 90]),
        "route": st.sampled_from(["/generate", "/v1/chat/completions"]),
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_reuse_gives_the_same_bits_as_reading(family):
    sizes = {"max_position_embeddings": 512} if family == "llama" else {"n_positions": 256}
    with serve(tiny_chat(family, **sizes)) as sharing, serve(tiny_chat(family, **sizes), reuse_prefixes=False) as plain:

        @settings(max_examples=25, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
        @given(st.lists(REQUESTS, min_size=2, max_size=4), st.sampled_from(["sink:window=150", "fade:budget=150"]))
        def compare(requests, policy):
            for each in requests:
                messages = [user("ab"[piece] * 70, pin=at in each["pins"]) for at, piece in enumerate(each["pieces"])]
                body = {
                    "messages": messages,
                    "policy": policy,
                    "skim": each["skim"],
                    "max_tokens": 3,
                    "seed": 0,
                    "logprobs": True,
                }
                one, other = (server.ok(each["route"], **body) for server in (sharing, plain))
                assert (one.get("choices"), one.get("logprobs")) == (other.get("choices"), other.get("logprobs"))

        compare()
        assert sharing.metric("prompt_tokens_reused_total") > plain.metric("prompt_tokens_reused_total") + 1000


def test_a_scored_prompt_leaves_no_prefix(sharing):
    body = {"prompt": random_tokens(200), "max_tokens": 1}
    sharing.ok("/v1/completions", **body, echo=True, logprobs=1)
    assert [cached(sharing.ok("/v1/completions", **body)) > 0 for _ in range(2)] == [False, True]
