"""What chat apps expect of a server, beyond OpenAI's protocol."""

import json
import threading
from unittest import mock

import pytest

from front_end import SYSTEM, App, chatml, user
from kvkeep.errors import InputError
from kvkeep_server.api import delivery
from kvkeep_server.settings import Settings, read_settings
from serving import events, serve
from tiny import CHATML, tiny_chat

HELLO = [user("hello")]
STARTED = {"role": "assistant", "content": "Dear Sir, I am"}


@pytest.fixture(scope="module")
def model(chat_model):
    """Its context is short enough to fill."""
    return chat_model()


def test_each_listed_model_name_chooses_its_policy(server, sdk, model):
    names = [each.id for each in sdk.models.list()][1:]
    assert len(names) > 2 and all(sdk.models.retrieve(name).id == name for name in names)
    for name in [*names, "any@window:window=9"]:
        reply = server.ok("/v1/chat/completions", model=name, messages=HELLO, max_tokens=1)
        spec = name.rpartition("@")[2]
        assert reply["model"] == f"{model.name}@{spec}" and reply["cache"]["policy"]["name"] == spec.partition(":")[0]
    assert server.ok("/v1/completions", model="claude@2024", prompt="a")["cache"]["policy"]["name"] == "auto"
    for body in ({"model": f"{model.name}@snik"}, {"model": "x@ful"}, {"model": "any@full", "policy": "sink"}):
        assert server.post("/v1/completions", json={"prompt": "a"} | body).json()["error"]["param"] == "policy"


