"""`response_format`. A random model knows no JSON, so whatever validates is the constraint's doing."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

import kvkeep
from scripted import writing
from serving import serve

ASK = [{"role": "user", "content": "Go"}]
WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    {"type": "object", "properties": {"a": WORD, 'b"\u00e9': DIGIT}, "required": ["a", 'b"\u00e9']},
    {"type": "array", "items": {"enum": ["x", None, 1.5]}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"anyOf": [DIGIT, {"type": "object", "properties": {"k": {"type": "boolean"}}}]},
    {"$defs": {"d": DIGIT}, "type": "array", "prefixItems": [{"$ref": "#/$defs/d"}, WORD], "items": False},
    {
        "allOf": [
            {"type": "object", "properties": {"a": DIGIT}, "required": ["a"]},
            {"properties": {"a": {}, "b": DIGIT}, "required": ["b"], "additionalProperties": False},
        ]
    },
]


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_sampled_replies_fit_their_schema(sdk, schema):
    reply = sdk.chat.completions.create(
        model="m", messages=ASK, response_format=format_of(schema), n=6, seed=1, temperature=2, stop=['"', "1"]
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
    assert len({choice.message.content for choice in reply.choices}) > 1


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


def test_parse_gives_a_typed_object_on_both_apis(sdk):
    assert isinstance(
        sdk.chat.completions.parse(model="m", messages=ASK, response_format=Pet).choices[0].message.parsed, Pet
    )
    assert isinstance(sdk.responses.parse(model="m", input="Go", text_format=Pet).output_parsed, Pet)


def test_json_object_leaves_valid_json_alone_and_nothing_after_it(sdk, model):
    with writing(model, '{"any": [1, {"b": null}]} and more'):
        reply = sdk.chat.completions.create(model="m", messages=ASK, response_format={"type": "json_object"})
    assert reply.choices[0].message.content == '{"any": [1, {"b": null}]}'


def test_the_routes_the_library_and_speculation_agree_on_a_seed(server, model):
    schema = {"type": "array", "items": {"enum": ["alpha beta", "gamma delta"]}, "minItems": 12, "maxItems": 12}
    body = {
        "messages": ASK,
        "response_format": format_of(schema),
        "seed": 5,
        "max_tokens": 300,
        "policy": "sink:window=40",
    }
    drafted = server.metric("drafted_tokens_total")
    native = server.ok("/generate", **body)
    assert server.metric("drafted_tokens_total") > drafted and len(json.loads(native["text"])) == 12
    assert server.ok("/v1/chat/completions", **body)["choices"][0]["message"]["content"] == native["text"]
    with serve(model, speculate="off") as plain:
        assert plain.ok("/generate", **body)["token_ids"] == native["token_ids"]
    with kvkeep.load(str(model.folder), threads=1) as runtime:
        assert runtime.session().generate(**body).token_ids == native["token_ids"]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        ({"type": "strin"}, "strin"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "object", "properties": [], "required": 3}, "cannot be honoured"),
        ({"enum": ["x" * 70_000]}, "limit is 65536"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_honoured_is_refused_with_the_cause(sdk, schema, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        sdk.chat.completions.create(model="m", messages=ASK, response_format=format_of(schema), stream=stream)
    assert caught.value.param == "response_format"


def test_a_started_reply_cannot_be_constrained(sdk):
    with pytest.raises(openai.BadRequestError, match="started"):
        messages = [*ASK, {"role": "assistant", "content": "Well"}]
        body = {"response_format": {"type": "json_object"}, "continue_final_message": True}
        sdk.chat.completions.create(model="m", messages=messages, extra_body=body)


def test_a_property_that_is_required_beside_a_reference_is_allowed(sdk, model):
    schema = {"$defs": {"d": {"type": "object", "properties": {"a": DIGIT}}}, "$ref": "#/$defs/d", "required": ["b"]}
    with writing(model, '{"a": 1, "b": 2}'):
        reply = sdk.chat.completions.create(model="m", messages=ASK, response_format=format_of(schema))
    assert reply.choices[0].message.content == '{"a": 1, "b": 2}'
