import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import Client, events, serve, wait_until
from tiny import random_tokens, tiny, tiny_chat

TOKENS = random_tokens(40)


def test_get_list_and_delete(store):
    with serve(tiny(), store=store) as client:
        replies = {name: client.generate(TOKENS, session_id=name, policy="sink:window=6") for name in "cab"}
        session = client.get("/sessions/a").json()
        assert (session["cache"], session["kept"]) == (replies["a"]["cache"], [[0, 4], [41, 47]])
        assert session["last_turn"] == {"finish_reason": "length", "aborted": False, "start": 0} | replies["a"]["usage"]
        first = client.get("/sessions?limit=2").json()
        second = client.get("/sessions", params={"limit": 2, "after": first["next"]}).json()
        assert [each["session_id"] for each in first["sessions"] + second["sessions"]] == ["a", "b", "c"]
        assert second["next"] is None and client.metric("stored_sessions") == 3
        assert [client.delete(f"/sessions/{name}").status_code for name in "abca"] == [200, 200, 200, 404]
        assert client.metric("cache_allocated_bytes") == client.metric("stored_sessions") == 0
        assert not client.service.memory.named
        assert client.generate([5], session_id="a")["cache"]["position"] == 9


def test_a_sessions_tokens_have_pieces_that_join_to_its_text(shared_client):
    text = "a🙂<|im_end|>b"
    shared_client.generate(text, session_id="text", max_tokens=0)
    pages = [shared_client.get("/sessions/text/tokens", params=part).json() for part in ({"end": 3}, {"start": 3})]
    assert pages[0]["pieces"] + pages[1]["pieces"] == shared_client.ok("/tokenize", prompt=text)["pieces"]
    assert "".join(pages[0]["pieces"] + pages[1]["pieces"]) == text


@pytest.mark.parametrize("policy", [None, "window:window=5"])
@pytest.mark.parametrize("cap", [2**30, 12_000], ids=["roomy", "room for one"])
def test_a_fork_goes_on_as_its_origin_would_and_apart_from_it(policy, cap):
    with serve(tiny(), cache_memory=cap) as client:
        origin = client.generate(TOKENS, session_id="a", policy="h2o:budget=20")
        fork = client.ok("/sessions/a/fork", session_id="b", policy=policy)
        assert fork["cache"]["entries"] == 5 if policy else fork["cache"] == origin["cache"]
        assert client.metric("cache_allocated_bytes") <= cap
        went_on = client.generate(TOKENS, session_id="b")
        assert client.get("/sessions/a").json()["cache"] == origin["cache"]
        assert client.generate(TOKENS, session_id="a", policy=policy)["logprobs"] == went_on["logprobs"]


def test_a_refused_fork_leaves_nothing(client):
    client.generate(TOKENS, session_id="a")
    tries = [("a", {"session_id": "a"}), ("x", {"session_id": "b"}), ("a", {"session_id": "b", "policy": "lru"})]
    assert [client.post(f"/sessions/{name}/fork", json=body).status_code for name, body in tries] == [409, 404, 400]
    assert client.metric("stored_sessions") == client.metric("sessions") == 1


def test_two_turns_at_once_and_delete_in_mid_stream(client):
    client.generate("hello", session_id="s")
    with client.endless(session_id="s") as response:
        stream = events(response)
        next(stream)
        second = client.post("/generate", json={"prompt": "x", "session_id": "s"})
        assert (second.status_code, second.json()["error"]["code"]) == (409, "session_busy")
        assert client.delete("/sessions/s").status_code == 200
        assert list(stream)[-1]["error"]["message"] == "the session was deleted"
    assert client.get("/sessions/s").status_code == 404 and client.metric("cache_allocated_bytes") == 0


def test_a_key_sees_only_its_own_sessions(store, caplog):
    caplog.set_level(logging.INFO)
    with serve(tiny(), store=store, api_key=["first-secret", "second-secret"]) as anonymous:
        port = anonymous.base_url.port
        one, other, wrong = (
            Client(port, headers={"Authorization": f"Bearer {key}-secret"}) for key in ("first", "second", "x")
        )
        for path, methods in anonymous.get("/openapi.json").json()["paths"].items():
            for method in methods:
                found = {client.request(method, path).status_code for client in (anonymous, wrong)}
                assert found == ({200} if path in ("/health", "/metrics") else {401}), path
        one.generate("a private prompt", session_id="s")
        assert other.get("/sessions").json()["sessions"] == []
        tries = (
            other.get("/sessions/s"),
            other.delete("/sessions/s"),
            other.post("/sessions/s/fork", json={"session_id": "t"}),
        )
        assert {response.status_code for response in tries} == {404}
        assert other.generate("x", session_id="s")["cache"]["position"] == 9
        response = one.get("/sessions/s")
        assert response.json()["cache"]["position"] == 24
    assert "method=GET path=/sessions/s status=200" in caplog.text
    assert "secret" not in caplog.text and "private" not in caplog.text


@pytest.mark.slow
def test_idle_sessions_expire(store):
    with serve(tiny(), store=store, expire_seconds=1) as client:
        client.generate("hello", session_id="idle")
        wait_until(
            lambda: client.generate("x", session_id="active") and client.get("/sessions/idle").status_code == 404
        )
        assert client.get("/sessions/active").json()["cache"]["position"] > 9
        wait_until(lambda: client.metric("cache_allocated_bytes") == 0)


def test_by_default_chats_and_responses_expire_and_named_sessions_stay(store, monkeypatch):
    monkeypatch.setattr("kvkeep_server.sessions.directory.CHAT_SECONDS", 0.2)
    with serve(tiny_chat(), store=store) as client:
        client.generate("hello", session_id="named")
        chat = client.ok("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
        response = client.ok("/v1/responses", input="Hello", max_output_tokens=1)
        paths = f"/sessions/{chat['session_id']}", f"/v1/responses/{response['id']}"
        wait_until(lambda: all(client.get(path).status_code == 404 for path in paths))
        assert client.get("/sessions/named").status_code == 200


def test_the_number_of_sessions_is_limited():
    with serve(tiny(), max_sessions=1) as client:
        for _ in range(2):
            client.generate("x", session_id="a")
        tries = (
            client.post("/generate", json={"prompt": "x", "session_id": "b"}),
            client.post("/sessions/a/fork", json={"session_id": "b"}),
        )
        assert {(each.status_code, each.json()["error"]["code"]) for each in tries} == {(429, "too_many_sessions")}


def test_first_turns_at_once_cannot_pass_the_limit():
    with serve(tiny(), max_sessions=2) as client, ThreadPoolExecutor(12) as pool:
        pool.map(lambda name: client.post("/generate", json={"prompt": "x", "session_id": str(name)}), range(12))
        pool.shutdown()
        assert client.metric("stored_sessions") == 2


@pytest.mark.slow
def test_a_session_does_not_expire_in_the_middle_of_a_turn(store):
    with serve(tiny(), store=store, expire_seconds=1) as client:
        client.generate("hello", session_id="busy")
        with client.endless(session_id="busy"):
            client.generate("hello", session_id="idle")
            wait_until(lambda: client.get("/sessions/idle").status_code == 404)
            assert client.get("/sessions/busy").json()["cache"]["position"] == 13
