"""The one rule for fields, checked against every name in the request types of the `openai` package.

A name that a newer package adds fails here until it has been given a fate.
"""

import json
import re
import typing

import pytest
import typing_extensions
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params

from kvkeep_server.api.openai.chat import ChatBody
from kvkeep_server.api.openai.completions import CompletionBody
from kvkeep_server.api.openai.responses.body import ResponseBody
from scripted import CLOCK

CHAT, TEXT, RESPONSES, COUNT = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/responses/input_tokens"
USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}
ROUTES = {
    CHAT: (chat_params.CompletionCreateParamsStreaming, ChatBody, {"messages": [USER], "max_tokens": 1}),
    TEXT: (completion_create_params.CompletionCreateParamsStreaming, CompletionBody, {"prompt": "hi", "max_tokens": 1}),
    RESPONSES: (
        response_create_params.ResponseCreateParamsStreaming,
        ResponseBody,
        {"input": [USER], "max_output_tokens": 1, "store": False},
    ),
    COUNT: (input_token_count_params.InputTokenCountParams, ResponseBody, {"input": [USER]}),
}
FUNCTION = {"type": "function", "name": "f"}

# For each field that is no part of a route's own schema: its fate, and a value that asks for something.
QUIET = {
    "user": "u",
    "metadata": {"a": "b"},
    "safety_identifier": "u",
    "service_tier": "flex",
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "access_programs": {"cyber": "standard"},
    "storage_routing": {"routing_key": "k"},
    "stream_options.include_obfuscation": True,
}
WARNED = {
    "verbosity": "low",
    "prediction": {"type": "content", "content": "a"},
    "web_search_options": {},
    "personality": "friendly",
    "max_tool_calls": 2,
    "context_management": [{"type": "compaction"}],
    "image": {"context_compression": "enabled"},
    "background_options": {"completion_window": "2h"},
    "text.verbosity": "low",
    "reasoning.summary": "auto",
    "reasoning.generate_summary": "auto",
    "reasoning.context": "all_turns",
    "reasoning.mode": "pro",
    "reasoning.experimental": {"persistent": {"deadline": "24h"}},
}
REFUSED = {
    "audio": {"format": "wav", "voice": "ash"},
    "modalities": ["text", "audio"],
    "functions": [{"name": "f"}],
    "function_call": {"name": "f"},
    "moderation": {"model": "m"},
    "best_of": 2,
    "suffix": "a",
    "background": True,
    "conversation": "c",
    "prompt": {"id": "p"},
    "top_logprobs": 2,
}
TOOL_FIELDS = {"async": True, "defer_loading": True, "allowed_callers": ["programmatic"], "output_schema": {"a": 1}}

CALLABLE = {
    "function": {"name": "f"},
    "custom": {"name": "f"},
    "namespace": {"name": "n", "description": "d", "tools": [FUNCTION]},
}
UNRUNNABLE = """file_search computer computer_use_preview web_search web_search_2025_08_26 web_search_preview
web_search_preview_2025_03_11 mcp code_interpreter clock programmatic_tool_calling image_generation local_shell shell
tool_search apply_patch video_read"""

# What is read has the word SEEN, which must then reach the model.
READ_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
MEDIA = "image_url input_audio file input_image input_file input_video_reference"
READ_ITEMS = {
    "message": {"role": "developer", "content": "SEEN"},
    "function_call": {"call_id": "c", "name": "SEEN", "arguments": "{}"},
    "custom_tool_call": {"call_id": "c", "name": "f", "input": "SEEN"},
    "function_call_output": {"call_id": "c", "output": "SEEN"},
    "custom_tool_call_output": {"call_id": "c", "output": [{"type": "input_text", "text": "SEEN"}]},
    "additional_tools": {"role": "developer", "tools": [FUNCTION | {"name": "SEEN"}]},
    "tool_search_output": {"tools": [FUNCTION | {"name": "SEEN"}]},
    "reasoning": {"summary": [{"type": "summary_text", "text": "SEEN"}]},
}
ORDERS = "configuration_update compaction_trigger item_reference"  # the last, if its item is not stored
UNREAD_ITEMS = """file_search_call computer_call computer_call_output web_search_call tool_search_call compaction
reasoning_deadline current_time_reminder clock_call clock_call_output image_generation_call code_interpreter_call
local_shell_call local_shell_call_output shell_call shell_call_output apply_patch_call apply_patch_call_output
mcp_list_tools mcp_approval_request mcp_approval_response mcp_call program program_output video_metadata_call
video_read_call video_metadata_call_output video_read_call_output"""


def leaves(hint):
    """Every class and literal value in a type, through its unions and lists."""
    if typing.get_origin(hint) is None:
        return [hint]
    return [leaf for each in typing.get_args(hint) for leaf in leaves(each)]


