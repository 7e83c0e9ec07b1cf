"""Grammars, regexes and choices. A random model knows none of them, so whatever matches is the constraint's doing."""

import itertools
import json
import re
from itertools import count
from unittest import mock

import jsonschema
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from chat_formats import FAMILIES, model_of
from kvkeep import Runtime
from kvkeep.chat.replies import compiler, matcher
from kvkeep.chat.schemas.gbnf import gbnf_as_lark
from kvkeep_server.grammars import pool
from scripted import CLOCK, call, tool, writing
from serving import serve

OPTIONAL_PARTS = {"type": "string", "pattern": "a?" * 20_000}
ASK = [{"role": "user", "content": "Go"}]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = 'root ::= word "=" [0-9]{1,2} # a comment\nword ::= "a" | "b\u00e9"'
CONSTRAINTS = [
    ({"grammar": PAIR}, r"(a|b\u00e9)=\d\d?"),
    ({"guided_grammar": 'start: " " answer\nanswer: "yes" | "no"'}, " (yes|no)"),
    ({"guided_regex": r"^[A-C]{2}/\d$"}, r"[A-C]{2}/\d"),
    ({"guided_choice": ['say "a"', "b\n", "b"]}, 'say "a"|b\n?'),
    ({"json_schema": DIGIT, "response_format": {"type": "json_object"}}, r"\d"),
    ({"guided_json": json.dumps(DIGIT)}, r"\d"),
    ({"structured_outputs": {"json": DIGIT}}, r"\d"),
    ({"structured_outputs": {"regex": "x|y", "choice": None}}, "x|y"),
    ({"structured_outputs": {"choice": ["x", "y"]}}, "x|y"),
    ({"structured_outputs": {"grammar": PAIR}}, r"(a|b\u00e9)=\d\d?"),
]


@pytest.mark.parametrize(("fields", "pattern"), CONSTRAINTS)
def test_every_route_and_the_library_honour_a_constraint(server, fields, pattern):
    body = fields | {"seed": 1, "temperature": 3, "ignore_eos": True}
    chats = server.ok("/v1/chat/completions", messages=ASK, n=6, **body)["choices"]
    texts = [each["message"]["content"] for each in chats]
    assert len(set(texts)) > 1 and {each["finish_reason"] for each in chats} == {"stop"}
    texts.append(server.ok("/v1/completions", prompt="Go", **body)["choices"][0]["text"])
    texts.append(server.ok("/generate", prompt="Go", **body)["text"])
    with Runtime(server.service.toolkit) as runtime:
        texts.append(runtime.session().generate("Go", **body).text)
    body.pop("response_format", None)
    texts.append(server.ok("/v1/responses", input="Go", **body)["output"][0]["content"][0]["text"])
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_a_reply_with_a_grammar_may_call_a_tool_and_heeds_stop(server, model):
    body = {"messages": ASK, "guided_regex": "[a-z;]+", "stop": ";", "tools": [CLOCK]}
    with writing(model, "ab;cd", call("clock", "{}")):
        text, calling = (server.ok("/v1/chat/completions", **body)["choices"][0]["message"] for _ in range(2))
    assert (text["content"], calling["tool_calls"][0]["function"]["name"]) == ("ab", "clock")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought])
def test_a_grammar_binds_the_answer_and_not_the_thought(name):
    model, family = model_of(name)[0], FAMILIES[name]
    with serve(model) as server, writing(model, family.answer.format("yes, and")):
        reply = server.ok("/v1/chat/completions", messages=ASK, guided_choice=["yes", "no"], reasoning_effort="high")
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "yes")


def is_nested(text):
    return text == "" or bool(re.fullmatch(r"\(.*\)", text) and is_nested(text[1:-1]))


@pytest.mark.parametrize(
    ("grammar", "alphabet", "oracle"),
    [
        ('root ::= word "s"\nword ::= [a-s]+', "ast", re.compile("[a-s]+s").fullmatch),
        (
            'root ::= [ab]* "ab" n\nn ::= | "(" n ")"',
            "ab()",
            lambda text: (found := re.fullmatch(r"[ab]*ab([()]*)", text)) and is_nested(found[1]),
        ),
        ('root ::= "(" root ")" |', "()", is_nested),
        (r'root ::= [^\]\x61-] . "\u00e9"?', "]a-\n\u00e9", re.compile(r"[^\]a-].\u00e9?", re.DOTALL).fullmatch),
        (
            'root ::= (\n my-a |\n"#/" ){ 1 , 2 } ()\nmy-a ::= [&&^] "\\""{2,}',
            '&^#/"',
            re.compile('([&^]"{2,}|#/){1,2}').fullmatch,
        ),
    ],
)
def test_gbnf_keeps_its_language(grammar, alphabet, oracle):
    tokenizer = LLTokenizer("byte")
    start = LLMatcher(tokenizer, gbnf_as_lark(grammar), log_level=0)
    assert not start.is_error(), start.get_error()
    texts = ["".join(each) for length in range(6) for each in itertools.product(alphabet, repeat=length)]

    def accepts(text):
        tokens = [*text.encode(), tokenizer.eos_token]
        return start.validate_tokens(tokens) == len(tokens)

    assert list(filter(accepts, texts)) == list(filter(oracle, texts)) != []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"grammar": "root ::= other"}, "grammar", "no rule named other"),
        ({"grammar": "Answer yes or no."}, "grammar", "neither GBNF nor Lark"),
        ({"grammar": 'root ::= ("a"'}, "grammar", "cannot be honoured"),
        ({"grammar": "start: missing"}, "grammar", "missing"),
        ({"guided_regex": "(?!a)b"}, "guided_regex", "look-around"),
        ({"guided_regex": "a" * 70_000}, "guided_regex", "limit is 65536"),
        ({"guided_choice": ["\ud83d"]}, "guided_choice", "JSON"),
        ({"guided_json": "[1]"}, "guided_json", "JSON object"),
        ({"json_schema": {"uniqueItems": True}}, "json_schema", "uniqueItems"),
        ({"json_schema": {"properties": {f"p{at}": {} for at in range(1025)}}}, "json_schema", "1024 optional"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice", "send one"),
        ({"grammar": PAIR, "response_format": {"type": "json_object"}}, "response_format", "send one"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs", "structural_tag"),
    ],
)
def test_a_bad_constraint_is_refused_before_the_reply(server, body, param, words, stream):
    response = server.post("/v1/chat/completions", content=json.dumps({"messages": ASK, "stream": stream} | body))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]


