"""Each notation's grammar and parser together. The oracles are `json`, `ast` and the package jsonschema."""

import ast
import calendar
import functools
import itertools
import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_formats import model_of
from kvkeep.chat.formats.literal_reader import LiteralReader
from kvkeep.chat.replies.channels import ChannelParser
from kvkeep.chat.replies.parser import ReplyParser
from kvkeep.chat.replies.parts import message_of
from kvkeep.chat.replies.rules import ReplyRules, Tool
from kvkeep.errors import InputError
from kvkeep.policies.registry import Registry
from kvkeep.session.toolkit import Toolkit
from kvkeep.text.stream import Detokenizer

NOTATIONS = ["Qwen3.5", "Gemma 4", "LFM2.5", "Llama 3"]
SHORT = {"type": "string", "maxLength": 4}


def object_of(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


@functools.cache
def toolkit_of(name):
    return Toolkit(model_of(name)[0], Registry())


class Replies:
    """Replies that call the tool `f`."""

    def __init__(self, name, schema, calling="required", is_strict=False):
        self.toolkit = toolkit_of(name)
        rules = ReplyRules(None, (Tool("f", schema, is_strict),), calling, is_parallel=False)
        self.form = self.toolkit.reply_form(rules, None)
        self.new_guide, self.tokenizer = self.toolkit.guides.compile(self.form), self.toolkit.model.tokenizer

    def allows(self, text):
        guide, logits = self.new_guide(), np.zeros(self.tokenizer.size, np.float32)
        for token in self.tokenizer.encode(text):
            if guide.restrict(logits)[token]:
                return False
            guide.advance(token)
        return not guide.restrict(logits)[min(self.toolkit.model.end_tokens)]

    def arguments(self, tokens):
        parser, detokenizer = ReplyParser(self.form), Detokenizer(self.tokenizer.decode, [])
        parts = [part for token in tokens for part in parser.add(token, detokenizer.add(token))]
        (call,) = message_of([*parts, *parser.end()]).calls
        return json.loads(call.arguments)

    def written(self, arguments):
        return self.form.calls.write([("f", arguments)])

    def random(self, rng):
        """Any reply that the grammar allows. ASCII is likelier than other bytes."""
        guide, tokens = self.new_guide(), []
        bias = np.array([3.0 * self.toolkit.vocabulary[id].isascii() for id in range(self.tokenizer.size)])
        while len(tokens) < 3000:
            token = int(guide.restrict(bias + rng.gumbel(size=len(bias))).argmax())
            if token in self.toolkit.model.end_tokens:
                return tokens
            guide.advance(token)
            tokens.append(token)
        raise AssertionError(f"no end to {self.tokenizer.decode(tokens)!r}")


TREE = object_of(leaf=SHORT, more={"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]})
SCHEMAS = [
    object_of(a={"type": "integer", "minimum": 3, "maximum": 70}, b={"type": "boolean"}, c={"type": "null"}),
    object_of(a={"enum": ["1", "true", "it's", ""]}, b={"enum": [1.5, None, "x"]}, c={"const": {"k": [1]}}),
    object_of(False, a=SHORT | {"minLength": 2}, b={"type": "string", "pattern": r"^[a-c]\d/$"}, **{"c d:": SHORT}),
    object_of(a={"type": "array", "items": object_of(b=SHORT), "minItems": 2, "maxItems": 3}),
    object_of(a={"type": ["string", "null"], "maxLength": 4}, b={"$ref": "#/$defs/Tree"}) | {"$defs": {"Tree": TREE}},
    object_of(**{name: {"type": "string", "format": name} for name in ("uuid", "ipv4", "ipv6")}),
    object_of(a={"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False}),
    {"anyOf": [object_of(a=SHORT), object_of(b={"type": "boolean"})]},
    object_of(False, **{f"p{index}": {"const": index} for index in range(70)}) | {"required": ["p69"]},
]


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_the_grammar_allows_parses_to_json_that_fits_the_schema(name):
    rng = np.random.default_rng(0)
    for schema in SCHEMAS:
        replies = Replies(name, schema)
        for _ in range(4):
            jsonschema.validate(
                replies.arguments(replies.random(rng)), schema, format_checker=jsonschema.FormatChecker()
            )


PIECES = ["a", " ", "\n", '"', "'", "\\", "n", "<", "|", "}", ")", ",", ":", "=", "2", "None", "\u00e9", "</function>"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
KEYS = st.sampled_from(["k", "two words", "k-2"])
SCALARS = st.none() | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, -1e-07]) | TEXT
NESTED = st.recursive(SCALARS, lambda each: st.lists(each, max_size=2) | st.dictionaries(KEYS, each), max_leaves=4)
OPEN = object_of(text={"type": "string"}, list={"type": "array"}) | {"additionalProperties": {"type": "object"}}
open_replies = functools.cache(lambda name: Replies(name, OPEN))


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTATIONS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(TEXT, st.lists(NESTED, max_size=2), st.dictionaries(KEYS, st.dictionaries(KEYS, NESTED), max_size=2))
def test_any_arguments_can_be_written_and_come_back(name, text, items, others):
    replies, arguments = open_replies(name), others | {"text": text, "list": items}
    written = replies.written(arguments)
    assert replies.allows(written)
    assert json.dumps(replies.arguments(replies.tokenizer.encode(written)), sort_keys=True) == json.dumps(
        arguments, sort_keys=True
    )


@pytest.mark.parametrize("name", NOTATIONS)
def test_wrong_arguments_cannot_be_written(name):
    replies = Replies(name, object_of(a={"type": "integer", "maximum": 5}, b={"enum": ["x"]}), "auto")
    assert replies.allows(replies.written({"b": "x", "a": 5}))
    for wrong in ({"a": 6, "b": "x"}, {"a": 5, "b": "y"}, {"a": 5}, {"a": 5, "b": "x", "c": 1}, {"a": "z", "b": "x"}):
        assert not replies.allows(replies.written(wrong))


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    "odd",
    [{"type": "array", "uniqueItems": True}, {"pattern": "^(?!a)"}, {"type": "any"}, {"format": "path"}, {"enum": []}],
)
def test_a_keyword_that_cannot_be_enforced_is_skipped_or_refused(name, odd):
    for calling in ("auto", "required"):
        replies = Replies(name, object_of(a=odd), calling)
        assert replies.allows(written := replies.written({"a": ["x"]}))
        assert replies.arguments(replies.tokenizer.encode(written)) == {"a": ["x"]}
    with pytest.raises(InputError, match="the parameters of f cannot be honoured"):
        Replies(name, object_of(a=odd), is_strict=True)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "string"}, "\n  <b></parameter>\n", "\n  <b></parameter>\n"),
        ({"type": "number"}, "2", 2),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "012", "012"),
        ({}, '{"a": [true]}', {"a": [True]}),
        ({}, "NaN", "NaN"),
        ({}, '"a"', '"a"'),
    ],
)
def test_a_bare_value_gets_its_type_from_the_schema(schema, text, value):
    replies = Replies("Qwen3.5", object_of(a=schema))
    assert replies.allows(written := replies.written({"a": text}))
    assert json.dumps(replies.arguments(replies.tokenizer.encode(written))) == json.dumps({"a": value})


