"""/tokenize and /detokenize in three servers' shapes, against transformers' tokenizer."""

import dataclasses
import json

import pytest
import tokenizers
import transformers

from kvkeep.text.tokenizer import Tokenizer
from scripted import WEATHER
from tiny import CHATML, tiny_chat

TEXT = "Añ<|im_end|>"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
REPLY = {"role": "assistant", "content": "Hel"}


@pytest.fixture(scope="module")
def model():
    """Its tokenizer begins a stream with the token 0."""
    model = tiny_chat(max_position_embeddings=4096)
    tokenizer = Tokenizer(model.folder, model.shape.vocabulary)
    opening = tokenizers.processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.inner.post_processor = opening
    return dataclasses.replace(model, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def oracle(model):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(model.folder / "tokenizer.json"), chat_template=CHATML
    )


@pytest.mark.parametrize(
    ("body", "opening"),
    [
        ({"prompt": TEXT, "model": "any"}, [0]),
        ({"prompt": TEXT, "add_special_tokens": False}, []),
        ({"content": TEXT}, []),
        ({"content": TEXT, "add_special": True}, [0]),
    ],
)
def test_each_servers_body_has_its_own_default_for_the_opening_token(server, oracle, body, opening):
    reply, expected = server.ok("/tokenize", **body), opening + oracle.encode(TEXT)
    assert reply["tokens"] == reply["token_ids"] == expected
    assert (reply["count"], reply["max_model_len"]) == (len(expected), 4096) and "token_strs" not in reply


def test_pieces_names_and_the_way_back(server, oracle):
    reply = server.ok("/tokenize", content=TEXT, with_pieces=True, return_token_strs=True)
    ids = oracle.encode(TEXT)
    pieces = ["A", [0xC3], [0xB1], "<|im_end|>"]
    assert reply["tokens"] == [{"id": id, "piece": piece} for id, piece in zip(ids, pieces, strict=True)]
    assert reply["token_strs"] == oracle.convert_ids_to_tokens(ids) and "".join(reply["pieces"]) == TEXT
    assert server.ok("/detokenize", tokens=ids, model="any") == {"content": TEXT, "prompt": TEXT}
    assert server.ok("/detokenize", token_ids=[])["content"] == "" and server.ok("/tokenize", content="")["count"] == 0


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (CHAT, {"add_generation_prompt": True}),
        (CHAT, {"add_generation_prompt": False}),
        ([*CHAT, REPLY], {"add_generation_prompt": False}),
        ([*CHAT, REPLY], {"add_generation_prompt": True}),
        ([*CHAT, REPLY], {"add_generation_prompt": False, "continue_final_message": True}),
    ],
)
def test_messages_go_through_the_template(server, oracle, messages, options):
    expected = oracle.apply_chat_template(messages, return_dict=False, **options)
    assert server.ok("/tokenize", messages=messages, **options)["tokens"] == expected


def test_the_count_is_that_of_a_chat_completion(server):
    for body in ({"messages": CHAT, "tools": [WEATHER]}, {"messages": [*CHAT, REPLY]}):
        usage = server.ok("/v1/chat/completions", max_tokens=1, **body)["usage"]
        assert server.ok("/tokenize", **body)["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenize", {}, "one of prompt"),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, "one of prompt"),
        ("/tokenize", {"messages": "a"}, "list of objects"),
        ("/tokenize", {"content": "\ud83d"}, "surrogate"),
        ("/tokenize", {"content": TEXT, "parse_special": False}, "<|im_end|>"),
        ("/tokenize", {"prompt": "a", "tools": [WEATHER]}, "goes with messages"),
        ("/tokenize", {"messages": CHAT, "add_special_tokens": True}, "template"),
        ("/detokenize", {}, "one of tokens"),
        ("/detokenize", {"tokens": [5, -1]}, "tokens[1] is -1"),
        ("/detokenize", {"tokens": [2**70]}, "token ids run"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, path, body, words):
    response = server.post(path, content=json.dumps(body))
    assert response.status_code == 400 and words in response.json()["error"]["message"]
