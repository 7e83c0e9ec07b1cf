import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvkeep.engine.sampling import Sampler
from oracles import masked_logprobs, visible
from serving import events, serve, wait_until
from tiny import POSITIONAL, SCORED, checkpoint, random_tokens, tiny

TOKENS = random_tokens(40)
ENTRY_BYTES = 2 * 2 * 2 * 12 * 4  # layers, K/V heads, K and V, head size, float32


def said(reply):
    return reply["token_ids"], reply["logprobs"]


def streamed(client, **body):
    with client.stream("POST", "/generate", json={"stream": True} | body) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        return list(events(response))


@pytest.fixture
def script(monkeypatch):
    """Makes the model answer a one-token prompt with a given text, which no random model would."""

    def answer(text, *more):
        tokens = [*tiny().tokenizer.encode(text), *more]
        monkeypatch.setattr(Sampler, "sample", lambda self, logits, position, avoided: tokens[position - 1])

    return answer


def test_the_reply_and_the_metrics_agree(client):
    reply = client.generate(TOKENS, session_id="demo", policy="sink:first=8,window=16", max_tokens=2)
    assert reply["cache"] == {
        "policy": {"name": "sink", "first": 8, "window": 16, "recall": 0},
        "position": 42,
        "entries": 24,
        "evicted": 17,
        "bytes": 24 * ENTRY_BYTES,
        "recalled": [],
    }
    assert reply["usage"] == {"prompt_tokens": 40, "completion_tokens": 2, "total_tokens": 42}
    expected = {
        "cache_entries": 24,
        "cache_bytes": 24 * ENTRY_BYTES,
        "sessions": 1,
        "cache_evicted_entries_total": 17,
        "prompt_tokens_total": 40,
        "generation_tokens_total": 2,
        "inter_token_latency_seconds_count": 1,
        "time_to_first_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
    }
    assert {name: client.metric(name, policy="sink") for name in expected} == expected
    assert client.metric("requests_total", outcome="finished") == client.metric("requests_total") == 1
    assert "demo" not in client.get("/metrics").text


def test_without_a_session_nothing_is_kept(client):
    assert client.generate("hello")["session_id"] is None
    assert (client.metric("cache_allocated_bytes"), client.get("/sessions").json()["sessions"]) == (0, [])


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_streamed_text_has_no_half_characters(shared_client, script, max_tokens):
    script("🙂한국어")
    whole = shared_client.ok("/generate", prompt="a", max_tokens=max_tokens)
    *deltas, last = streamed(shared_client, prompt="a", max_tokens=max_tokens)
    assert (
        "".join(event["text"] for event in deltas)
        == whole["text"]
        == "🙂한".encode()[:max_tokens].decode(errors="ignore")
    )
    assert [token for event in deltas for token in event["token_ids"]] == whole["token_ids"]
    assert (last["done"], last["text"], last["token_ids"], last["cache"]) == (True, "", [], whole["cache"])


@pytest.mark.parametrize(
    ("stop", "deltas", "reason"),
    [
        ("END", ["a", "", "", "ENb", "", "", ""], "stop"),
        (["ENDxy", "zz"], ["a", "", "", "ENb", "", "", "", "ENDx"], "length"),
    ],
)
def test_a_stop_string_spans_tokens(shared_client, script, stop, deltas, reason):
    script("aENbENDx")
    *found, last = streamed(shared_client, prompt="a", max_tokens=8, stop=stop)
    assert ([event["text"] for event in found], last["finish_reason"]) == (deltas, reason)
    assert last["cache"]["position"] == 1 + len(deltas)


def test_the_end_token_stops_a_turn_and_stays_in_the_stream(shared_client, script):
    script("h\u2028", 2, 9)
    *deltas, last = streamed(shared_client, prompt="a", stop="\u2028!")
    assert "".join(event["text"] for event in deltas) == "h\u2028"
    assert (deltas[-1]["token_ids"], last["finish_reason"], last["cache"]["position"]) == ([2], "stop", 6)


def test_alone_among_others_and_seed_0_twice(shared_client):
    def ask(policy):
        return said(shared_client.generate(TOKENS, policy=policy, temperature=1, seed=0, max_tokens=60))

    with ThreadPoolExecutor(10) as pool:
        together = list(pool.map(ask, POSITIONAL + SCORED))
    assert together == [ask(policy) for policy in POSITIONAL + SCORED]


@pytest.mark.parametrize("extreme", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}])
def test_extreme_sampling_is_greedy(shared_client, extreme):
    assert said(shared_client.generate(TOKENS, **extreme)) == said(shared_client.generate(TOKENS))