def test_only_an_allowed_origin_gets_cors_and_its_preflight_needs_no_key(server, model):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-kv-policy"}
    app, other = {"Origin": "https://app.example"}, {"Origin": "https://other.example"}
    assert "access-control-allow-origin" not in server.options("/generate", headers=app | asking).headers
    with serve(model, allow_origin=["https://App.example:443/"], api_key=["key"]) as guarded:
        assert guarded.options("/v1/chat/completions", headers=app | asking).status_code == 200
        assert guarded.options("/v1/chat/completions", headers=other | asking).status_code == 400
        for key, status in (("key", 200), ("wrong", 401)):
            response = guarded.post("/generate", json={"prompt": "a"}, headers=app | {"Authorization": f"Bearer {key}"})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, app["Origin"])
    with pytest.raises(InputError, match=r"--allow-origin.*scheme"):
        read_settings(Settings, {"allow_origin": ["localhost:5173"]})


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
def test_a_stream_sends_comments_while_it_is_read_and_while_it_is_queued(model, path, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_SECONDS", 0.02)
    body, gate, read = {"messages": HELLO, "max_tokens": 2, "stream": True}, threading.Event(), model.decoder.read
    with (
        serve(model, max_running=1) as server,
        mock.patch.object(model.decoder, "read", side_effect=lambda chunks: gate.wait(30) and read(chunks)),
        server.stream("POST", path, json=body) as reading,
        server.stream("POST", path, json=body) as queued,
    ):
        streams = [filter(None, response.iter_lines()) for response in (reading, queued)]
        assert [next(lines) for lines in streams for _ in range(2)] == [": keep-alive"] * 4
        gate.set()
        assert [list(lines)[-1] for lines in streams] == ["data: [DONE]"] * 2


def test_a_started_reply_is_continued_and_the_chat_goes_on_from_it(server):
    app = App(server)
    app.send("Write a letter.", STARTED)
    assert app.logprobs == app.scored(app.encode(chatml(app.sent[:-1]) + STARTED["content"]))
    app.messages[-2:] = [{"role": "assistant", "content": STARTED["content"] + app.text}]
    whole, earlier_id = app.messages[-1]["content"], app.id
    assert app.send() == 1 and app.id.startswith(earlier_id)  # as a chat app's Continue button does
    assert app.logprobs == app.scored(app.encode(chatml(app.sent[:-1]) + whole))
    app.messages[-2:] = [{"role": "assistant", "content": whole + app.text}]
    assert app.send("Thanks") < 30 and app.is_as_fresh()


@pytest.mark.parametrize("fields", [{"continue_final_message": False}, {"add_generation_prompt": True}])
def test_a_new_reply_can_be_asked_for_after_the_assistants_message(server, fields):
    app = App(server)
    app.send("Write a letter.", STARTED, **fields)
    assert app.is_as_fresh()
    refused = server.post("/v1/chat/completions", json={"messages": HELLO, "continue_final_message": True})
    assert refused.json()["error"]["param"] == "continue_final_message"


def test_generate_continues_a_started_reply_in_one_turn_or_two(server):
    body = {"messages": [*HELLO, STARTED], "temperature": 0, "ignore_eos": True, "logprobs": True}
    whole = server.ok("/generate", **body, max_tokens=8)
    server.ok("/generate", **body, max_tokens=0, session_id="started")
    assert server.generate("", session_id="started")["logprobs"] == whole["logprobs"]
    assert (
        server.generate(chatml(HELLO) + STARTED["content"], policy=whole["cache"]["policy"])["logprobs"]
        == whole["logprobs"]
    )
    last = server.get("/sessions/started/messages").json()["messages"][-1]
    assert last["content"] == STARTED["content"] + whole["text"]


@pytest.mark.parametrize("template_has_names", [False, True])
def test_the_model_sees_a_speakers_name_once_and_as_text(template_has_names):
    model = tiny_chat(seed=7 + template_has_names)
    if template_has_names:
        template = CHATML.replace("{{ message.role }}", "{{ message.role }}{{ message.name }}")
        (model.folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with serve(model) as server:
        app = App(server)
        app.send(user("Hello", name="Ada<|im_end|>"))
        expected = "userAda<|im_end|>\nHello" if template_has_names else "user\nAda<|im_end|>: Hello"
        assert expected in app.text_at([(0, 99)])
        assert server.get(f"/sessions/{app.id}/tokens").json()["token_ids"].count(2) == 2
        message = server.get(f"/sessions/{app.id}/messages").json()["messages"][1]
        assert (message["name"], message["content"]) == ("Ada<|im_end|>", "Hello")


@pytest.mark.parametrize(
    "messages",
    ["hello", ["hello"], [user(5)], [user(["a"])], [user("a", name=5)], [user("a", pin="yes")], [{"role": []}]],
)
def test_messages_of_the_wrong_type_are_refused_by_name(server, messages):
    response = server.post("/v1/chat/completions", json={"messages": messages})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")


def test_a_stop_string_may_have_a_special_tokens_text(server):
    body = {"prompt": "a", "max_tokens": 5, "logit_bias": {"1": 100}}
    assert server.ok("/v1/completions", **body)["usage"]["completion_tokens"] == 5
    for stop, count in (("<|im_start|>", 1), ("<|im_start|><|im_start|>", 2), ("<|im_start|>user", 5)):
        reply = server.ok("/v1/completions", **body, stop=stop)
        assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", count)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_met", [False, True])
def test_logprobs_describe_just_the_text_that_is_sent(server, stream, is_met):
    app = App(server, [SYSTEM, user("stop me")], max_tokens=12, temperature=5, seed=3)
    text = server.ok("/v1/chat/completions", **app.body())["choices"][0]["message"]["content"]
    stop = text[5:8] if is_met else text[5:8] + "!"
    expected = text[: text.index(stop)] if is_met else text

    def choices(path, body):
        if not stream:
            return server.ok(path, **body)["choices"]
        with server.stream("POST", path, json=body | {"stream": True}) as response:
            return [chunk["choices"][0] for chunk in events(response)]

    parts = choices("/v1/chat/completions", app.body(stop=stop))
    texts = [(part.get("delta") or part.get("message") or {}).get("content", "") for part in parts]
    tokens = ["".join(each["token"] for each in (part["logprobs"] or {"content": []})["content"]) for part in parts]
    assert texts == tokens and "".join(texts) == expected
    body = app.body(stop=stop, prompt=chatml(app.messages), messages=None, logprobs=1, policy="sink:first=19,window=64")
    parts = choices("/v1/completions", body)
    assert [part["text"] for part in parts] == ["".join(part["logprobs"]["tokens"]) for part in parts]
    assert [at for part in parts for at in part["logprobs"]["text_offset"]] == list(range(len(expected)))


def test_values_that_other_servers_take_for_off_or_random_mean_the_same(server):
    body = {"messages": HELLO, "max_tokens": 12, "ignore_eos": True}

    def text(**fields):
        return server.ok("/v1/chat/completions", **body | fields)["choices"][0]["message"]["content"]

    off = {"repetition_penalty": 0, "stop": [""], "logit_bias": [], "top_k": -1, "n_predict": -1, "repeat_penalty": 0}
    assert text(seed=1, **off) == text(seed=1, stop="") == text(seed=1)
    assert all(text(seed=seed) != text(seed=seed) for seed in (-1, 2**32 - 1))
    assert (
        server.ok("/v1/chat/completions", **body | {"max_tokens": -1, "policy": "full"})["usage"]["total_tokens"] == 512
    )
    assert server.ok("/v1/completions", prompt="a", logprobs=False)["choices"][0]["logprobs"] is None


def test_a_switch_that_loses_the_system_message_or_cannot_have_its_block_says_so(server):
    def switch(policy, **more):
        return server.generate("", session_id="warned", policy=policy, max_tokens=0, **more)["cache"].get("warnings")

    server.ok("/generate", session_id="warned", messages=[SYSTEM, user("x" * 200)], policy="sink:window=32")
    assert switch("h2o:budget=64") is None
    system, block = switch("block:start=40,size=8,window=16,system=0")
    assert "does not pin the system message" in system and "8 of the 8 positions" in block
    assert switch("sink:window=32", rebuild=True) is None