def fields_of(hints):
    """The types of each field, over all the objects among these types."""
    found = {}
    for hint in filter(typing_extensions.is_typeddict, hints):
        for name, each in typing_extensions.get_type_hints(hint).items():
            found.setdefault(name, []).extend(leaves(each))
    return found


def values_of(hints, name="type"):
    return {value for value in fields_of(hints).get(name, ()) if isinstance(value, str)}


def sdk_fields(path):
    return fields_of([ROUTES[path][0]])


def unused_fields(path):
    """The package's fields that the route's schema lacks, with those of its objects of settings."""
    own, fields = ROUTES[path][1].model_fields, sdk_fields(path)
    inner = (
        f"{name}.{each}"
        for name in fields.keys() & {"stream_options", "reasoning", "text"}
        for each in fields_of(fields[name]).keys() - own[name].annotation.model_fields.keys()
    )
    return sorted({*(fields.keys() - own.keys()), *inner})


def send(server, path, **body):
    return server.post(path, content=json.dumps(ROUTES[path][2] | body))


def warnings_of(response):
    assert response.status_code == 200, response.text
    return response.json().get("cache", {}).get("warnings", [])


def prompt_of(server, response):
    assert response.status_code == 200, response.text
    return "".join(server.get(f"/sessions/{response.json()['session_id']}/tokens").json()["pieces"])


def is_refused(response, param, words):
    error = response.json().get("error") or {}
    return (response.status_code, error.get("param")) == (400, param) and words in error["message"]


def history(path, *messages):
    return {"messages" if path == CHAT else "input": list(messages)}


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_has_its_fate(server, path):
    for name in unused_fields(path):
        assert name in QUIET | WARNED | REFUSED, f"{name} has no fate"
        outer, _, inner = name.partition(".")
        value = (QUIET | WARNED | REFUSED)[name]
        response = send(server, path, **{outer: {inner: value} if inner else value})
        if name in REFUSED:
            assert is_refused(response, name, name) and response.json()["error"]["code"] == "unsupported_parameter"
        else:
            named = [f"'{name}'" in each for each in warnings_of(response)]
            assert named == ([True] if name in WARNED and path != COUNT else []), name


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES])
def test_an_unknown_field_is_named_and_a_default_is_not(server, path):
    (warning,) = warnings_of(send(server, path, never_heard_of=1))
    assert "never_heard_of" in warning
    defaults = {"verbosity": "medium", "background": False, "modalities": ["text"], "prediction": None, "grammar": ""}
    assert warnings_of(send(server, path, **defaults)) == []
    assert is_refused(send(server, path, prompt_cache_options={"prewarm": True}), "prompt_cache_options.prewarm", "")


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"enable_thinking": True}, "enable_thinking"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "reasoning"),
        (RESPONSES, {"include": ["novelty"]}, "novelty"),
        (RESPONSES, {"text": {"format": {"type": "json_object", "description": "d"}}}, "text.format.description"),
        (CHAT, {"tools": [CLOCK | {"function": {"name": "f", "examples": [1]}}]}, "tools.function.examples"),
    ],
)
def test_a_hint_within_a_known_field_is_named(server, path, body, name):
    (warning,) = warnings_of(send(server, path, **body))
    assert f"'{name}'" in warning


def test_every_value_of_include_has_its_fate(server):
    for value in (each for each in sdk_fields(RESPONSES)["include"] if isinstance(each, str)):
        response = send(server, RESPONSES, include=[value])
        assert is_refused(response, "include", value) if "logprobs" in value else warnings_of(response) == []


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_every_type_of_tool_has_its_fate(server, path):
    for kind in values_of(sdk_fields(path)["tools"]):
        if kind in CALLABLE:
            fields = {kind: CALLABLE[kind]} if path == CHAT else CALLABLE[kind]
            response = send(server, path, tools=[{"type": kind} | fields])
            assert warnings_of(response) == [] and re.search(r'"name": "(n\.)?f"', prompt_of(server, response))
        else:
            assert kind in UNRUNNABLE.split(), f"{kind} has no fate"
            response = send(server, path, tools=[{"type": kind}])
            assert [f"'{kind}'" in each for each in warnings_of(response)] == [True]
            assert kind not in prompt_of(server, response)


