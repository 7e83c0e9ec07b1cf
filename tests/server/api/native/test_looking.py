"""The requests that look at a session and leave it as it was: its heads, and scoring a text after it."""

import json
from pathlib import Path

import pytest

from serving import serve
from tiny import FADE, checkpoint, held, logprobs, random_tokens, run, tiny, tiny_chat

PROMPT, TEXT = random_tokens(150), random_tokens(40, 1)
POLICIES = [FADE, "sink:first=3,window=9"]


def expected_logprobs(stream, policy, model=None):
    return logprobs(model or tiny(), [*stream, *TEXT], policy)[len(stream) - 1 :][range(len(TEXT)), TEXT].tolist()


def everything(client, name):
    return [client.get(f"/sessions/{name}{part}").json() for part in ("", "/heads", "/tokens", "/messages")]


@pytest.mark.parametrize("policy", POLICIES)
def test_heads_lists_what_the_cache_holds_in_memory_or_not(policy, tmp_path):
    store = str(tmp_path / "sessions.db")
    with serve(tiny(), store=store) as client:
        cache = client.generate(PROMPT, session_id="s", policy=policy)["cache"]
        listing = client.get("/sessions/s/heads").json()
        assert client.get("/sessions/none/heads").status_code == 404
    with serve(tiny(), store=store) as client:
        assert client.get("/sessions/s/heads").json() == listing
    heads = listing["heads"]
    assert [(each["layer"], each["head"]) for each in heads] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    positions = [[at for span in each["kept"] for at in range(*span)] for each in heads]
    assert positions == held(run(tiny(), PROMPT, policy, max_tokens=8).session)
    assert [each["entries"] for each in heads] == list(map(len, positions))
    assert sum(map(len, positions)) * tiny().backend.slot_bytes == cache["bytes"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_text_is_scored_after_a_session_which_stays_as_it_was(client, policy, max_tokens, tokens_read):
    for name in ("scored", "twin"):
        made = client.generate(PROMPT, session_id=name, policy=policy, max_tokens=max_tokens)["token_ids"]
    before, expected = everything(client, "scored"), expected_logprobs([*PROMPT, *made], policy)
    tokens_read.clear()
    for _ in range(2):
        assert client.ok("/score", prompt=TEXT, session_id="scored")["logprobs"] == pytest.approx(expected, abs=1e-5)
    assert sum(tokens_read) <= 2 * (len(TEXT) + 1)
    tokens_read.clear()
    assert client.ok("/score", prompt=TEXT, session_id="scored", policy="full")["cache"]["policy"] == {"name": "full"}
    assert everything(client, "scored") == before
    # After a scored policy the heads hold different tokens, so `full` reads the stream again.
    read_again = len(PROMPT) + len(made) if policy == FADE else 0
    assert read_again < sum(tokens_read) <= read_again + len(TEXT) + 1
    one, other = (client.generate("x", session_id=name) for name in ("scored", "twin"))
    assert (one["logprobs"], one["cache"]) == (other["logprobs"], other["cache"])


def test_a_chat_that_was_not_answered_yet_is_scored_as_its_reply_after_a_restart(tmp_path):
    store = str(tmp_path / "sessions.db")
    with serve(tiny_chat(), store=store, policy=FADE) as client:
        messages = [{"role": "user", "content": "Hello " * 9}]
        client.ok("/generate", session_id="s", messages=messages, max_tokens=0, keep_question=False)
        before = everything(client, "s")
    with serve(tiny_chat(), store=store) as client:
        found = client.ok("/score", prompt=TEXT, session_id="s")["logprobs"]
        assert found == pytest.approx(expected_logprobs(before[2]["token_ids"], FADE, tiny_chat()), abs=1e-5)
        assert everything(client, "s") == before


def test_scoring_needs_a_session_that_exists_and_a_token(client):
    assert client.post("/score", json={"prompt": TEXT, "session_id": "none"}).status_code == 404
    assert client.get("/sessions").json()["sessions"] == []
    client.generate(PROMPT, session_id="s")
    assert len(client.ok("/score", prompt=[5], session_id="s")["logprobs"]) == 1
    assert client.post("/score", json={"prompt": "", "session_id": "s"}).json()["error"]["param"] == "prompt"


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "lfm2", "gpt_oss"])
def test_heads_and_the_gauges_tell_fixed_state_from_entries(family):
    model = tiny(family)
    with serve(model) as client:
        cache = client.generate(PROMPT, session_id="s", policy="sink:window=8")["cache"]
        client.generate(PROMPT, session_id="whole")
        listing = client.get("/sessions/s/heads").json()
        beyond_entries = cache["bytes"] - sum(head["entries"] for head in listing["heads"]) * model.backend.slot_bytes
        assert client.metric("cache_fixed_state_bytes", policy="sink") == beyond_entries
        assert [client.metric("sessions_evicting", policy=name) for name in ("sink", "auto")] == [1, 0]
        assert client.metric("auto_allowance_entries") == client.get("/policies").json()["default"]["budget"]
        assert not client.get("/health").json()["thinks"]
    others = json.loads(Path(checkpoint(family), "config.json").read_text())["num_hidden_layers"] - listing["layers"]
    fixed_state = {"layers": others, "bytes": beyond_entries, "reaches_any_age": family == "qwen3_5"}
    assert listing.get("fixed_state") == (None if family == "llama" else fixed_state)
