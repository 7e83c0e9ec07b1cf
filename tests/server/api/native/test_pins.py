"""Pins and skims through the routes and the library."""

import pytest

import kvkeep
from front_end import SYSTEM, App, exchanges, user
from serving import serve
from tiny import chat_checkpoint, random_tokens, tiny_chat

POLICIES = ["sink:window=64", "h2o:budget=128", "fade:budget=80"]


@pytest.fixture(scope="module")
def server():
    with serve(tiny_chat()) as client:
        yield client


def states(server, name):
    return [(each["pinned"], each["state"]) for each in server.get(f"/sessions/{name}/messages").json()["messages"]]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pinned_message_is_read_although_all_around_it_is_skimmed_and_stays(server, policy):
    app = App(server, [SYSTEM, *exchanges(30), user("Keep me", pin=True), *exchanges(60)[1:]], policy=policy)
    for text in ("one", "x" * 400):
        app.send(text)
        assert 61 in app.cache["kept_messages"] and app.cache["entries"] <= 128 + 19  # and the system message
        assert app.text_at(app.cache["pins"]) == "<|im_start|>user\nKeep me<|im_end|>\n"
    app.messages[61] = user("Keep me")
    app.send("two")
    assert "pins" not in app.cache and 61 not in app.cache["kept_messages"]


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("is_evicted", [False, True])
def test_an_earlier_message_can_be_pinned_and_let_go_and_it_survives_a_restart(policy, is_evicted, store):
    def say(server, text, name="s", **fields):
        body = {"messages": [user(text)], "max_tokens": 2, "seed": 0, "logprobs": True, "policy": policy}
        body["keep_question"] = False  # a rebuild does not repeat earlier questions' pins
        return server.ok("/generate", session_id=name, **body | fields)

    with serve(tiny_chat(), store=store) as server:
        for name in ("s", "early"):
            say(server, "Keep me", name, messages=[SYSTEM, user("Keep me", pin=name == "early")])
            say(server, "x" * 300 * is_evicted, name, max_tokens=0)
        assert (states(server, "s")[1][1] != "kept") == is_evicted
        assert server.ok("/sessions/s/pins", start=25, skim=0)["cache"]["pins"] == [[19, 34]]
        say(server, "y" * 200, "early")
        say(server, "y" * 200)
        server.put("/sessions/copy", content=server.get("/sessions/s/export").content).raise_for_status()
    with serve(tiny_chat(), store=store) as server:
        assert states(server, "s")[:2] == [(True, "kept")] * 2
        replies = [say(server, "z", name)["logprobs"] for name in ("s", "copy", "early")]
        assert replies[0] == replies[1] and (replies[0] == replies[2] or not is_evicted)
        missing = server.delete("/sessions/s/pins/20")
        assert missing.status_code == 404 and "begin at 19" in missing.json()["error"]["message"]
        assert "pins" not in server.delete("/sessions/s/pins/19").json()["cache"]
        assert states(server, "s")[1] == (False, "evicted" if "sink" in policy else "kept")


def test_a_prompt_can_be_pinned_and_one_that_does_not_fit_changes_nothing(server):
    server.generate(random_tokens(40), session_id="plain", policy="window:window=32", max_tokens=0)
    assert server.generate("keep", session_id="plain", pin=True)["cache"]["pins"] == [[40, 44]]
    server.generate(random_tokens(99), session_id="plain")
    before = server.get("/sessions/plain").json()
    assert before["kept"][0] == [40, 44] and before["cache"]["entries"] == 32
    refusals = {
        "32 tokens": ("/generate", {"session_id": "plain", "prompt": "x" * 28, "pin": True}),
        "needs a prompt": ("/generate", {"session_id": "plain", "pin": True}),
        "pinned already": ("/sessions/plain/pins", {"start": 43, "end": 45}),
        "give an end": ("/sessions/plain/pins", {"start": 3}),
        "within them": ("/sessions/plain/pins", {"start": 3, "end": 999}),
    }
    for words, (path, body) in refusals.items():
        assert words in server.post(path, json=body).json()["error"]["message"]
    assert server.get("/sessions/plain").json() == before


