"""A session's messages, rewinding it, and its file."""

import json
import zlib

import pytest

from kvkeep.chat.messages import Message
from kvkeep_server import limits
from scripted import CLOCK
from serving import serve
from tiny import random_tokens, tiny, tiny_chat

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": True}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def server():
    with serve(tiny_chat()) as client:
        yield client


def user(text):
    return {"role": "user", "content": text}


def say(server, name, *messages, **more):
    return server.ok("/generate", session_id=name, messages=list(messages), **GREEDY | more)


def stream(server, name):
    return "".join(server.get(f"/sessions/{name}/tokens").json()["pieces"])


def test_the_transcript_is_paged_and_says_what_became_of_each_message(server):
    replies = [say(server, "t", SYSTEM, user("first"), policy="sink:window=40"), say(server, "t", user("x" * 20))]
    pages = [server.get("/sessions/t/messages", params={"limit": 3}).json()]
    pages.append(server.get("/sessions/t/messages", params={"after": pages[0]["next"]}).json())
    messages = [message for page in pages for message in page["messages"]]
    assert pages[1]["next"] is None
    assert [(each["role"], each["content"], each["pinned"], each["state"]) for each in messages] == [
        ("system", "Be brief.", True, "kept"),
        ("user", "first", False, "evicted"),
        ("assistant", replies[0]["text"], False, "evicted"),
        ("user", "x" * 20, False, "partly"),
        ("assistant", replies[1]["text"], False, "kept"),
    ]
    pieces = server.get("/sessions/t/tokens").json()["pieces"]
    assert "".join(pieces[messages[1]["start"] : messages[1]["end"]]) == "<|im_start|>user\nfirst"
    assert [messages[2]["end"], messages[4]["end"]] == [reply["cache"]["position"] for reply in replies]


@pytest.mark.slow
@pytest.mark.parametrize(
    "opening", [[SYSTEM], [user("one")], [SYSTEM, user("one"), {"role": "assistant", "content": "a"}]]
)
@pytest.mark.parametrize("switch", [False, True])
def test_messages_that_got_no_reply_are_followed_by_no_empty_one(store, opening, switch):
    with serve(tiny_chat(), store=store) as server:
        say(server, "apart", *opening, max_tokens=0, policy="sink:window=90")
        if switch:
            server.ok("/generate", session_id="apart", policy="sink:window=99", max_tokens=0)
        apart = say(server, "apart", user("two"))
        whole = say(server, "whole", *opening, user("two"), policy=apart["cache"]["policy"])
        assert apart["logprobs"] == whole["logprobs"]
    with serve(tiny_chat(), store=store) as server:
        assert stream(server, "apart") == stream(server, "whole") and "assistant\n<|im_end|>" not in stream(
            server, "apart"
        )
        assert server.get("/sessions/apart/messages").json() == server.get("/sessions/whole/messages").json()
        assert say(server, "apart", user("three"))["logprobs"] == say(server, "whole", user("three"))["logprobs"]


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["sink:window=24", "h2o:budget=48,window=8"])
def test_a_rewound_session_is_as_it_was_also_after_a_restart(store, policy):
    with serve(tiny_chat(), store=store) as server:
        say(server, "s", SYSTEM, user("one"), policy=policy)
        say(server, "s", user("two"))
        then, messages = server.get("/sessions/s").json(), server.get("/sessions/s/messages").json()
        expected = say(server, "s", user("three"))
        for body in ({"messages": 5}, {"position": then["cache"]["position"]}):
            say(server, "s", user("to be taken back"), policy="window:window=5", rebuild="position" in body)
            assert server.ok("/sessions/s/rewind", **body) == then | {"last_turn": None}
            assert server.get("/sessions/s/messages").json() == messages
    with serve(tiny_chat(), store=store) as server:
        reply = say(server, "s", user("three"))
        assert (reply["logprobs"], reply["cache"]) == (expected["logprobs"], expected["cache"])


def test_taking_back_the_last_exchange_reads_nothing(server, tokens_read):
    say(server, "undo", user("x" * 300), policy="h2o:budget=32")
    say(server, "undo", user("oops"))
    tokens_read.clear()
    server.ok("/sessions/undo/rewind", messages=2)
    assert tokens_read == []


def test_a_rewind_into_a_prompt_equals_a_session_that_got_only_that_much(server):
    tokens = random_tokens(90)
    server.generate(tokens, session_id="mid", policy="tova:budget=20")
    assert server.ok("/sessions/mid/rewind", position=50)["cache"]["position"] == 50
    fresh = server.generate([*tokens[:50], 9], policy="tova:budget=20")
    assert server.generate([9], session_id="mid")["logprobs"] == fresh["logprobs"]
    assert server.ok("/sessions/mid/rewind", position=0)["cache"]["entries"] == 0
    assert server.generate([9], session_id="mid")["logprobs"] == server.generate([9])["logprobs"]


@pytest.mark.parametrize(
    "body", [{}, {"position": 1, "messages": 1}, {"position": 999}, {"messages": 3}, {"position": -1}]
)
def test_a_bad_rewind_changes_nothing(server, body):
    server.delete("/sessions/bad")
    assert server.post("/sessions/bad/rewind", json={"position": 0}).status_code == 404
    say(server, "bad", user("one"))
    before = server.get("/sessions/bad").json()
    assert server.post("/sessions/bad/rewind", json=body).status_code in (400, 422)
    assert server.get("/sessions/bad").json() == before


@pytest.fixture(scope="module")
def exported(server):
    say(server, "origin", SYSTEM, user("My code is 7. " + "x " * 60), policy="sink:window=96,recall=48")
    assert say(server, "origin", user("What is my code?"))["cache"]["recalled"]
    say(server, "origin", user("and on"), policy="h2o:budget=64")
    return server.get("/sessions/origin/export").content