def test_an_object_of_600_optional_properties_gets_a_reply(server, model):
    schema, text = {"type": "object", "properties": {f"p{at}": DIGIT for at in range(600)}}, '{"p1": 1, "p599": 2}'
    with writing(model, text):
        assert server.ok("/generate", messages=ASK, json_schema=schema)["text"] == text


def test_an_ambiguous_grammar_is_refused_before_its_reply(server):
    body = {"prompt": "a", "grammar": "root ::= root root | [a-z]", "max_tokens": 2, "stream": True}
    response = server.post("/v1/completions", json=body)
    assert response.status_code == 400 and "too ambiguous" in response.json()["error"]["message"]


def test_a_reply_whose_steps_are_each_a_little_too_slow_ends_early(server, model, monkeypatch):
    """Each reading of the clock moves it on, so that every step costs twice what it earns."""
    monkeypatch.setattr(matcher, "time", mock.Mock(thread_time=count(0, matcher.SECONDS_PER_STEP * 2 / 3).__next__))
    before = server.metric("generation_tokens_total")
    with writing(model, "a" * 200):
        body = {"prompt": "a", "grammar": "root ::= [a-z]+", "max_tokens": 200}
        error = server.post("/v1/completions", json=body).json()["error"]
    assert error["param"] == "grammar" and "too ambiguous" in error["message"]
    assert 10 < server.metric("generation_tokens_total") - before < 20


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"json_schema": OPTIONAL_PARTS}),
        ("/generate", {"json_schema": {"patternProperties": {"a*" * 20_000: {}}}}),
        ("/generate", {"grammar": 'root ::= "b"' + ' ("a" | )' * 5000}),
        ("/v1/chat/completions", {"guided_regex": "a{0,2}" * 10_000}),
        ("/v1/messages", {"output_format": {"type": "json_schema", "schema": OPTIONAL_PARTS}}),
    ],
)
def test_a_pattern_with_too_many_optional_parts_is_refused(server, path, body):
    response = server.post(path, json={"messages": ASK} | body)
    assert response.status_code == 400 and "1024 optional parts" in response.json()["error"]["message"]


def test_a_tool_that_is_not_strict_is_called_without_such_a_pattern(server, model):
    with writing(model, call("note", '{"text": "b"}')):
        tools = [tool("note", text={"type": "string", "pattern": f"^{'a?' * 1100}$"})]
        reply = server.ok("/generate", messages=ASK, tools=tools, tool_choice="required")
    assert reply["tool_calls"][0]["function"]["arguments"] == '{"text": "b"}'


def test_a_schema_that_never_compiles_is_refused_and_costs_only_its_worker(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pool, "LEAST_SECONDS", 0.2)
        body = {"messages": ASK, "json_schema": {"type": "integer", "multipleOf": 99_999_989}}
        assert "too much time or memory" in server.post("/generate", json=body).json()["error"]["message"]
    for _ in range(2):
        assert server.ok("/generate", messages=ASK, guided_choice=["a?"])["text"] == "a?"
        for worker in server.service.grammars._idle:  # as when it has been idle for long
            worker.kill()
            worker.wait()


def test_a_pattern_too_costly_to_search_still_binds_the_reply(server, model):
    schema = {"type": "string", "pattern": r"^(\S{1,30}\s?){1,200}$"}
    good, real = json.dumps("Hello there my good friend " * 4), matcher.Matcher._among_likeliest
    # A tiny vocabulary is cheap to search, so the limits are lower here. The second runs out several times.
    with (
        mock.patch.object(compiler, "LIMITS", LLParserLimits(step_lexer_fuel=3000)),
        mock.patch.object(matcher, "SINGLE_LIMITS", LLParserLimits(step_lexer_fuel=1_000_000)),
        mock.patch.object(matcher.Matcher, "_among_likeliest", autospec=True, side_effect=real) as tested,
        writing(model, good, good.replace("friend ", "friend  ") + '"' * 8),
    ):
        kept, corrected = (server.ok("/generate", messages=ASK, json_schema=schema, seed=0)["text"] for _ in range(2))
    assert tested.call_count > len(good) and kept == good
    jsonschema.validate(json.loads(corrected), schema)