def test_a_bare_date_is_one_of_the_calendar():
    replies = Replies("Qwen3.5", object_of(a={"type": "string", "format": "date"}))
    for year, month, day in itertools.product((1900, 2000, 2023, 2024), (2, 4, 12), (29, 30, 31)):
        is_real = day <= calendar.monthrange(year, month)[1]
        assert replies.allows(replies.written({"a": f"{year}-{month:02}-{day}"})) == is_real


@pytest.mark.filterwarnings("ignore:invalid escape")
@pytest.mark.parametrize("text", [r"'it\'s\n'", r'"\x41\u00e9\U0001F600\\"', r"'\d+'", "{'a': [True, None, -1.5]}"])
def test_pythons_literals_mean_what_they_do_in_python(text):
    reader = LiteralReader()
    assert json.loads("".join(reader.take(each)[0] for each in f"a={text})")) == {"a": ast.literal_eval(text)}


def test_a_long_string_is_passed_on_while_it_is_written():
    for name in NOTATIONS:
        replies = Replies(name, object_of(a={"type": ["string", "null"]}))
        parser, tokens = ReplyParser(replies.form), replies.tokenizer.encode(replies.written({"a": "some text!"}))
        cut = tokens[: tokens.index(replies.tokenizer.encode("!")[0])]
        parts = [part for token in cut for part in parser.add(token, replies.tokenizer.decode([token]))]
        assert message_of(parts).calls[0].arguments == '{"a": "some text'


def test_text_that_spells_a_special_token_does_not_end_a_channel():
    toolkit = toolkit_of("gpt-oss")
    parser, encode = (
        ChannelParser(toolkit.reply_form(ReplyRules(), toolkit.template.thought)),
        toolkit.model.tokenizer.encode,
    )
    tokens = [*encode("<|channel|>final<|message|>"), *encode("Write <|"), *encode("end|> there.")]
    parts = [part for token in tokens for part in parser.add(token, toolkit.model.tokenizer.decode([token]))]
    assert message_of([*parts, *parser.end()]).content == "Write <|end|> there."