def test_an_imported_session_goes_on_as_its_origin_does(server, exported, store):
    server.ok("/sessions/origin/fork", session_id=(twin := f"twin-{len(store)}"))
    with serve(tiny_chat(), store=store) as other:
        assert other.put("/sessions/origin", content=exported).json() == server.get("/sessions/origin").json()
        assert other.get("/sessions/origin/messages").json() == server.get("/sessions/origin/messages").json()
        assert other.put("/sessions/origin", content=exported).json()["error"]["code"] == "session_exists"
        assert say(other, "origin", user("more"))["logprobs"] == say(server, twin, user("more"))["logprobs"]


def edited(data, edit):
    """A file whose checksum is right, and whose summary, header or tokens are not."""
    opening, summary, header, tokens = data[:-4].split(b"\n", 3)
    parts = {"summary": json.loads(summary), "header": json.loads(header), "tokens": tokens}
    edit(parts)
    data = b"\n".join([opening, *(json.dumps(parts[name]).encode() for name in ("summary", "header")), parts["tokens"]])
    return data + zlib.crc32(data).to_bytes(4, "little")


DAMAGE = {
    "empty": (lambda data: b"", 400, "not a kvkeep session file"),
    "JSON": (lambda data: b'{"messages": []}', 400, "not a kvkeep session file"),
    "cut short": (lambda data: data[:-9], 400, "checksum"),
    "one bit": (lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:], 400, "checksum"),
    "sent as text": (lambda data: data.replace(b"\n", b"\r\n"), 400, "binary"),
    "later": (lambda data: data.replace(b"session 2", b"session 3"), 400, "upgrade"),
    "too large": (lambda data: data + bytes(limits.FILE_BYTES), 413, "limit"),
}
EDITS = {
    "token id": lambda parts: parts.update(tokens=b"\xff" * 4 + parts["tokens"][4:]),
    "half a token": lambda parts: parts.update(tokens=parts["tokens"] + b"\0"),
    "fewer tokens": lambda parts: parts.update(tokens=parts["tokens"][:40]),
    "no events": lambda parts: parts["header"].update(events=[]),
    "events reversed": lambda parts: parts["header"]["events"].reverse(),
    "unknown event": lambda parts: parts["header"]["events"].append({"kind": "run", "at": 0}),
    "recalled id": lambda parts: parts["header"]["events"][1].update(tokens=[999]),
    "empty recall": lambda parts: parts["header"]["events"][1].update(tokens=[]),
    "huge window": lambda parts: parts["header"]["events"][0]["policy"].update(window=10**9),
    "unresolved": lambda parts: parts["header"]["events"][0]["policy"].update(first="auto"),
    "message place": lambda parts: parts["header"]["messages"][1].__setitem__(1, [9, 5, 10**6, True]),
    "surrogate": lambda parts: parts["header"]["messages"][1][0].__setitem__(1, "\ud800"),
    "turn end": lambda parts: parts["header"]["turn_ends"].insert(0, [3, 1, 9]),
    "kept": lambda parts: parts["summary"]["state"].update(kept=[[5, 10**6]]),
    "position": lambda parts: parts["summary"]["state"].update(position=3),
    "trimmed": lambda parts: parts["summary"].update(trimmed=[1, 99]),
    "spec": lambda parts: parts["summary"].update(spec="{"),
    "deep tools": lambda parts: parts["header"].update(setup=["[" * 50_000, ""]),
    "surrogate in variables": lambda parts: parts["header"].update(setup=["", json.dumps({"a": "\ud800"})]),
    "twin tools": lambda parts: parts["header"].update(setup=[json.dumps([CLOCK, CLOCK]), ""]),
    "no summary": lambda parts: parts.update(summary=[]),
}
DAMAGE |= {name: (lambda data, edit=edit: edited(data, edit), 400, "not valid") for name, edit in EDITS.items()}
DAMAGE["many keys"] = (
    lambda data: edited(data, lambda parts: parts["summary"].update(dict.fromkeys(range(20_000)))),
    413,
    "keys in one object",
)
DAMAGE["plug-in"] = (
    lambda data: edited(data, lambda parts: parts["header"]["events"][0].update(policy={"name": "x"})),
    409,
    "plug-in",
)


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_gets_a_clear_4xx_and_changes_nothing(server, exported, name):
    damage, status, words = DAMAGE[name]
    before = server.get("/sessions").json()
    response = server.put("/sessions/new", content=damage(exported))
    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text
    assert server.get("/sessions").json() == before


@pytest.mark.parametrize(("request_json", "status"), [("{}", 200), ("not JSON", 400), ("[]", 400), (7, 400)])
def test_a_receipt_in_the_last_releases_format_must_be_json(server, exported, request_json, status):
    def as_format_1(parts):
        messages = [dict(zip(Message._fields, each, strict=True), place=at) for each, at in parts["header"]["messages"]]
        messages[-1]["receipt"] = ["resp_1", request_json]
        parts["header"]["messages"] = messages
        del parts["header"]["setup"]

    response = server.put(f"/sessions/receipt-{status}", content=edited(exported, as_format_1))
    assert (response.status_code, "receipt is not" in response.text) == (status, status == 400), response.text


def test_the_editing_itself_does_no_damage(server, exported):
    assert server.put("/sessions/unedited", content=edited(exported, lambda parts: None)).status_code == 200


def test_another_models_file_is_refused(exported):
    with serve(tiny("gpt2")) as other:
        assert other.put("/sessions/new", content=exported).json()["error"]["code"] == "other_model"
