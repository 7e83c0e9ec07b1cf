"""Once text is deleted, the store lacks it, and no later request is read faster for it."""

import json

import pytest

from kvkeep_server.store.base import Key
from serving import serve

TEXT = "My PIN is 4711, and this goes on for long enough to be worth keeping as a prefix. " * 3
ASK = [{"role": "user", "content": TEXT}]
POLICIES = ["auto", "sink:window=128"]


def cached(server, policy, messages=ASK):
    reply = server.ok("/v1/chat/completions", messages=messages, policy=policy, max_tokens=1, skim=0)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def named(server, policy):
    server.ok("/generate", session_id="s", messages=ASK, policy=policy, max_tokens=1)
    return lambda: server.delete("/sessions/s")


def rewound(server, policy):
    named(server, policy)
    return lambda: server.post("/sessions/s/rewind", json={"position": 3})


def chat(server, policy, path="/v1/chat/completions", **more):
    reply = server.ok(path, messages=ASK, policy=policy, max_tokens=1, **more)
    return lambda: server.delete(f"/sessions/{reply['session_id']}")


def choices(server, policy):
    return chat(server, policy, n=3)


def message(server, policy):
    return chat(server, policy, "/v1/messages")


def response(server, policy):
    first = server.ok("/v1/responses", input=TEXT, policy=policy, max_output_tokens=1)
    server.ok(
        "/v1/responses", input="And?", instructions="Be brief.", previous_response_id=first["id"], max_output_tokens=1
    )
    assert server.get(f"/sessions/{first['session_id']}/heads").status_code == 200  # which reads a temporary copy
    return lambda: server.delete(f"/sessions/{first['session_id']}")


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("start", [named, rewound, chat, choices, message, response])
def test_deleted_text_is_read_anew(model, start, policy):
    with serve(model) as server:
        assert start(server, policy)().status_code == 200
        assert server.metric("cache_prefix_bytes") == cached(server, policy) == 0
        assert cached(server, policy) > 64, "text that was not deleted is found"


def test_a_chat_that_borrowed_a_checkpoint_keeps_only_its_own_text(model):
    system, policy = {"role": "system", "content": "Be brief. " * 8}, "window:window=200"
    with serve(model, reuse_prefixes=False) as server:
        reply = server.ok("/v1/chat/completions", messages=[system, *ASK], policy=policy, max_tokens=1)
        shared = cached(server, policy, [system, {"role": "user", "content": "Hi"}])
        server.delete(f"/sessions/{reply['session_id']}")
        assert cached(server, policy, [system, *ASK]) == shared == 64


def test_another_sessions_prefix_stays(model):
    with serve(model) as server:
        named(server, "auto")
        server.ok("/generate", session_id="other", prompt="b" * 200, max_tokens=1)
        server.delete("/sessions/other")
        assert cached(server, "auto") > 64


def stored_bytes(server):
    store = server.service.archive.store
    loaded = [store.load(Key("", id)) for id, _ in store.page("", "", 100, True)]
    return b"".join(data for _, records, rows in loaded for data in [*records, *(row.data for row in rows)])


@pytest.mark.parametrize("order", ["dcb", "bdc", "acb", "cad"])
def test_a_deleted_response_leaves_only_the_text_that_others_have(model, store, order):
    parents, made = {"a": None, "b": "a", "c": "b", "d": "a", "e": "a"}, {}
    with serve(model, store=store) as server:
        for name, parent in parents.items():
            body = {"input": f"input-{name}", "instructions": name * 40 if name in "ad" else None, "temperature": 0}
            made[name] = server.ok(
                "/v1/responses", **body, previous_response_id=parent and made[parent]["id"], max_output_tokens=2
            )
        items = {name: server.get(f"/v1/responses/{each['id']}/input_items").json() for name, each in made.items()}
        for deleted in [*order, "e"]:
            assert server.delete(f"/v1/responses/{made.pop(deleted)['id']}").status_code == 200
            histories, stored = json.dumps([items[name] for name in made]), stored_bytes(server)
            for name in parents:
                assert (f"input-{name}".encode() in stored) == (f"input-{name}" in histories)
                assert (name.encode() * 40 in stored) == (name in made and name in "ad")
            assert all(
                server.get(f"/v1/responses/{made[name]['id']}/input_items").json() == items[name] for name in made
            )
    with serve(model, store=store) as server:
        [(name, last)] = made.items()
        assert server.get(f"/v1/responses/{last['id']}/input_items").json() == items[name]
        server.ok("/v1/responses", input="more", previous_response_id=last["id"], max_output_tokens=1)


def test_branches_are_still_deleted_together_once_their_first_response_is_gone(model):
    with serve(model) as server:
        first = server.ok("/v1/responses", input="first", max_output_tokens=1)
        body = {"previous_response_id": first["id"], "max_output_tokens": 1}
        branches = [server.ok("/v1/responses", input=text, **body) for text in ("one", "two", "three")]
        server.delete(f"/v1/responses/{first['id']}")
        assert (
            server.ok("/v1/responses", **body | {"previous_response_id": branches[2]["id"]}, input="on")["usage"][
                "input_tokens_details"
            ]["cached_tokens"]
            >= branches[2]["usage"]["input_tokens"]
        )
        assert server.delete(f"/sessions/{branches[1]['session_id']}").status_code == 200
        assert stored_bytes(server) == b""


def test_a_deletion_does_not_swap_a_reply_for_one_that_differs_only_in_spaces(model):
    with serve(model) as server:
        made = []
        for reply in ("yes", "yes ", "no"):
            earlier = made[-1]["id"] if made else None
            made.append(server.ok("/v1/responses", input="Well?", previous_response_id=earlier, guided_choice=[reply]))
        path = f"/v1/responses/{made[2]['id']}/input_items"
        before = server.get(path).json()
        server.delete(f"/v1/responses/{made[1]['id']}").raise_for_status()
        assert '"yes "' in json.dumps(before) and server.get(path).json() == before
