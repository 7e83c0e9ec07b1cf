"""What agents send: openai-agents, Codex's kinds of tools and items, and references to stored items."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jsonschema
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from chat_formats import FAMILIES, model_of
from kvkeep.engine.writer import Writer
from kvkeep.errors import ModelError
from kvkeep_server.api.openai.tools import InputReader
from scripted import CLOCK, WEATHER, call, tool, writing
from serving import events, serve

EVENT = TypeAdapter(ResponseStreamEvent)
ASK, OSLO = {"role": "user", "content": "Go"}, '{"city": "Oslo", "days": 2}'
PATCH = '*** Begin Patch\n+print("a\\b \u00e9")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "sky",
        "description": "The sky.",
        "tools": [{"type": "function"} | WEATHER["function"]],
    },
    {"type": "web_search", "external_web_access": False},
]
PATCHING = call("apply_patch", json.dumps({"input": PATCH}, ensure_ascii=False))
AGENT = """
import asyncio
from agents import Agent, Runner, function_tool

@function_tool
def weather(city: str, days: int) -> str:
    "Tells the weather."
    print("asked for", city, days)
    return "cold"

async def main():
    result = Runner.run_streamed(Agent(name="Guide", instructions="Be brief.", tools=[weather]), "Cold?")
    async for event in result.stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.completed":
            usage = event.data.response.usage
            print(usage.input_tokens_details.cached_tokens, usage.total_tokens)
    print(result.final_output)
    print((await Runner.run(Agent(name="Assistant", instructions="Be helpful."), "Hello!")).final_output)

