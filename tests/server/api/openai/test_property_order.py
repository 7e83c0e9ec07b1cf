"""A model may write an object's properties in any order. The oracle is the package jsonschema."""

import itertools
import json

import jsonschema
import pytest

from front_end import user
from scripted import call, writing

NUMBER = {"type": "integer"}
READ = {"type": "object", "properties": {"end_line": NUMBER, "path": {"type": "string"}, "start_line": NUMBER}}
READ |= {"required": ["path"]}
NESTED = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/Read"}, {"type": "null"}]}}},
    "$defs": {"Read": READ},
}
VALUES = {"path": "c.py", "start_line": 20, "end_line": 35}


def arguments(server, model, schema, wanted, **more):
    tool = {"type": "function", "function": {"name": "read", "parameters": schema}}
    with writing(model, call("read", wanted)):
        reply = server.ok("/v1/chat/completions", messages=[user("Read")], tools=[tool], max_tokens=300, **more)
    return reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize("order", list(itertools.permutations(VALUES)))
def test_arguments_come_in_any_order_at_any_depth(server, model, order):
    value = {key: VALUES[key] for key in order}
    for schema, wanted in ((READ, value), (NESTED, {"files": [value, None, {"path": "a"}]})):
        assert arguments(server, model, schema, json.dumps(wanted)) == json.dumps(wanted)


@pytest.mark.parametrize("wanted", ['{"end_line": 1}', '{"path": "a", "path": "b"}', '{"path": "a", "other": 1}'])
def test_a_required_property_cannot_be_left_out_and_none_is_repeated_or_invented(server, model, wanted):
    schema = READ | {"properties": {"path": {"enum": ["a", "b"]}, "end_line": {"enum": [1]}}}
    made = arguments(server, model, schema, wanted, tool_choice="required", parallel_tool_calls=False)
    jsonschema.validate(json.loads(made), schema | {"additionalProperties": False})
    assert made.count("path") == 1


def test_in_a_response_format_only_optional_properties_move(server, model):
    def content(schema, wanted):
        format = {"type": "json_object", "schema": schema}
        with writing(model, json.dumps(wanted)):
            reply = server.ok("/v1/chat/completions", messages=[user("a")], response_format=format, max_tokens=60)
        return reply["choices"][0]["message"]["content"]

    assert content(READ, VALUES) == json.dumps(VALUES)
    assert content(READ | {"required": ["path", "end_line"]}, VALUES).startswith(('{"end_line"', '{"start_line"'))
