"""Anthropic's Messages API, through its own package. The oracle is the same chat sent as a chat completion."""

import json
import re
import typing

import anthropic
import pytest
import tokenizers
import typing_extensions
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params

from kvkeep.models.load import load_model
from kvkeep_server.api.anthropic.body import FATES, MessagesBody
from scripted import CLOCK, WEATHER, call, writing
from serving import serve
from tiny import CHATML, VOCABULARY, make_checkpoint

BASE = {"model": "m", "max_tokens": 300}
HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in (WEATHER["function"], CLOCK["function"])
]
OSLO = call("weather", '{"city": "Oslo", "days": 2}')


@pytest.fixture(scope="module")
def model(chat_model):
    return chat_model(max_position_embeddings=4096)


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client.messages


def text(words):
    return {"type": "text", "text": words}


def tokens_of(server, session_id):
    return server.get(f"/sessions/{session_id}/tokens").json()["token_ids"]


def reply_of(claude, is_streamed, **fields):
    if not is_streamed:
        return claude.create(**BASE | fields)
    with claude.stream(**BASE | fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_reads_only_what_is_new(model, claude, is_streamed):
    history, seen = [{"role": "user", "content": f"Weather? {is_streamed}"}], []
    with writing(model, f"Let me see.\n{OSLO}", call("clock", "{}"), "Rain."):
        while (reply := reply_of(claude, is_streamed, messages=history, tools=TOOLS)).stop_reason == "tool_use":
            seen.append(reply)
            result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": [text("ok")]}
            history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert [block.type for each in seen for block in each.content] == ["text", "tool_use", "tool_use"]
    assert [(each.content[-1].name, each.content[-1].input) for each in seen] == [
        ("weather", {"city": "Oslo", "days": 2}),
        ("clock", {}),
    ]
    assert (reply.content[0].text, reply.stop_reason) == ("Rain.", "end_turn")
    earlier = seen[-1].usage
    read_before = earlier.input_tokens + earlier.cache_read_input_tokens + earlier.output_tokens - 1
    assert reply.usage.cache_read_input_tokens == read_before and reply.usage.input_tokens < 70


def test_the_model_sees_what_it_sees_of_a_chat_completion(server, claude):
    uses = [{"type": "tool_use", "id": id, "name": "weather", "input": {"city": id}} for id in ("Oslo", "Lima")]
    results = [
        {"type": "tool_result", "tool_use_id": "Lima", "content": "no such city", "is_error": True},
        {"type": "tool_result", "tool_use_id": "Oslo", "content": [text("wet"), text("cold")]},
    ]
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "a"},
    }
    blocks = {
        "system": [text("Be brief."), text("Be kind.") | {"cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [document, text("Well?")]},
            {"role": "assistant", "content": [text("So."), *uses]},
            {"role": "user", "content": [*results, text("Thanks")]},
        ],
        "tools": TOOLS,
    }
    calls = [{"id": use["id"], "function": {"name": "weather", "arguments": use["input"]}} for use in uses]
    plain = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Notes\na\nWell?"},
        {"role": "assistant", "content": "So.", "tool_calls": calls},
        {"role": "tool", "content": "wet\ncold"},
        {"role": "tool", "content": "Error: no such city"},
        {"role": "user", "content": "Thanks"},
    ]
    expected = server.ok("/v1/chat/completions", messages=plain, tools=[WEATHER, CLOCK], max_tokens=9, temperature=0)
    stream = tokens_of(server, expected["session_id"])
    reply = claude.create(model="m", max_tokens=9, extra_body={"temperature": 0}, **blocks)
    assert tokens_of(server, reply.session_id) == stream and "warnings" not in reply.cache
    prompt = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert claude.count_tokens(model="m", **blocks).input_tokens == prompt == expected["usage"]["prompt_tokens"]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("one, two; three", {"stop_sequences": ["three", "o;", ";"]}, ("one, tw", "stop_sequence", "o;")),
        ("one, two", {"max_tokens": 3}, ("one", "max_tokens", None)),
        ("", {}, ("", "end_turn", None)),
        ("lo", {"messages": [*HI, {"role": "assistant", "content": "Hel"}]}, ("lo", "end_turn", None)),
    ],
)
def test_how_a_reply_ends(model, claude, script, fields, expected, is_streamed):
    with writing(model, script):
        reply = reply_of(claude, is_streamed, **{"messages": HI} | fields)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == expected


def test_a_tool_can_be_required_and_an_answer_given_a_schema(model, claude):
    with writing(model, "Hello", "Hello"):
        forced = claude.create(**BASE, messages=HI, tools=TOOLS, tool_choice={"type": "tool", "name": "clock"})
        format = {"type": "json_schema", "schema": {"enum": ["yes"]}}
        assert claude.create(**BASE, messages=HI, output_config={"format": format}).content[0].text == '"yes"'
    assert [(block.type, block.name) for block in forced.content] == [("tool_use", "clock")]


def test_a_policy_pins_and_recall_work_and_a_stream_ends_with_the_cache(server):
    history = [{"role": "user", "content": "the locker code is 48213"}, {"role": "assistant", "content": "ok"}]
    history += [{"role": "user", "content": "keep me", "pin": True}, {"role": "assistant", "content": "filler " * 80}]
    body = {"messages": [*history, {"role": "user", "content": "locker code?"}], "max_tokens": 2}
    body |= {"policy": "sink:window=160,recall=64", "stream": True}
    lines = server.post("/v1/messages", json=body, headers={"X-Session-ID": "a"}).text.splitlines()
    assert (lines[0], lines[-3]) == ("event: message_start", "event: message_stop")
    last = json.loads(lines[-5].removeprefix("data: "))
    assert last["cache"]["policy"]["window"] == 160 and last["cache"]["recalled"] and last["cache"]["pins"]
    assert server.delete(f"/sessions/{last['session_id']}").is_success