def test_a_live_session_switches_by_body_query_or_header(client):
    def entries(url="/generate", headers=None, **body):
        headers = {"X-Session-ID": "s"} | (headers or {})
        return client.post(url, json={"prompt": TOKENS, "max_tokens": 0} | body, headers=headers).json()["cache"][
            "entries"
        ]

    assert entries(policy={"name": "window", "window": 30}) == 30
    assert entries("/generate?policy=window:window=20") == 20
    assert entries(headers={"X-KV-Policy": "window: window=10,"}) == 10
    assert entries() == 10
    assert entries("/generate?policy=sink:first=4", policy="sink", rebuild=True) == 200
    assert (client.metric("sessions", policy="window"), client.metric("cache_entries", policy="sink")) == (0, 200)


def test_score_agrees_with_transformers(shared_client):
    reply = shared_client.ok("/score", prompt=TOKENS, policy="window:window=4")
    expected = masked_logprobs(checkpoint(), TOKENS, visible(40, 4))[range(39), TOKENS[1:]]
    assert reply["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert reply["perplexity"] == pytest.approx((-expected.mean()).exp().item(), rel=1e-4)
    assert (reply["cache"]["entries"], reply["cache"]["evicted"]) == (4, 36)


def test_the_reply_says_when_learned_positions_restart():
    with serve(tiny("gpt2")) as client:
        cache = client.generate(random_tokens(130), policy="sink")["cache"]
    assert (cache["policy"]["window"], cache["restarts"]) == (64, 1)


def leave_a_stream(client):
    with client.endless(session_id="s") as response:
        next(events(response))


def leave_a_whole_reply(client):
    with pytest.raises(httpx.ReadTimeout):
        body = {"prompt": "go", "session_id": "s", "max_tokens": 65536, "ignore_eos": True}
        client.post("/generate", json=body, timeout=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("leave", [leave_a_stream, leave_a_whole_reply])
@pytest.mark.parametrize("others", [0, 3])
def test_the_client_leaves(client, leave, others):
    streams = [client.endless() for _ in range(others)]
    for stream in streams:
        stream.__enter__()
    leave(client)
    wait_until(lambda: client.metric("num_requests_running") == others)
    wait_until(lambda: client.metric("requests_total", outcome="aborted") == 1)
    session = client.get("/sessions/s").json()
    position, history = session["cache"]["position"], client.get("/sessions/s/tokens").json()["token_ids"]
    assert session["last_turn"]["aborted"] and 2 < position == len(history) < 65536
    resumed = client.generate([9], session_id="s", expect_position=position)
    for stream in streams:
        stream.__exit__(None, None, None)
    assert said(resumed) == said(client.generate([*history, 9]))


def test_a_very_long_prompt_stops_nothing_else_and_can_be_left_half_read(client):
    long = random_tokens(250_000)
    with client.endless(prompt=long, session_id="long"):
        assert streamed(client, prompt="hi", max_tokens=30, ignore_eos=True)[-1]["done"]
        assert client.get("/health").status_code == 200
        assert client.metric("num_requests_running") == 1 and client.metric("generation_tokens_total") == 30
        assert client.get("/sessions/long").json()["busy"]
    wait_until(lambda: not client.metric("num_requests_running"))
    position = client.get("/sessions/long").json()["cache"]["position"]
    assert 0 < position < len(long)
    assert said(client.generate([9], session_id="long")) == said(client.generate([*long[:position], 9]))


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["raise", "nan", "shape"])
def test_a_failed_plug_in_fails_its_own_turn_alone(client, fault, stream):
    for name in ("hit", "spared"):
        client.generate(TOKENS[:10], session_id=name, policy="sink:window=30")
    before = client.get("/sessions/hit").json()
    with client.endless() as neighbour:
        body = {"prompt": [5], "session_id": "hit", "policy": f"faulty:budget=24,fault={fault}", "stream": stream}
        response = client.post("/generate", json=body | {"ignore_eos": True})
        assert all("error" not in event for event, _ in zip(events(neighbour), range(50), strict=False))
    error = json.loads(response.text.split("event: error\ndata: ")[1]) if stream else response.json()
    assert error["error"]["code"] == "policy_failed" and "policy faulty" in error["error"]["message"]
    assert client.get("/sessions/hit").json() == before and client.metric("requests_total", outcome="failed") == 1
    assert said(client.generate([9], session_id="hit")) == said(client.generate([9], session_id="spared"))


def test_policies_are_listed_with_their_schemas(client):
    listed = {policy["name"]: policy["parameters"] for policy in client.get("/policies").json()["policies"]}
    assert listed["block"]["required"] == ["start", "size"]
    assert listed["faulty"]["properties"]["fault"]["default"] == "raise"
    assert "swagger" in client.get("/docs").text