asyncio.run(main())
"""


def goes_on_from(response, before):
    return response.usage.input_tokens_details.cached_tokens == before.usage.total_tokens - 1


@pytest.mark.slow
def test_openai_agents_runs_a_streamed_loop_of_two_steps_and_its_hello_world(server, model):
    own = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "unused", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    with writing(model, call("weather", OSLO), call("weather", '{"city": "Lima", "days": 1}'), "Both are.", "Hi."):
        printed = subprocess.check_output([sys.executable, "-c", AGENT], env=os.environ | own, text=True, timeout=120)
    lines = printed.splitlines()
    counts = [list(map(int, line.split())) for line in lines if line[0].isdigit()]
    assert [line for line in lines if not line[0].isdigit()] == [
        "asked for Oslo 2",
        "asked for Lima 1",
        "Both are.",
        "Hi.",
    ]
    assert [cached + 1 for cached, _ in counts[1:]] == [total for _, total in counts[:2]]


def test_the_openai_package_runs_a_streamed_loop_of_two_steps_on_both_apis(server, model):
    texts, flat = (call("weather", OSLO), call("clock", "{}"), "Cold."), [WEATHER["function"], CLOCK["function"]]
    messages, items, called = [ASK], [ASK], []
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client, writing(model, *texts, *texts):
        for _ in texts:
            with client.chat.completions.stream(model="m", messages=messages, tools=[WEATHER, CLOCK]) as stream:
                messages.append(reply := stream.get_final_completion().choices[0].message)
            called += [each.function.name for each in reply.tool_calls or ()]
            messages += [{"role": "tool", "tool_call_id": each.id, "content": "1"} for each in reply.tool_calls or ()]
        for _ in texts:
            with client.responses.stream(
                model="m", input=items, tools=[{"type": "function"} | each for each in flat]
            ) as stream:
                response = stream.get_final_response()
            calls = [each for each in response.output if each.type == "function_call"]
            called += [each.name for each in calls]
            items += [
                *response.output,
                *({"type": "function_call_output", "call_id": each.call_id, "output": "1"} for each in calls),
            ]
    assert called == ["weather", "clock"] * 2 and reply.content == response.output_text == "Cold."


@pytest.mark.parametrize("way", ["items", "id", "references"])
def test_codexs_tools_are_called_and_sent_back(sdk, server, model, way):
    body = {"model": "m", "input": [ASK | {"content": way}], "tools": CODEX_TOOLS, "store": way != "items"}
    with (
        writing(model, f"Wait.\n{PATCHING}\n{call('sky.weather', OSLO)}"),
        server.stream("POST", "/v1/responses", json=body | {"stream": True}) as stream,
    ):
        sent = [EVENT.validate_python(each, strict=True) for each in events(stream)]
    first = sent[-1].response
    _, patch, weather = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (weather.type, weather.namespace, weather.name, weather.arguments) == (
        "function_call",
        "sky",
        "weather",
        OSLO,
    )
    assert "".join(each.delta for each in sent if each.type == "response.custom_tool_call_input.delta") == PATCH
    assert [each.item for each in sent if each.type == "response.output_item.done"] == first.output
    assert [each.type for each in first.tools] == ["custom", "namespace"]
    assert ["apply_patch" in first.cache["warnings"][0], "web_search" in first.cache["warnings"][1]] == [True, True]

    results = [
        {"type": f"{each.type}_output", "call_id": each.call_id, "output": each.name} for each in (weather, patch)
    ]
    earlier = {
        "items": [each.model_dump(exclude_none=True, by_alias=True) for each in first.output],
        "references": [{"type": "item_reference", "id": each.id} for each in first.output],
    }
    more = (
        {"input": results, "previous_response_id": first.id}
        if way == "id"
        else {"input": body["input"] + earlier[way] + results}
    )
    with writing(model, "Done."):
        second = sdk.responses.create(**body | more)
    assert second.output_text == "Done." and goes_on_from(second, first)
    assert second.cache["warnings"] == first.cache["warnings"]
    if way != "items":
        assert sdk.responses.retrieve(first.id).output == first.output
        listed = list(sdk.responses.input_items.list(second.id, order="asc", limit=2))
        assert [each.type for each in listed[:4]] == ["message", "message", "custom_tool_call", "function_call"]
        assert [(each.type, each.call_id, each.output) for each in listed[4:]] == [
            tuple(each.values()) for each in reversed(results)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_calls_a_custom_tool_in_a_namespace(name):
    model, tools = model_of(name)[0], [{"type": "namespace", "name": "files", "tools": CODEX_TOOLS[:1]}]
    with serve(model) as server:
        format = server.service.toolkit.renderer.tool_style.format
        with writing(model, FAMILIES[name].thought + format.write([("files.apply_patch", {"input": PATCH + "\n"})])):
            made = server.ok("/v1/responses", input="Go", tools=tools, reasoning={"effort": "high"})["output"][-1]
    assert (made["namespace"], made["name"], made["input"]) == ("files", "apply_patch", PATCH + "\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_completion_calls_a_custom_tool(server, model, stream):
    body = {
        "messages": [ASK | {"content": f"{stream}"}],
        "tools": [{"type": "custom", "custom": {"name": "apply_patch"}}],
    }
    with writing(model, PATCHING), server.stream("POST", "/v1/chat/completions", json=body | {"stream": stream}) as got:
        choices = [each["choices"][0] for each in (events(got) if stream else [json.loads(got.read())])]
    calls = [call for each in choices for call in each["delta" if stream else "message"].get("tool_calls", ())]
    assert (calls[0]["type"], calls[0]["custom"]["name"]) == ("custom", "apply_patch")
    assert "".join(each["custom"]["input"] for each in calls) == PATCH
    made = {"role": "assistant", "tool_calls": [calls[0] | {"custom": {"name": "apply_patch", "input": PATCH}}]}
    body["messages"] += [made, {"role": "tool", "content": "ok"}]
    usage = server.ok("/v1/chat/completions", **body, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 80


def test_a_custom_tools_regex_is_enforced(sdk):
    digits = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}|no"},
    }
    response = sdk.responses.create(
        model="m", input="Go", tools=[digits], tool_choice={"type": "custom", "name": "pin"}
    )
    (made,) = response.output
    assert made.input == "no" or (made.input.isdigit() and len(made.input) == 4)


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_a_custom_tools_input_is_the_same_however_its_arguments_are_cut(size):
    text, reader = PATCH + "\U0001f600\t", InputReader()
    arguments = json.dumps({"input": text}, indent=1)
    assert "".join(reader.take(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


class Files(BaseModel):
    tags: set[bool]
    where: Path
    days: int


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_that_is_not_strict_is_called_and_keeps_what_can_be_enforced(sdk, model, choice):
    schema = Files.model_json_schema()
    schema["properties"] |= {"pattern": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}}
    function = {"name": "f", "parameters": schema}
    ask = {"model": "m", "messages": [ASK], "tool_choice": choice, "parallel_tool_calls": False, "seed": 0}
    good = '{"tags": [true], "where": "/a", "pattern": "a@b.cd", "days": 2}'
    with writing(model, call("f", good), call("f", good.replace("2}", '"x"}'))):
        made = [
            sdk.chat.completions.create(**ask, tools=[{"type": "function", "function": function}], max_tokens=120)
            for _ in range(2)
        ]
    first, second = (each.choices[0].message.tool_calls[0].function.arguments for each in made)
    jsonschema.validate(json.loads(first), schema)
    assert first == good and '"x"' not in second
    with pytest.raises(openai.BadRequestError, match="parameters of f"):
        sdk.chat.completions.create(**ask, tools=[{"type": "function", "function": function | {"strict": True}}])


@pytest.mark.parametrize(
    ("last", "more", "is_new"),
    [
        (["Started.", "The task is done."], {}, True),
        (["Started.", "The task is done."], {"response_format": {"type": "json_object"}}, True),
        (["The task is done."], {"response_format": {"type": "json_object"}}, True),
        (["The task is done."], {"tools": [tool("f")], "tool_choice": "required"}, True),
        (["Started.", "The task"], {"continue_final_message": True}, False),
        (["Ann: Hello.", "Bob:"], {}, False),
        (["The task"], {}, False),
    ],
)
def test_the_assistants_last_message_gets_a_new_reply_where_it_cannot_be_continued(server, last, more, is_new):
    messages = [ASK, *({"role": "assistant", "content": text} for text in last)]
    reply = server.ok("/v1/chat/completions", messages=messages, max_tokens=0, **more)
    text = "".join(server.get(f"/sessions/{reply['session_id']}/tokens").json()["pieces"])
    assert text.endswith(last[-1] + "<|im_end|>\n<|im_start|>assistant\n" * is_new)
    assert ("warnings" in reply["cache"]) == (is_new and len(last) == 1)


def test_input_tokens_are_those_that_the_response_then_has(sdk):
    first = sdk.responses.create(model="m", input="Count", max_output_tokens=1, extra_body={"logit_bias": {"70": 100}})
    for body in (
        {"input": "a", "instructions": "b", "tools": CODEX_TOOLS},
        {"input": "c", "previous_response_id": first.id},
    ):
        made = sdk.responses.create(model="m", max_output_tokens=1, **body)
        assert sdk.responses.input_tokens.count(model="m", **body).input_tokens == made.usage.input_tokens


def test_input_items_come_newest_first_and_lack_the_instructions(sdk):
    given = [{"role": "developer", "content": "a"}, {"role": "user", "content": "b"}, {"role": "user", "content": "c"}]
    id = sdk.responses.create(model="m", input=given, instructions="Rules.", max_output_tokens=1).id
    assert [each.content[0].text for each in sdk.responses.input_items.list(id, limit=1)] == ["c", "b", "a"]
    with pytest.raises(openai.BadRequestError, match="no item"):
        sdk.responses.input_items.list(id, after="msg_1")
    with pytest.raises(openai.NotFoundError):
        sdk.responses.input_items.list("resp_1")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_not_found"),
        ("responses", {"input": "a" * 5000}, "context_length_exceeded"),
        ("responses", {"input": "a", "instructions": "a" * 5000}, "context_length_exceeded"),
        ("chat/completions", {"messages": [ASK | {"content": "a" * 5000}]}, "context_length_exceeded"),
        ("completions", {"prompt": "a" * 5000}, "context_length_exceeded"),
    ],
)
def test_errors_have_openais_codes(server, path, body, code, stream):
    response = server.post(f"/v1/{path}", json=body | {"policy": "full", "stream": stream})
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)


@pytest.mark.parametrize("written", [0, 3])
def test_a_stream_that_fails_has_response_failed_and_then_the_error(server, written):
    real, count = Writer.write, iter(range(written))

    def write(self, logits):
        if next(count, None) is None:
            raise ModelError("it broke")
        return real(self, logits)

    body = {"input": "a", "stream": True, "ignore_eos": True}
    with mock.patch.object(Writer, "write", write), server.stream("POST", "/v1/responses", json=body) as stream:
        sent = [EVENT.validate_python(each, strict=True) for each in events(stream)]
    created, *_, failed, error = sent
    assert [each.type for each in (created, failed, error)] == ["response.created", "response.failed", "error"]
    assert [each.sequence_number for each in sent] == list(range(len(sent)))
    response = failed.response
    assert (response.id, response.status, response.error.code) == (created.response.id, "failed", "server_error")
    assert response.error.message == error.message == "it broke"
