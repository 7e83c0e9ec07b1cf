"""--alias, --chat-template and --sampling, and the entries of /v1/models."""

import dataclasses
import json

import pytest

import kvkeep
from kvkeep.errors import InputError
from kvkeep.session.overrides import Overrides
from kvkeep_server.resources import Resources
from kvkeep_server.settings import Settings, read_settings
from scripted import writing
from serving import serve
from tiny import tiny

HELLO = [{"role": "user", "content": "Hé"}]
TEMPLATE = """{% for message in messages %}
» {{ message.role }}:
{{ message.content }}<|im_start|>
{% endfor %}
» assistant:

"""
RENDERED = "» user:\nHé<|im_start|>\n» assistant:\n"


def test_the_alias_names_the_model_and_each_entry_has_its_context_and_budget(model):
    with serve(model, alias="team/mini", policy="sink:first=4,window=60") as server:
        entries = {entry["id"]: entry for entry in server.get("/v1/models").json()["data"]}
        budgets = [entries[f"team/mini{suffix}"]["budget"] for suffix in ("", "@fade:budget=256", "@full")]
        assert budgets == [64, 256, 512] and server.get("/v1/models/team/mini@h2o:budget=99").json()["budget"] == 99
        assert {entry[key] for entry in entries.values() for key in ("context_length", "max_model_len")} == {512}
        assert server.get("/health").json()["model"] == "team/mini"
        for path in ("/v1/chat/completions", "/v1/messages"):
            assert server.ok(path, model="team/mini@full", messages=HELLO, max_tokens=1)["model"] == "team/mini@full"
            assert server.ok(path, model=model.name, messages=HELLO, max_tokens=1)["model"] == "team/mini"


def test_a_default_holds_over_the_models_own_until_a_request_gives_the_field(model, server):
    given = {"temperature": 0.5, "seed": 4, "dry_multiplier": 2, "repeat_penalty": 1.5, "ignore_eos": True}
    own = dataclasses.replace(model, generation_config={"temperature": 9, "top_k": 5, "repetition_penalty": 3})
    with serve(own, sampling=json.dumps(given | {"max_tokens": 30})) as defaulted:
        for asked in ({}, {"temperature": 2.0}, {"max_tokens": 40}):
            expected = server.ok("/generate", prompt="a", **given | {"top_k": 5, "max_tokens": 30} | asked)
            assert defaulted.ok("/generate", prompt="a", **asked)["token_ids"] == expected["token_ids"]
            assert defaulted.ok("/v1/completions", prompt="a", **asked)["choices"][0]["text"] == expected["text"]


def test_a_template_serves_a_model_that_has_none_and_its_closing_token_ends_a_reply(tmp_path):
    (path := tmp_path / "mine.jinja").write_text(TEMPLATE)
    with serve(tiny(), chat_template=str(path)) as server, writing(tiny(), "Yes<|im_start|>and more"):
        assert "".join(server.ok("/tokenize", messages=HELLO)["pieces"]) == RENDERED
        assert server.ok("/v1/chat/completions", messages=HELLO)["choices"][0]["message"]["content"] == "Yes"


@pytest.mark.parametrize(
    "data",
    [
        TEMPLATE.encode(),
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"eos_token": "a", "chat_template": TEMPLATE}).encode(),
        json.dumps(TEMPLATE).encode(),
        ("{% for tool in tools %}{{ tool }}{% endfor %}" + TEMPLATE).encode(),
    ],
)
def test_the_library_takes_a_template_however_it_was_saved(model, tmp_path, data):
    (path := tmp_path / "mine").write_bytes(data)
    with kvkeep.load(model.folder, chat_template=path, sampling={"max_tokens": 1}, device="cpu", threads=1) as runtime:
        (session := runtime.session()).generate(messages=HELLO)
        assert session.token_ids[:-1] == model.tokenizer.encode(RENDERED)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (TEMPLATE.encode("utf-16"), "save it as UTF-8"),
        (b"{{ .System }} {{ .Prompt }}", "broken"),
        (b"{{ messages[0].content + 1 }}", "failed"),
        (b"chatml", "does not show a message"),
        (b'{"eos_token": "a"}', "has no chat_template"),
    ],
)
def test_a_bad_template_is_refused_at_the_start(model, tmp_path, data, words):
    if data is not None:
        (tmp_path / "mine.jinja").write_bytes(data)
    with pytest.raises(InputError, match=f"(?=.*mine.jinja).*{words}"):
        Overrides(chat_template=tmp_path / "mine.jinja").apply(model)


def test_broken_json_is_not_taken_for_a_template(tmp_path):
    (path := tmp_path / "config.json").write_text('{"chat_template": "{{ messages }}",}')
    with pytest.raises(InputError, match="not valid JSON"):
        Overrides(chat_template=path)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"sampling": "{temperature: 0.7}"}, "--sampling .* not JSON"),
        ({"sampling": "[1]"}, "--sampling"),
        ({"sampling": '{"temprature": 1}'}, "unknown field 'temprature'"),
        ({"sampling": '{"top_p": 2}'}, "sampling: top_p"),
        ({"sampling": '{"max_tokens": 1000000}'}, "the limit is 65536"),
        ({"sampling": '{"repeat_penalty": 2, "repetition_penalty": 3}'}, "differ"),
        ({"alias": " "}, "--alias"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_loaded(tmp_path, flags, words):
    with pytest.raises(InputError, match=words):
        Resources(read_settings(Settings, {"model": str(tmp_path), "store": f"{tmp_path}/sessions.db"} | flags))