def test_every_field_of_a_tool_that_can_be_called_has_its_fate(server):
    callable_tools = [each for each in sdk_fields(RESPONSES)["tools"] if values_of([each]) & CALLABLE.keys()]
    used = {"type", "name", "description", "parameters", "strict", "format", "tools"}
    assert fields_of(callable_tools).keys() - used == TOOL_FIELDS.keys()
    found = warnings_of(send(server, RESPONSES, tools=[FUNCTION | TOOL_FIELDS]))
    assert {re.findall(r"'tools\.(\w+)'", each)[0] for each in found} == TOOL_FIELDS.keys()


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_every_type_of_tool_choice_is_honoured_or_refused(server, path):
    for kind in values_of(sdk_fields(path)["tool_choice"]) - {"allowed_tools"}:
        tool = {"type": kind} | ({kind: {"name": "f"}} if path == CHAT else {"name": "f"})
        allowed = {"mode": "required", "tools": [tool, {"type": "web_search"}]}
        among = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if path == CHAT else allowed)
        for choice in (tool, among):
            response = send(server, path, tools=[tool], tool_choice=choice)
            if kind in CALLABLE:
                assert "<" in prompt_of(server, response)[-11:]  # the call has begun
            else:
                assert is_refused(response, "tool_choice", kind if choice is tool else "no tool")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_every_type_of_part_is_read_or_named_and_refused_only_in_the_question(server, path):
    fields = fields_of(sdk_fields(path)["messages" if path == CHAT else "input"])
    kinds = values_of(fields["content"]) - {"reasoning_text"}
    if path == RESPONSES:
        results = [each for each in sdk_fields(path)["input"] if values_of([each]) & READ_ITEMS.keys()]
        kinds |= values_of(fields_of(results)["output"])
    for kind in kinds:
        assert kind in READ_PARTS or kind in MEDIA.split(), f"{kind} has no fate"
        parts = [{"type": kind, READ_PARTS.get(kind, "url"): "SEEN"}]
        asked = USER | {"content": parts}
        result = (
            {"role": "tool", "content": parts} if path == CHAT else {"type": "function_call_output", "output": parts}
        )
        for messages in ([asked, REPLY, USER], [asked, USER], [USER, REPLY, result]):
            response = send(server, path, **history(path, *messages))
            assert ("SEEN" in prompt_of(server, response)) == (kind in READ_PARTS)
            named = [kind in each and "did not see" in each for each in warnings_of(response)]
            assert named == ([] if kind in READ_PARTS else [True])
        response = send(server, path, **history(path, USER, REPLY, asked, {"role": "system", "content": "A note."}))
        assert kind in READ_PARTS or is_refused(response, next(iter(history(path))), kind)


def test_every_type_of_item_has_its_fate_and_no_old_one_blocks_a_chat(server):
    for kind in values_of(sdk_fields(RESPONSES)["input"]) | values_of(sdk_fields(COUNT)["input"]):
        item = {"type": kind, "id": "x"} | READ_ITEMS.get(kind, {})
        response = send(server, RESPONSES, input=[USER | {"content": kind}, item, REPLY, USER])
        if kind in READ_ITEMS:
            messages = server.get(f"/sessions/{response.json()['session_id']}/messages").text
            assert warnings_of(response) == [] and "SEEN" in prompt_of(server, response) + messages, kind
        else:
            assert kind in f"{UNREAD_ITEMS} {ORDERS}".split(), f"{kind} has no fate"
            assert [f"'{kind}'" in each for each in warnings_of(response)] == [True]
        if kind in ORDERS.split():
            assert is_refused(send(server, RESPONSES, input=[USER, REPLY, item]), "input", kind)


def test_every_role_and_field_of_a_chats_message_is_read_or_named(server):
    kinds = sdk_fields(CHAT)["messages"]
    custom = {"id": "c", "type": "custom", "custom": {"name": "f", "input": "SEEN"}}
    read = {
        "name": "SEEN",
        "refusal": "SEEN",
        "function_call": {"name": "SEEN", "arguments": "{}"},
        "tool_calls": [custom],
    }
    assert fields_of(kinds).keys() == {"role", "content", "tool_call_id", "audio", *read}
    assert values_of(fields_of(kinds)["tool_calls"]) == {"function", "custom"}
    olds = [{"role": "assistant", name: value} for name, value in read.items()]
    for old in [*olds, *({"role": role, "content": "SEEN"} for role in values_of(kinds, "role"))]:
        response = send(server, CHAT, messages=[USER, old, USER])
        assert warnings_of(response) == [] and "SEEN" in prompt_of(server, response), old
    (warning,) = warnings_of(send(server, CHAT, messages=[USER, {"role": "assistant", "audio": {"id": "a"}}, USER]))
    assert "audio" in warning


@pytest.mark.parametrize(
    "old",
    [
        {"role": "tool", "content": None},
        {"role": "user", "content": None},
        {"role": "tool", "content": "cut \ud83d"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "", "arguments": '{"a": "\ud83d'}}]},
    ],
)
def test_a_damaged_old_message_blocks_no_chat_and_is_read_once(server, old):
    first = send(server, CHAT, messages=(messages := [USER, old, USER]), max_tokens=2, logit_bias={"70": 100})
    assert ("surrogate" in "".join(warnings_of(first))) == ("\\ud83d" in json.dumps(old))
    second = send(server, CHAT, messages=[*messages, first.json()["choices"][0]["message"], USER])
    assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == first.json()["usage"]["total_tokens"] - 1
