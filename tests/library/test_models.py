import json
from pathlib import Path

import pytest
import torch

from kvkeep.engine.sampling import Sampling
from kvkeep.errors import ModelError
from kvkeep.models.load import load_model
from oracles import masked_logprobs, visible
from tiny import BACKENDS, FAMILIES, VOCABULARY, checkpoint, logprobs, make_checkpoint, random_tokens, run, tiny

TOKENS = random_tokens(100)
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "attention_factor": 1.3},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
]


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).abs().max() < tolerance


def edit_config(folder, change):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_with_transformers(family, backend):
    assert_close(logprobs(tiny(family, backend), TOKENS, "full"), masked_logprobs(checkpoint(family), TOKENS))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "window"), [("llama", 1), ("llama", 4), ("llama", 70), ("qwen3", 4), ("gpt2", 9)])
def test_window_agrees_with_an_explicit_mask(family, window, backend):
    expected = masked_logprobs(checkpoint(family), TOKENS, visible(len(TOKENS), window))
    assert_close(logprobs(tiny(family, backend), TOKENS, f"window:window={window}"), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_learned_positions_stay_the_original_ones(backend):
    expected = masked_logprobs(checkpoint("gpt2"), TOKENS, visible(len(TOKENS), 8, range(20, 24)))
    assert_close(logprobs(tiny("gpt2", backend), TOKENS, "block:start=20,size=4,window=8"), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_models_own_sliding_window_counts_entries(backend):
    model, folder = tiny("mistral", backend, num_hidden_layers=1), checkpoint("mistral", num_hidden_layers=1)
    found = logprobs(model, TOKENS[:41], "sink:first=6,window=8")[-1]
    assert_close(found, masked_logprobs(folder, TOKENS[:6] + TOKENS[32:41])[-1])


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rotary_scaling_in_both_config_styles(scaling, tmp_path):
    folder = make_checkpoint(tmp_path, rope_parameters=scaling | {"rope_theta": 500.0})
    expected = masked_logprobs(folder, TOKENS)
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), expected)
    edit_config(folder, lambda config: config | {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 500.0})
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), expected)


def test_sharded_weights_with_biases(tmp_path):
    folder = make_checkpoint(tmp_path, shard_size="40KB", attention_bias=True, mlp_bias=True)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), masked_logprobs(folder, TOKENS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_checkpoints_get_float16_kv(dtype):
    model = tiny(dtype=dtype)
    assert model.backend.entry_bytes == 2 * 2 * 2 * 12 * 2
    assert_close(logprobs(model, TOKENS, "full"), masked_logprobs(checkpoint(dtype=dtype), TOKENS), 0.02)


def test_padding_rows_of_the_embedding_are_never_sampled():
    turn = run(tiny(vocab_size=4 * VOCABULARY), [5], "sink", max_tokens=200, sampling=Sampling(temperature=5))
    assert VOCABULARY - 20 < max(token.id for token in turn.tokens) < VOCABULARY


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported; these are: llama"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "scaling 'longrope'"),
        ({"num_hidden_layers": 3}, "no tensor 'layers.2"),
        ({"num_key_value_heads": 4}, r"attention input has shape \[96, 48\], but config.json implies \[144, 48\]"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
    ],
)
def test_an_unsupported_model_is_refused_in_one_line(change, message, tmp_path):
    edit_config(make_checkpoint(tmp_path), lambda config: config | change)
    with pytest.raises(ModelError, match=message) as refusal:
        load_model(str(tmp_path))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_refused(name, tmp_path):
    path = Path(make_checkpoint(tmp_path)) / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ModelError, match="cannot load model"):
        load_model(str(tmp_path))
    path.unlink()
    with pytest.raises(ModelError, match=name):
        load_model(str(tmp_path))
