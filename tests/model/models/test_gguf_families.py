"""GGUF files of the families with experts, fixed state or other unusual layers, against transformers."""

import re

import gguf
import numpy as np
import pytest
import torch

from gguf_files import write_gguf
from kvkeep.backends.matrices import Quantised, as_floats
from kvkeep.errors import ModelError
from kvkeep.models.gguf import opening
from kvkeep.models.load import load_model, open_model_files
from oracles import masked_logprobs
from tiny import NEWER_FAMILIES, checkpoint, logprobs, make_checkpoint, random_tokens

TOKENS = random_tokens(60)
AS_IN_GGUF = {"gpt_oss": {"swiglu_limit": 7.0}, "qwen3_moe": {"mlp_only_layers": None}}  # GGUF has no keys for these
QKV = {f"attn_qkv.{suffix}": [f"attn_{name}.{suffix}" for name in "qkv"] for suffix in ("weight", "bias")}
GATE_UP = {"ffn_gate_up_exps.weight": ["ffn_gate_exps.weight", "ffn_up_exps.weight"]}
DELTA_NET = {
    "attn_qkv_gate.weight": ["attn_qkv.weight", "attn_gate.weight"],
    "ssm_beta_alpha.weight": ["ssm_beta.weight", "ssm_alpha.weight"],
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Gives a function that writes a family's checkpoint as a GGUF file, and returns the folder and the file."""
    monkeypatch.setattr(opening, "user_cache_path", lambda name: tmp_path / "cache")

    def write(family, sizes=None, **options):
        folder = checkpoint(family, **AS_IN_GGUF.get(family, {}) | (sizes or {}))
        return folder, write_gguf(folder, tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf", **options)

    return write


def assert_agrees(folder, file):
    found = logprobs(load_model(file, device="cpu"), TOKENS, "full")
    assert (found - masked_logprobs(folder, TOKENS)).abs().max() < 1e-4


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_each_family_agrees_with_transformers(family, write):
    folder, file = write(family)
    assert_agrees(folder, file)
    assert open_model_files(file).shares_key() == open_model_files(folder).shares_key()


@pytest.mark.parametrize(
    ("family", "joined"),
    [("qwen3_5", DELTA_NET | QKV), ("qwen3_5_moe", GATE_UP), ("gemma4", QKV), ("gpt_oss", QKV), ("lfm2", QKV)],
)
def test_matrices_that_a_converter_has_joined_give_the_same_model(family, joined, write):
    folder, file = write(family, joined=joined)
    assert any(each.name.endswith(tuple(joined)) for each in gguf.GGUFReader(file).tensors)
    assert_agrees(folder, file)


def test_qwen_3_5_may_give_its_layers_as_a_period_and_have_a_layer_that_drafts(write):
    keys = {"attention.recurrent_layers": None, "full_attention_interval": 2, "block_count": 5}
    keys |= {"nextn_predict_layers": 1, "attention.head_count_kv": [0, 2, 0, 2, 2]}
    drafting = {"blk.4.attn_q.weight": [1.0], "blk.4.nextn.eh_proj.weight": [1.0]}
    assert_agrees(*write("qwen3_5", metadata={f"qwen35.{key}": each for key, each in keys.items()}, tensors=drafting))


def test_gemma_4_may_have_unused_keys_and_values_and_parts_for_other_media(write):
    unused = {f"blk.{layer}.attn_{name}.weight": [1.0] for layer in (4, 5) for name in ("k", "v", "k_norm")}
    media = {"v.blk.9.attn_q.weight": [1.0], "a.blk.9.attn_q.weight": [1.0], "mm.a.fc.weight": [1.0]}
    keys = {"gemma4.audio.block_count": 12, "gemma4.vision.block_count": 16, "gemma4.attention.head_count_kv": 2}
    assert_agrees(*write("gemma4", metadata=keys, tensors=unused | media))


@pytest.mark.parametrize(
    ("family", "rope", "keys"),
    [
        ("gpt_oss", {"truncate": True}, {"gpt-oss.rope.scaling.yarn_truncate": True}),
        ("ministral3", {"mscale_all_dim": 0.5}, {}),
        ("ministral3", {"mscale_all_dim": 0.0}, {}),
        ("ministral3", {"rope_type": "default"}, {}),
    ],
)
def test_rotary_settings_agree_with_transformers(family, rope, keys, write, tmp_path):
    rope = NEWER_FAMILIES[family]["rope_parameters"] | rope
    folder = make_checkpoint(tmp_path, family, **AS_IN_GGUF.get(family, {}), rope_parameters=rope)
    assert_agrees(folder, write_gguf(folder, tmp_path / "model.gguf", metadata=keys))


@pytest.mark.parametrize(
    ("family", "sizes", "stored", "name"),
    [
        ("gpt_oss", {}, "blk.1.ffn_down_exps.weight", "layers.1.mlp.experts.down_proj"),
        ("gemma4", {"hidden_size_per_layer_input": 16}, "per_layer_token_embd.weight", "embed_tokens_per_layer.weight"),
    ],
)
def test_experts_and_large_tables_stay_quantised(family, sizes, stored, name, write):
    _, file = write(family, sizes, kind_of=lambda name: "Q4_0" if name == stored else "F32")
    matrix = open_model_files(file).tensors.matrix(name)
    (tensor,) = [each for each in gguf.GGUFReader(file).tensors if each.name == stored]
    exact = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)).flatten(0, -2)
    assert isinstance(matrix, Quantised) and torch.equal(as_floats(matrix, torch.float32), exact)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_moe", "qwen3moe.expert_count", 4),
        ("qwen3_moe", "qwen3moe.expert_used_count", 6),
        ("qwen3_moe", "qwen3moe.expert_weights_scale", 2.5),
        ("qwen3_moe", "qwen3moe.expert_weights_norm", False),
        ("qwen3_moe", "qwen3moe.expert_group_count", 2),
        ("qwen3_5", "qwen35.attention.recurrent_layers", [True]),
        ("qwen3_5", "qwen35.ssm.v_head_reordered", False),
        ("qwen3_5", "qwen35.ssm.inner_size", 161),
        ("lfm2", "lfm2.attention.sliding_window", 8),
        ("lfm2", "lfm2.attention.causal", False),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1),
        ("gemma4", "gemma4.attention.shared_kv_layers", 5),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True] * 6),
        ("gemma4", "gemma4.rope.dimension_count_swa", 8),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 7.0),
        ("ministral3", "mistral3.attention.temperature_length", 7),
    ],
)
def test_a_key_that_does_not_fit_the_family_is_refused_by_name(family, key, value, write):
    with pytest.raises(ModelError, match=re.escape(key)):
        load_model(write(family, metadata={key: value})[1], device="cpu")


@pytest.mark.parametrize(
    ("family", "name", "values"),
    [
        ("gemma4", "rope_freqs.weight", [2.0] * 16),
        ("qwen3_moe", "blk.0.ffn_down_exps.scale", [2.0] * 5),
        ("qwen3_5", "blk.0.ssm_a", [1.0] * 4),
        ("qwen3_5", "blk.0.ssm_beta_alpha.weight", np.ones((7, 48))),
        ("lfm2", "dense_2.weight", np.ones((4, 48))),
    ],
)
def test_a_tensor_that_does_not_fit_the_family_is_refused_by_name(family, name, values, write):
    with pytest.raises(ModelError, match=re.escape(name)):
        load_model(write(family, tensors={name: values})[1], device="cpu")


@pytest.mark.parametrize(("family", "name"), [("qwen3_5", "ssm_conv1d"), ("lfm2", "shortconv.conv")])
def test_a_convolution_of_the_wrong_shape_is_refused(family, name, write):
    with pytest.raises(ModelError, match="convolution has shape"):
        load_model(write(family, tensors={f"blk.0.{name}.weight": [1.0]})[1], device="cpu")