def test_hints_foreign_tools_and_old_images_are_left_out_by_name(claude):
    history = [{"role": "user", "content": [IMAGE, text("a")]}, {"role": "assistant", "content": "b"}, *HI]
    reply = claude.create(
        model="m",
        max_tokens=1,
        messages=history,
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "enabled", "budget_tokens": 1024},
        metadata={"user_id": "u"},
        extra_body={"context_management": {"edits": []}, "never_heard_of": 1},
    )
    names = ["context_management", "never_heard_of", "image", "thinking", "web_search_20250305"]
    assert [warning.split("'")[1] for warning in reply.cache["warnings"]] == names


def test_no_block_of_any_type_in_an_old_message_blocks_a_chat(server):
    kinds = {
        kind
        for block in typing.get_args(anthropic.types.beta.BetaContentBlockParam)
        if typing_extensions.is_typeddict(block)
        for kind in typing.get_args(typing_extensions.get_type_hints(block)["type"])
    } - {"text", "thinking", "tool_use", "tool_result", "search_result"}
    assert len(kinds) > 15
    for kind in kinds:
        for role in ("user", "assistant"):
            history = [*HI, {"role": role, "content": [{"type": kind}]}, *HI]
            assert kind in server.ok("/v1/messages", messages=history, max_tokens=0)["cache"]["warnings"][0]


def test_every_field_of_the_packages_requests_has_a_fate():
    requests = message_create_params.MessageCreateParamsBase, beta_params.MessageCreateParamsBase
    fields = {
        name
        for each in (*requests, message_count_tokens_params.MessageCountTokensParams)
        for name in each.__annotations__
    }
    assert len(fields) > 20
    assert fields - {*MessagesBody.model_fields, *FATES.inert, *FATES.hints, *FATES.refused} == set()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": [{"role": "tool", "content": "a"}]}, r"messages\[0\] needs a role"),
        ({"messages": [*HI, {"role": "user", "content": [IMAGE]}]}, r"messages\[1\] has a block of the type 'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "text block without its text"),
        ({"messages": [{"role": "user", "content": 5}]}, "a string, or a list of blocks"),
        ({"system": [5]}, "system needs content"),
        ({"max_tokens": "9"}, "max_tokens: Input should be a valid integer"),
        ({"tools": [{"name": "a b", "input_schema": {}}]}, r"tools\[0\].name"),
        ({"tool_choice": {"type": "tool", "name": "gone"}}, "tool_choice names 'gone'"),
        ({"thread": {"type": "create"}}, "cannot honour thread; send the whole history"),
        ({"stop_sequence": ["a"]}, "did you mean 'stop_sequences'"),
        ({"policy": "full", "system": "a" * 5000}, "prompt is too long"),
    ],
)
def test_bad_input_gets_anthropics_error(claude, fields, message):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        claude.create(**BASE, messages=HI, extra_body=fields)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert re.search(message, refusal.value.body["error"]["message"])


def test_a_key_goes_in_either_header_and_is_one_owner(model):
    with serve(model, api_key=["right"]) as server:
        ask = {"model": "m", "max_tokens": 1, "messages": HI}
        reply = anthropic.Anthropic(base_url=server.url, api_key="right").messages.create(**ask)
        assert server.get(f"/sessions/{reply.session_id}", headers={"Authorization": "Bearer right"}).is_success
        assert anthropic.Anthropic(base_url=server.url, auth_token="right").messages.create(**ask).id
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.create(**ask)
        assert refusal.value.body["error"]["type"] == "authentication_error"


def test_half_a_character_in_an_old_result_does_not_block_a_chat(server):
    use, result = (
        {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
        {"type": "tool_result", "tool_use_id": "a"},
    )
    history = [
        *HI,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result | {"content": "\ud83d"}]},
    ]
    reply = server.post("/v1/messages", content=json.dumps({"messages": history, "tools": TOOLS, "max_tokens": 1}))
    assert "lone surrogate" in reply.json()["cache"]["warnings"][0]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_model_thinks_only_when_asked_and_its_thought_is_a_block(is_streamed, tmp_path):
    folder = make_checkpoint(tmp_path, vocab_size=VOCABULARY + 2)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(f"{folder}/tokenizer.json")
    (tmp_path / "chat_template.jinja").write_text("{# <think> </think> #}" + CHATML)
    model, adaptive = load_model(folder, device="cpu"), {"type": "adaptive"}
    with serve(model) as server, anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        with writing(model, "<think>Hm.</think>Yes.", "<think>Hm.</think>Yes.", "No."):
            shown, omitted, plain = (
                reply_of(client.messages, is_streamed, messages=HI, **fields)
                for fields in ({"thinking": adaptive}, {"thinking": adaptive | {"display": "omitted"}}, {})
            )
        prompts = [each.usage.input_tokens + each.usage.cache_read_input_tokens for each in (shown, plain)]
    assert [(each.content[0].thinking, each.content[1].text) for each in (shown, omitted)] == [
        ("Hm.", "Yes."),
        ("", "Yes."),
    ]
    assert shown.content[0].signature and [block.text for block in plain.content] == ["No."]
    assert prompts[0] < prompts[1]  # the second prompt ends in an empty thought
