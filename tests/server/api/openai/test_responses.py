"""/v1/responses, through the `openai` package."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from scripted import CLOCK, WEATHER, call, writing
from serving import events, serve

TOOLS = [{"type": "function", "strict": False, **each["function"]} for each in (WEATHER, CLOCK)]
OSLO = '{"city": "Oslo", "days": 2}'
GREEDY = {"model": "m", "temperature": 0, "max_output_tokens": 12}
EVENT = TypeAdapter(ResponseStreamEvent)


def messages_of(server, response):
    found = server.get(f"/sessions/{response.session_id}/messages").json()["messages"]
    return [(each["role"], each["content"]) for each in found]


def test_chained_responses_equal_a_chat_and_read_only_what_is_new(sdk, server):
    history, previous = [{"role": "system", "content": "Be brief."}], None
    for text in ("one", "two", "three"):
        history.append({"role": "user", "content": text})
        response = sdk.responses.create(
            input=text, instructions="Be brief.", previous_response_id=previous and previous.id, **GREEDY
        )
        history.append(
            server.ok("/v1/chat/completions", messages=history, temperature=0, max_tokens=12)["choices"][0]["message"]
        )
        assert response.output_text == history[-1]["content"]
        if previous:
            assert response.usage.input_tokens_details.cached_tokens == previous.usage.total_tokens - 1
            assert response.session_id == previous.session_id
        previous = response


def test_instructions_are_not_carried_over_but_a_system_message_is(sdk, server):
    given = [
        {"role": "developer", "content": "Stays."},
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    ]
    first = sdk.responses.create(input=given, instructions="Goes.", **GREEDY)
    second = sdk.responses.create(input="b", previous_response_id=first.id, **GREEDY)
    assert [messages_of(server, each)[0][1] for each in (first, second)] == ["Goes.\n\nStays.", "Stays."]
    assert [sdk.responses.retrieve(each.id).instructions for each in (first, second)] == ["Goes.", None]


def test_an_id_survives_a_restart_and_an_older_one_branches(model, tmp_path):
    def create(server, text, previous=None):
        return server.ok("/v1/responses", input=text, previous_response_id=previous and previous["id"], **GREEDY)

    with serve(model, store=str(tmp_path / "s.db")) as server:
        first = create(server, "one")
        second = create(server, "two", first)
    with serve(model, store=str(tmp_path / "s.db")) as server:
        own = {"cache": second["cache"], "session_id": second["session_id"]}
        assert server.get(f"/v1/responses/{second['id']}").json() | own == second
        branch, third = create(server, "other", first), create(server, "three", second)
        assert branch["session_id"] != third["session_id"] == first["session_id"]
        for response, asked in ((branch, ["one", "other"]), (third, ["one", "two", "three"])):
            found = server.get(f"/sessions/{response['session_id']}/messages").json()["messages"]
            assert [each["content"] for each in found[::2]] == asked


def test_a_deleted_response_is_gone_and_the_last_one_takes_its_session_along(sdk, server):
    first = sdk.responses.create(input="delete me", **GREEDY)
    second = sdk.responses.create(input="more", previous_response_id=first.id, **GREEDY)
    sdk.responses.delete(first.id)
    for use in (sdk.responses.retrieve, sdk.responses.delete):
        with pytest.raises(openai.NotFoundError, match="no response"):
            use(first.id)
    with pytest.raises(openai.BadRequestError, match="no response"):
        sdk.responses.create(model="m", previous_response_id=first.id, input="a")
    assert sdk.responses.retrieve(second.id).output_text == second.output_text
    sdk.responses.delete(second.id)
    assert server.get(f"/sessions/{first.session_id}").status_code == 404


def test_store_false_keeps_nothing_and_harms_no_stored_response(sdk, server):
    kept = sdk.responses.create(input="keep me", **GREEDY)
    stored = server.metric("stored_sessions")
    passing = sdk.responses.create(input="more", previous_response_id=kept.id, store=False, **GREEDY)
    history = [{"role": "user", "content": "keep me"}, {"role": "assistant", "content": kept.output_text}]
    server.ok("/v1/chat/completions", messages=[*history, history[0]], store=False, max_tokens=1)
    assert server.get(f"/v1/responses/{passing.id}").status_code == 404 and server.metric("stored_sessions") == stored
    assert sdk.responses.retrieve(kept.id).output_text == kept.output_text


def test_another_key_cannot_see_a_response(model):
    with serve(model, api_key=["a", "b"]) as server:
        made = server.post("/v1/responses", json={"input": "a", **GREEDY}, headers={"Authorization": "Bearer a"}).json()
        statuses = [
            server.get(f"/v1/responses/{made['id']}", headers={"Authorization": f"Bearer {key}"}).status_code
            for key in "ab"
        ]
    assert statuses == [200, 404]


@pytest.mark.parametrize("by_id", [True, False])
def test_a_streamed_tool_loop(sdk, server, model, by_id):
    items, previous = [{"role": "user", "content": f"Cold? {by_id}"}], None
    for text in (f"Wait.\n{call('weather', OSLO)}\n{call('clock', '{}')}", "It is cold."):
        with (
            writing(model, text),
            sdk.responses.stream(model="m", input=items, tools=TOOLS, previous_response_id=previous) as stream,
        ):
            response = stream.get_final_response()
        if calls := [item for item in response.output if item.type == "function_call"]:
            assert [(each.name, each.arguments) for each in calls] == [("weather", OSLO), ("clock", "{}")]
            results = [{"type": "function_call_output", "call_id": each.call_id, "output": each.name} for each in calls]
            earlier = [*items, *(each.model_dump(exclude_none=True) for each in response.output)]
            items, previous = [*([] if by_id else earlier), *reversed(results)], response.id if by_id else None
            total, first = response.usage.total_tokens, response
    assert response.output_text == "It is cold." and response.usage.input_tokens_details.cached_tokens == total - 1
    assert messages_of(server, response)[2:4] == [("tool", "weather"), ("tool", "clock")]
    assert [each.call_id for each in sdk.responses.retrieve(first.id).output[1:]] == [
        each.call_id for each in first.output[1:]
    ]


@pytest.mark.parametrize("most", [None, 60])
def test_events_are_valid_numbered_and_add_up_to_the_response(server, model, most):
    body = {"input": "Events", "tools": TOOLS, "stream": True, "max_output_tokens": most, "metadata": {"a": "b"}}
    with writing(model, f"Wait.\n{call('weather', OSLO)}"), server.stream("POST", "/v1/responses", json=body) as stream:
        sent = list(events(stream))
    for number, event in enumerate(sent):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
    response = Response.model_validate(sent[-1]["response"], strict=True)
    assert (
        sent[-1]["type"] == f"response.{response.status}" == ("response.incomplete" if most else "response.completed")
    )
    assert [each["item"] for each in sent if each["type"] == "response.output_item.done"] == sent[-1]["response"][
        "output"
    ]
    deltas = "".join(each["delta"] for each in sent if each["type"].endswith(".delta"))
    assert deltas == "Wait." + response.output[1].arguments and response.metadata == {"a": "b"}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice", "web_search"),
        ({"tools": [{"type": "function"}]}, "tools", "name"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image"),
        ({"input": [{"role": "wizard", "content": "a"}]}, "input", "wizard"),
        ({"tools": [{"type": "namespace", "name": "n" * 128, "tools": TOOLS}]}, "tools", "too long"),
        ({"input": []}, "input", "empty"),
        ({"background": True}, "background", "background"),
        ({"conversation": "c"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "p"}}, "prompt", "prompt"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "response_format", "schema"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(sdk, body, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        sdk.responses.create(**{"model": "m", "input": "a"} | body)
    assert caught.value.param == param


def test_a_client_that_trims_its_input_loses_no_id(server):
    history, ids = [], []
    for at, kept in enumerate([7] * 8 + [11]):
        history.append({"role": "user", "content": f"Question number {at}."})
        response = server.ok("/v1/responses", input=history[-kept:], policy="sink:window=32", **GREEDY)
        history, ids = history + response["output"], [*ids, response["id"]]
    assert {server.get(f"/v1/responses/{id}").status_code for id in ids} == {200}


def test_a_response_that_could_not_be_stored_or_read_back_is_refused(model):
    with serve(model, max_sessions=1) as server:
        item = {"type": "function_call", "name": "a", "call_id": "\ud83d"}
        assert server.post("/v1/responses", content=json.dumps({"input": [item], **GREEDY})).status_code == 400
        server.generate("a", session_id="named")
        assert (
            server.post("/v1/responses", json={"input": "a", **GREEDY}).json()["error"]["code"] == "too_many_sessions"
        )


def test_truncation_disabled_refuses_to_evict_the_input_and_ends_the_reply_in_time(sdk):
    body = {"model": "m@sink:window=64", "truncation": "disabled", "extra_body": {"ignore_eos": True}}
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.responses.create(input="a" * 80, **body)
    assert caught.value.code == "context_length_exceeded"
    response = sdk.responses.create(input="a", **body)
    assert (response.status, response.cache["evicted"], response.usage.total_tokens) == ("incomplete", 0, 68)