def test_other_routes_skim_only_when_asked_to_and_never_when_they_score():
    prompt, body = random_tokens(500), {"policy": "sink:window=32"}
    with serve(tiny_chat()) as server, serve(tiny_chat(), skim=60) as skimming:
        assert "skimmed" not in server.generate(prompt, **body)["cache"]
        expected = server.generate(prompt[:4] + prompt[-60:], **body)["logprobs"]
        for reply in (server.generate(prompt, skim=60, **body), skimming.generate(prompt, **body)):
            assert (reply["cache"]["skimmed"], reply["logprobs"]) == (436, expected)
        assert skimming.metric("prompt_tokens_skimmed_total") == 436 and skimming.metric("prompt_tokens_total") == 64
        scoring = {"prompt": prompt, "echo": True, "logprobs": 0} | body
        assert skimming.ok("/v1/completions", **scoring)["cache"]["skimmed"] == 0
        assert server.post("/v1/completions", json=scoring | {"skim": 60}).json()["error"]["param"] == "skim"


def test_the_library_pins_skims_rebuilds_and_rewinds_into_skimmed_text():
    prompt, options = random_tokens(500), {"max_tokens": 4, "seed": 0, "logprobs": True, "temperature": 0}
    with kvkeep.load(chat_checkpoint(), device="cpu", threads=1) as runtime:
        session = runtime.session(policy="sink:window=32")
        assert session.generate(prompt, skim=60, max_tokens=0).cache.skimmed == 436
        session.pin(100, 104)
        assert session.cache.pins == [(100, 104)] and session.heads().heads[0].kept == [(0, 4), (100, 104), (472, 500)]
        session.unpin(100)
        session.rewind(position=300)
        short = runtime.session(policy="sink:window=32").generate(prompt[:4] + prompt[228:300], **options)
        assert session.generate(**options).logprobs == short.logprobs
        assert session.generate(rebuild=True, skim=40, max_tokens=0).cache.skimmed == 304 - 44


EDITS = {
    "system": lambda messages: [{"role": "system", "content": "Be very brief."}, *messages[1:]],
    "earlier": lambda messages: [*messages[:3], user("Another question"), *messages[4:]],
    "removed": lambda messages: [*messages[:3], *messages[7:]],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("policy", "name"), [("sink:window=128", None), ("auto", "named")])
def test_a_pin_set_by_route_stays_with_its_message(server, policy, name, edit):
    twin = [user("Keep me"), {"role": "assistant", "content": "Yes"}]
    label = f"{edit} {name}"
    history = [SYSTEM, *exchanges(2, label), *twin, *exchanges(2, "then"), *twin, *exchanges(9, "later")]
    app = App(server, history, name and label.replace(" ", "-"), policy=policy)
    for turn in range(3):
        app.send(f"{label} {turn}")
    starts = [each["start"] for each in server.get(f"/sessions/{app.id}/messages").json()["messages"]]
    for span in ({"start": starts[11]}, {"start": starts[15] + 6, "end": starts[15] + 11}):
        assert server.post(f"/sessions/{app.id}/pins", json=span).is_success
    app.messages = EDITS[edit](app.messages)
    app.send("Go on")
    assert app.text_at(app.cache["pins"]) == "<|im_start|>user\nKeep me<|im_end|>\n|later"
    at = app.messages.index(user("later 0")) - 2
    assert [index for index, each in enumerate(states(server, app.id)) if each == (True, "kept")][-1] == at
    app.messages[at + 4] = user("changed")
    app.send("And on")
    assert app.text_at(app.cache["pins"]) == "<|im_start|>user\nKeep me<|im_end|>\n"
