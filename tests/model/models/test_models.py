import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvkeep.engine.sampling import Sampling
from kvkeep.errors import ModelError
from kvkeep.models import load
from kvkeep.models.load import load_model
from oracles import masked_logprobs, visible
from scripted import writing
from tiny import (
    BACKENDS,
    FAMILIES,
    VOCABULARY,
    checkpoint,
    edit_config,
    edit_tensors,
    logprobs,
    make_checkpoint,
    random_tokens,
    run,
    tiny,
)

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
        ({"num_hidden_layers": 1}, r"'model\.layers\.1\..*number of layers as 1; correct num_hidden_layers"),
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


def test_gemmas_text_model_is_read_from_a_checkpoint_that_also_sees_images(tmp_path):
    folder = make_checkpoint(tmp_path, "gemma3_text")
    expected, weights = masked_logprobs(folder, TOKENS), tmp_path / "model.safetensors"
    tensors = {f"language_model.{name}": tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"vision_tower.norm.weight": torch.ones(3)}, weights)
    edit_config(folder, lambda config: {"model_type": "gemma3", "text_config": config})
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.1.mlp.down_proj.weight_scale"),
        ("llama", "model.layers.0.input_layernorm.bias"),
        ("llama", "lm_head.bias"),
        ("gpt2", "transformer.h.1.crossattention.c_attn.weight"),
        ("gpt2", "transformer.h.2.ln_1.weight"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused_by_name(family, name, tmp_path):
    edit_tensors(make_checkpoint(tmp_path, family), lambda tensors: tensors | {name: torch.ones(1)})
    with pytest.raises(ModelError, match=f"tensor '{name}'"):
        load_model(str(tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
    ],
)
def test_tensors_that_transformers_ignores_are_ignored(family, names, tmp_path):
    folder = make_checkpoint(tmp_path, family)
    edit_tensors(folder, lambda tensors: tensors | dict.fromkeys(names, torch.ones(1)))
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), masked_logprobs(folder, TOKENS))


@pytest.mark.parametrize("is_copy", [True, False])
@pytest.mark.parametrize(
    ("family", "embedding"), [("qwen3", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")]
)
def test_a_tied_models_stored_output_layer_is_used_if_it_differs(family, embedding, is_copy, tmp_path):
    folder = make_checkpoint(tmp_path, family)
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors[embedding] * (1 if is_copy else 2)})
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), masked_logprobs(folder, TOKENS))
    assert load.open_model_files(folder).config["tie_word_embeddings"] == is_copy


@pytest.mark.parametrize("absent", ["q_proj.bias", "k_proj.bias", "gate_proj.bias"])
def test_a_bias_counts_even_if_its_neighbours_have_none(absent, tmp_path):
    folder = make_checkpoint(tmp_path, attention_bias=True, mlp_bias=True)
    edit_tensors(folder, lambda tensors: {name: each * (absent not in name) for name, each in tensors.items()})
    expected = masked_logprobs(folder, TOKENS)
    edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if absent not in name})
    assert_close(logprobs(load_model(folder, device="cpu"), TOKENS, "full"), expected)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("token", ["<|im_end|>", {"__type": "AddedToken", "content": "<|im_end|>"}])
def test_an_end_token_that_only_the_tokenizer_names_ends_a_reply(file, token, tmp_path):
    folder = make_checkpoint(tmp_path, eos_token_id=0)
    (tmp_path / file).write_text(json.dumps({"eos_token": token}))
    model = load_model(folder, device="cpu")
    assert model.end_tokens == {0, transformers.PreTrainedTokenizerFast.from_pretrained(folder).eos_token_id}
    with writing(model, "a<|im_end|>bcd"):
        assert len(run(model, [5], "full", max_tokens=5, ignore_eos=False).tokens) == 2


def test_end_tokens_come_from_both_levels_of_a_config_and_only_from_the_vocabulary(tmp_path):
    folder = make_checkpoint(tmp_path, "gemma3_text", eos_token_id=0)
    edit_config(folder, lambda config: {"model_type": "gemma3", "eos_token_id": [1, 9999], "text_config": config})
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|absent|>", "eot_token": None}))
    assert load_model(folder, device="cpu").end_tokens == {0, 1}


def test_suppressed_tokens_are_banned_as_transformers_bans_them(tmp_path):
    folder, prompt = make_checkpoint(tmp_path, eos_token_id=None), TOKENS[:9]

    def greedy():
        turn = run(load_model(folder, device="cpu"), prompt, "full", max_tokens=8, sampling=Sampling(temperature=0))
        return [token.id for token in turn.tokens]

    banned = greedy()[::2]
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*banned, 9999]}))
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = peer.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :].tolist()
    assert greedy() == expected and not set(banned) & set(expected)
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": "12"}))
    with pytest.raises(ModelError, match=r"suppress_tokens .* is not a list"):
        load_model(folder)


def test_longrope_is_held_to_its_original_length_and_works_out_its_own_gain():
    scaling = {key: value for key, value in FAMILIES["phi3"]["rope_scaling"].items() if key != "attention_factor"}
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(make_checkpoint(folder, "phi3", rope_scaling=scaling), device="cpu")
        assert_close(logprobs(model, TOKENS, "full"), masked_logprobs(folder, TOKENS))
    assert model.shape.context == 256


@pytest.mark.parametrize("family", ["smollm3", "gemma3_text", "phi3"])
@pytest.mark.parametrize("policy", ["sink:first=3,window=9", "keydiff:budget=20", "fade:budget=20"])
def test_layers_that_rotate_differently_evict_alike_on_both_backends(family, policy):
    assert_close(*(logprobs(tiny(family, backend), TOKENS[:50], policy) for backend in BACKENDS))


@pytest.mark.parametrize("fault", ["too old", "too small"])
def test_a_gpu_that_cannot_run_the_model_gives_way_to_the_cpu(fault, monkeypatch, caplog):
    """torch's CPU build stands in for the GPU that is too old, since it fails in the same call."""
    folder, build = checkpoint(), load._build
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def build_on_the_cpu_only(source, weights, kv, device, *rest):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return build(source, weights, kv, device, *rest)

    if fault == "too small":
        monkeypatch.setattr(load, "choose_device", lambda device: torch.device("cuda"))
        monkeypatch.setattr(load, "_build", build_on_the_cpu_only)
    assert load_model(folder).backend.name == "cpu" and "so the CPU does" in caplog.text
    with pytest.raises(ModelError, match="use --device cpu"):
        load_model(folder, device="cuda")
