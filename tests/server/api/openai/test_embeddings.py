"""/v1/embeddings, against transformers' hidden states."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import normalize

from kvkeep.errors import ModelError
from kvkeep.recall import embedding_model
from kvkeep.recall.embedding_model import EmbeddingModel, Network
from kvkeep.recall.sentence_encoder import SentenceEncoder
from serving import events, serve, wait_until
from tiny import embedding_checkpoint

MOST_TOKENS, WIDTH = 40, 16
TEXTS = ["Hello", "A rather longer text, in Malmö.", "b"]
MEAN = {"pooling_mode_mean_tokens": True}


def make_model(folder, *modules, **files):
    """Each module is a kind and its config. Every text is put between the tokens 1 and 2."""
    shutil.copytree(embedding_checkpoint(), folder, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    marks = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A <|im_end|>", None, marks)
    tokenizer.save(f"{folder}/tokenizer.json")
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules:
        listed.append({"path": f"{len(listed)}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        files |= {f"{listed[-1]['path']}/config": config} if config else {}
    for name, content in (files | ({"modules": listed} if modules else {})).items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def tokens_of(folder, text, most=None):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    return tokenizer(text, truncation=bool(most), max_length=most)["input_ids"]


def states(folder, text, most=None):
    network = transformers.BertModel.from_pretrained(folder)
    return network(torch.tensor([tokens_of(folder, text, most)])).last_hidden_state[0].detach()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    modules = ("Pooling", MEAN), ("Normalize", None)
    return make_model(
        tmp_path_factory.mktemp("embedder"), *modules, sentence_bert_config={"max_seq_length": MOST_TOKENS}
    )


@pytest.fixture(scope="module")
def server(model, folder):
    with serve(model, embedding_model=folder) as client:
        yield client


def vectors(server, input, **fields):
    return np.array([each["embedding"] for each in server.ok("/v1/embeddings", input=input, **fields)["data"]])


def test_the_sdk_gets_the_models_vectors_in_both_formats(server, sdk, folder):
    expected = np.array([normalize(states(folder, text).mean(0), dim=0) for text in TEXTS])
    reply = sdk.embeddings.create(model="text-embedding-3-small", input=TEXTS, encoding_format="float", user="me")
    found = np.array([each.embedding for each in reply.data])
    assert np.allclose(found, expected, atol=1e-6) and [each.index for each in reply.data] == [0, 1, 2]
    assert reply.model == folder and reply.usage.prompt_tokens == sum(len(text.encode()) + 2 for text in TEXTS)
    usual = type(sdk)(base_url=sdk.base_url, api_key="unused")  # it asks for base64, which a strict client refuses
    assert [each.embedding for each in usual.embeddings.create(model="any", input=TEXTS).data] == found.tolist()
    ids = [tokens_of(folder, text) for text in TEXTS]
    assert vectors(server, ids).tolist() == found.tolist()
    assert vectors(server, TEXTS[1]).tolist() == vectors(server, ids[1]).tolist() == [found[1].tolist()]
    assert np.allclose(vectors(server, TEXTS, dimensions=5), normalize(torch.tensor(expected[:, :5])), atol=1e-6)
    assert "'input_type'" in server.ok("/v1/embeddings", input="a", input_type="query")["warnings"][0]


@pytest.mark.parametrize("text", ["xy" * 20, "xy" * 200_000])
def test_a_long_text_is_refused_unless_it_may_be_cut(server, folder, text):
    assert len(vectors(server, text[: MOST_TOKENS - 2])) == 1
    for given in (text[: MOST_TOKENS - 1], text):
        error = server.post("/v1/embeddings", json={"input": ["a", given]}).json()["error"]
        assert error["code"] == "context_length_exceeded" and "input[1] has more than 40" in error["message"]
    for fields, most in (
        ({"truncate": True}, 40),
        ({"truncate_prompt_tokens": -1}, 40),
        ({"truncate_prompt_tokens": 9}, 9),
    ):
        expected = normalize(states(folder, text[:99], most).mean(0), dim=0)
        assert np.allclose(vectors(server, [text, tokens_of(folder, text[:99])], **fields), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"input": ""}, 400, "input"),
        ({"input": []}, 400, "input"),
        ({"input": ["a", ""]}, 400, "input[1]"),
        ({"input": [None]}, 400, "input"),
        ({"input": "\ud83d"}, 400, "surrogate"),
        ({"input": [[70, 71, 72]]}, 400, "check_embedding_ctx_length"),
        ({"input": [1, 9999, 2]}, 400, "9999"),
        ({"input": ["a"] * 2049}, 413, "2048"),
        ({"input": "a", "dimensions": WIDTH + 1}, 400, "has 16"),
        ({"input": "a", "dimension": 4}, 400, "did you mean 'dimensions'"),
        ({"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 41}, 400, "from 3 to 40"),
        ({"input": "a", "add_special_tokens": False}, 400, "cannot honour"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, body, status, words):
    response = server.post("/v1/embeddings", content=json.dumps(body))
    assert response.status_code == status and words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        (None, lambda rows: rows.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda rows: rows[0]),
        ({"pooling_mode": "lasttoken"}, lambda rows: rows[-1]),
        (MEAN | {"pooling_mode_max_tokens": True}, lambda rows: np.concatenate([rows.max(0), rows.mean(0)])),
        ({"pooling_mode": ["mean_sqrt_len_tokens"]}, lambda rows: rows.mean(0) * np.sqrt(len(rows))),
        ({"pooling_mode_weightedmean_tokens": True}, lambda rows: np.average(rows, 0, range(1, len(rows) + 1))),
    ],
)
def test_the_models_own_pooling_is_used(tmp_path, config, pool):
    folder = make_model(tmp_path, *[("Pooling", config)] * bool(config))
    encoder = SentenceEncoder(EmbeddingModel(folder))
    assert np.allclose(
        encoder.embed([encoder.tokenize("Hello", 99)])[0], pool(states(folder, "Hello").numpy()), atol=1e-5
    )
    assert encoder.most_tokens == 512


def test_dense_layers_lower_case_and_the_default_prompt_are_used_and_other_modules_refused(tmp_path):
    prompts = {"prompts": {"find": "Find: "}, "default_prompt_name": "find"}
    files = {"sentence_bert_config": {"do_lower_case": True}, "config_sentence_transformers": prompts}
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    folder, linear = make_model(tmp_path, ("Pooling", MEAN), ("Dense", dense), **files), torch.nn.Linear(WIDTH, 7)
    save_file(
        {f"linear.{name}": each for name, each in linear.state_dict().items()}, f"{folder}/2_Dense/model.safetensors"
    )
    encoder, expected = SentenceEncoder(EmbeddingModel(folder)), linear(states(folder, "find: hi").mean(0)).tanh()
    assert np.allclose(encoder.embed([encoder.tokenize("HI", 99)])[0], expected.detach(), atol=1e-6)
    with pytest.raises(ModelError, match="1_CNN is a CNN"):
        SentenceEncoder(EmbeddingModel(make_model(tmp_path, ("CNN", {"out_channels": 3}))))


@pytest.mark.parametrize("recall_by", ["words", "meaning"])
def test_the_model_is_loaded_once_and_only_when_it_is_needed(model, folder, recall_by, monkeypatch):
    loads, load = [], embedding_model._load
    monkeypatch.setattr(embedding_model, "_load", lambda name: loads.append(name) or load(name))
    with serve(model, embedding_model=folder, recall_by=recall_by) as server, ThreadPoolExecutor(3) as pool:
        assert len(loads) == (recall_by == "meaning")
        assert len(list(pool.map(lambda text: vectors(server, text), TEXTS))) == 3 and loads == [folder]


def test_a_model_that_cannot_be_loaded_fails_only_its_own_route(model, tmp_path):
    with serve(model, embedding_model=str(tmp_path)) as server:
        error = server.post("/v1/embeddings", json={"input": "a"}).json()["error"]
        assert error["code"] == "model_failed" and "--embedding-model" in error["message"]
        assert server.generate("a")["token_ids"]
        make_model(tmp_path)
        assert vectors(server, "a").shape == (1, WIDTH)


@pytest.mark.slow
def test_a_batch_holds_up_no_stream_and_no_other_request_and_stops_when_its_client_leaves(server, monkeypatch):
    vectors(server, "a")
    read, permits, hidden_states = [], threading.Semaphore(0), Network.hidden_states

    def one_for_each_permit(network, texts):
        read.extend(map(len, texts))
        assert permits.acquire(timeout=60)
        return hidden_states(network, texts)

    monkeypatch.setattr(Network, "hidden_states", one_for_each_permit)
    with pytest.raises(httpx.ReadTimeout), ThreadPoolExecutor(2) as pool, httpx.Client(trust_env=False) as leaving:
        batch = pool.submit(leaving.post, f"{server.url}/v1/embeddings", json={"input": ["a"] * 500}, timeout=3)
        wait_until(lambda: read)
        with server.endless(max_tokens=20) as stream:
            assert len(list(events(stream))) == 21
        query = pool.submit(vectors, server, "a query")
        wait_until(lambda: permits.release() or query.done())
        batch.result()
    wait_until(lambda: permits.release() or not server.service.admission.preparing)
    assert len("a query") + 2 in read and len(read) < 500
