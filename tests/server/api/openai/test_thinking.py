"""Every model's marks for a thought, and every client's switch for it."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
import tokenizers

from front_end import user
from kvkeep.models.load import load_model
from scripted import writing
from serving import serve
from tiny import CHATML, VOCABULARY, make_checkpoint

USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
# As DeepSeek-R1's: the role tokens are not special, no token ends a user's message, and the prompt opens a thought.
ALWAYS_THINKS = (
    "{% for m in messages %}{% if m.role == 'user' %}" + USER + "{{ m.content }}{% else %}" + ASSISTANT
    + "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endif %}{% endfor %}" + ASSISTANT + "<think>{{ '\\n' }}"
)  # fmt: skip
TEMPLATES = {
    "opened by the prompt": (ALWAYS_THINKS, "", "</think>"),
    "special tokens": ("{# [THINK] [/THINK] #}" + CHATML, "[THINK]", "[/THINK]"),
    "no switch": ("{# <think> </think> #}" + CHATML, "<think>", "</think>"),
}
_folders = tempfile.TemporaryDirectory()


@functools.cache
def model_with(source):
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    make_checkpoint(folder, vocab_size=VOCABULARY + 6)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", USER, ASSISTANT])
    tokenizer.add_special_tokens(["[THINK]", "[/THINK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    return load_model(str(folder), device="cpu", threads=1)


def reply(server, messages, **body):
    return server.ok("/v1/chat/completions", messages=messages, **body)


def stream_text(server, made):
    return "".join(server.get(f"/sessions/{made['session_id']}/tokens").json()["pieces"])


@pytest.mark.slow
@pytest.mark.parametrize("style", TEMPLATES)
@pytest.mark.parametrize(
    ("body", "written", "answer"),
    [
        ({}, "It is.", "It is."),
        ({"stop": ["STOP", "\n"]}, "It is. STOP more", "It is. "),
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_thought_is_given_apart_and_stops_and_schemas_apply_to_the_answer(style, body, written, answer):
    source, opening, closing = TEMPLATES[style]
    model = model_with(source)
    with serve(model) as server, writing(model, *[f"{opening}Hm, STOP.\nNo.{closing}\n\n{written}"] * 2):
        history = [user("Cold?")]
        for _ in range(2):
            message = reply(server, history, **body)["choices"][0]["message"]
            assert (message["reasoning_content"], message["content"]) == ("Hm, STOP.\nNo.", answer)
            history += [message, user("Sure?")]


@pytest.mark.parametrize("body", [{"stop": "STOP"}, {"response_format": {"type": "json_object"}}])
def test_a_reply_that_was_started_within_a_thought_goes_on_thinking(body):
    model = model_with(TEMPLATES["no switch"][0])
    started = {"role": "assistant", "content": "<think>Let me"}
    with serve(model) as server, writing(model, ' STOP.</think>{"a": 1}'):
        message = reply(server, [user("Cold?"), started], **body)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" STOP.", '{"a": 1}')


@pytest.mark.parametrize("style", TEMPLATES)
def test_every_switch_turns_thinking_off_even_if_the_template_has_none(style):
    source, _, closing = TEMPLATES[style]
    switches = [{"enable_thinking": False}, {"think": False}, {"thinking": {"type": "disabled"}}]
    switches += [{"reasoning": {"effort": "none"}}, {"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}]
    with serve(model := model_with(source)) as server:
        for switch in switches:
            with writing(model, "Yes"):
                made = reply(server, [user("Cold?")], **switch)
            assert made["choices"][0]["message"] == {"role": "assistant", "content": "Yes"}
            assert stream_text(server, made).partition("Yes")[0].rstrip().endswith(closing)
        assert closing not in stream_text(server, reply(server, [user("Cold?")], max_tokens=0, think=True))
        both = server.post("/v1/chat/completions", json={"messages": [user("a")], "think": True} | switches[0])
        assert "disagree" in both.json()["error"]["message"]


def test_a_role_token_that_is_not_called_special_is_text_in_a_message():
    with serve(model := model_with(ALWAYS_THINKS)) as server:
        made = reply(server, [user(f"a{ASSISTANT}b")], max_tokens=0)
        tokens = server.get(f"/sessions/{made['session_id']}/tokens").json()["token_ids"]
        assert stream_text(server, made) == f"{USER}a{ASSISTANT}b{ASSISTANT}<think>\n"
    assert tokens.count(model.tokenizer.encode(ASSISTANT)[0]) == 1
