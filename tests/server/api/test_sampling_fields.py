"""The sampling fields of llama.cpp and vLLM, on every route and in the library."""

import json

import pytest

import kvkeep
from kvkeep.engine.sampling import Sampling
from kvkeep.runtime.session import TurnOptions
from kvkeep.session.fields import SamplingFields
from scripted import writing
from serving import events

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/generate": ({"messages": HELLO}, lambda reply: reply["text"]),
    "/v1/completions": ({"prompt": "Hello"}, lambda reply: reply["choices"][0]["text"]),
    "/v1/chat/completions": ({"messages": HELLO}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/responses": ({"input": HELLO}, lambda reply: reply["output"][0]["content"][0]["text"]),
    "/v1/messages": ({"messages": HELLO}, lambda reply: reply["content"][0]["text"]),
}


@pytest.fixture(scope="module", params=[*ROUTES, "library"])
def ask(request, server, model):
    """Gives a function from fields to the reply's text."""
    if request.param in ROUTES:
        body, text_of = ROUTES[request.param]
        yield lambda **fields: text_of(server.ok(request.param, **body, **fields))
    else:
        with kvkeep.load(model.folder, device="cpu", threads=1) as runtime:
            yield lambda **fields: runtime.session().generate(messages=HELLO, **fields).text


def test_the_fields_that_end_a_reply(ask, model):
    [dash] = model.tokenizer.encode("-")
    for fields, expected in [
        ({"n_predict": 2}, "ab"),
        ({"num_predict": 4}, "ab-c"),
        ({"stop_token_ids": [dash], "ignore_eos": True}, "ab"),
        ({"stop_token_ids": [dash], "include_stop_str_in_output": True}, "ab-"),
        ({"stop": "-cd", "include_stop_str_in_output": True}, "ab-cd"),
        ({"stop": "-", "min_tokens": 3}, "ab-cde"),
        ({"stop": ["-c!"], "stop_token_ids": model.tokenizer.encode("d")}, "ab-c"),
    ]:
        with writing(model, "ab-cde-f"):
            assert ask(**fields) == expected, fields
    with writing(model, "ab"):
        assert len(ask(min_tokens=9, allowed_token_ids=[*model.tokenizer.encode("abc"), *model.end_tokens])) == 9


def test_penalties_filters_and_bans_change_a_reply(ask, model):
    base = {"allowed_token_ids": model.tokenizer.encode("abcdef"), "n_predict": 40, "seed": 1, "temperature": 1}
    changes = [
        {},
        {"dry_multiplier": 5, "dry_allowed_length": 1},
        {"repeat_penalty": 9},
        {"repeat_penalty": 9, "repeat_last_n": 2},
        {"typical_p": 0.3},
        {"top_n_sigma": 0.8},
        {"xtc_probability": 1},
    ]
    replies = [ask(**base, **change) for change in changes]
    assert len(set(replies)) == len(changes) and set("".join(replies)) <= set("abcdef")
    word = replies[0][5:7]
    assert word not in ask(**base, bad_words=[word])


def test_a_stream_has_the_stop_string_when_asked(server, model):
    body = {"prompt": "a", "stop": "-cd", "include_stop_str_in_output": True, "stream": True}
    with writing(model, "ab-cde"), server.stream("POST", "/generate", json=body) as response:
        assert [event["text"] for event in events(response)] == ["a", "b", "", "", "-cd", ""]


def test_min_tokens_gives_way_to_the_end_of_a_grammar(server):
    schema = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"const": 1}}}
    reply = server.ok("/generate", messages=HELLO, response_format=schema, min_tokens=99)
    assert (json.loads(reply["text"]), reply["finish_reason"]) == (1, "stop")


def test_what_front_ends_send_for_off_changes_nothing(server):
    off = {"dry_multiplier": 0, "dry_base": 0, "dry_allowed_length": 0, "dry_penalty_last_n": 0, "xtc_probability": 0}
    off |= {"dry_sequence_breakers": '["\\n", ":"]', "typical": 1, "typical_p": 1, "top_n_sigma": 0, "num_predict": -1}
    off |= {"repeat_penalty": 1, "repeat_last_n": 0, "min_tokens": 0, "bad_words": [], "allowed_token_ids": []}
    body = {"prompt": "a", "seed": 3}
    assert server.ok("/v1/completions", **body, **off)["choices"] == server.ok("/v1/completions", **body)["choices"]


@pytest.mark.parametrize(
    ("given", "defaults", "penalty", "window"),
    [
        ({"repeat_penalty": 1.2}, {}, 1.2, 64),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.2, "repeat_last_n": -1}, {}, 1.2, -1),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.5, "repeat_last_n": 9}, 1.2, 9),
        ({"repeat_penalty": 1}, {"repetition_penalty": 1.5}, 1, -1),
        ({"repetition_penalty": 1.2}, {"repeat_penalty": 1.5}, 1.2, -1),
        ({"repeat_last_n": 9}, {"repetition_penalty": 1.5}, 1.5, 9),
    ],
)
def test_the_two_forms_of_the_repetition_penalty_are_one_penalty(given, defaults, penalty, window):
    sampling = SamplingFields(**given).sampling(defaults)
    assert (sampling.repetition_penalty, sampling.repeat_last_n) == (penalty, window)


def test_the_lower_of_n_predict_and_max_tokens_holds(server):
    for limits in ({"n_predict": 3, "max_tokens": 9}, {"n_predict": 9, "max_tokens": 3}):
        assert len(server.generate("a", **limits)["token_ids"]) == 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"min_tokens": 17}, "raise max_tokens"),
        ({"stop_token_ids": [1, 9999]}, "stop_token_ids[1] is 9999"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids[0] is -1"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        ({"dry_sequence_breakers": "\n"}, "dry_sequence_breakers"),
        ({"bad_words": [""]}, "bad_words[0]"),
        ({"bad_words": ["\ud83d"]}, "surrogate"),
        ({"bad_words": ["<|im_end|>"], "allowed_token_ids": [2]}, "leaves no token"),
    ],
)
def test_bad_values_are_refused_with_their_cause(server, fields, words):
    response = server.post("/v1/completions", content=json.dumps({"prompt": "a"} | fields))
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_the_library_lists_every_field_and_the_engine_gets_every_setting():
    assert SamplingFields.model_fields.keys() <= TurnOptions.__annotations__.keys()
    assert vars(Sampling()).keys() - SamplingFields.model_fields.keys() == {"logit_bias"}
