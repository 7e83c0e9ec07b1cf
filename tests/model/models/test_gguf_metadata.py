"""A GGUF file's metadata: each key is used as transformers uses the original setting, or is harmless, or is refused."""

import hashlib
import math
import re

import pytest

from gguf_files import write_gguf
from kvkeep.errors import ModelError
from kvkeep.models.gguf import opening
from kvkeep.models.load import load_model
from kvkeep.session.fields import SamplingFields
from oracles import masked_logprobs
from tiny import checkpoint, logprobs, make_checkpoint, random_tokens

TOKENS = random_tokens(60)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a function that loads a checkpoint as a GGUF file, with these changes to its metadata."""
    monkeypatch.setattr(opening, "user_cache_path", lambda name: tmp_path / "cache")

    def load(folder, metadata, tensors=None):
        path = tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf"
        return load_model(write_gguf(folder, path, metadata=metadata, tensors=tensors), device="cpu")

    return load


def under(prefix, keys):
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def assert_agrees(model, folder):
    assert (logprobs(model, TOKENS, "full") - masked_logprobs(folder, TOKENS)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, {}),
        ({"beta_fast": 4.0, "beta_slow": 0.25}, {"yarn_beta_fast": 4.0, "yarn_beta_slow": 0.25}),
        ({"beta_fast": 4.0, "beta_slow": 0.25}, {"beta_fast": 4.0, "beta_slow": 0.25, "extrapolation_factor": 1.0}),
        ({"truncate": False}, {"yarn_truncate": False}),
        ({"attention_factor": 1.3}, {"yarn_attn_factor": 1.3}),
        ({"attn_factor": 0.878}, {"yarn_attn_factor": 0.878}),
        ({"attention_factor": 0.5 * 1.13862944}, {"attn_factor": 0.5}),  # llama.cpp multiplies the usual gain by it
    ],
)
def test_yarns_settings_agree_with_transformers(settings, keys, load, tmp_path):
    folder = make_checkpoint(tmp_path, rope_parameters=YARN | settings)
    assert_agrees(load(folder, under("llama.rope.scaling", keys)), folder)


def test_linear_scaling_under_its_early_name(load, tmp_path):
    folder = make_checkpoint(tmp_path, rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0})
    keys = {"scaling.type": None, "scaling.factor": None, "scale_linear": 4.0}
    assert_agrees(load(folder, under("llama.rope", keys)), folder)


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("gemma3_text", {"sliding_window_pattern": 3}, {"gemma3.attention.sliding_window_pattern": 3}),
        ("gemma3_text", {"sliding_window_pattern": 2}, {"gemma3.attention.sliding_window_pattern": [True, False] * 3}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 1]}, {"smollm3.attention.rope_pattern": [False, True] * 2}),
    ],
)
def test_patterns_of_layers_agree_with_transformers(family, settings, keys, load, tmp_path):
    folder = make_checkpoint(tmp_path, family, **settings)
    assert_agrees(load(folder, keys), folder)


def test_ollamas_gemma_1b_has_its_own_rotary_keys_and_a_softcap_that_does_not_apply(load, tmp_path):
    bases = {"rope_theta": 5e4, "rope_local_base_freq": 300.0}
    folder = make_checkpoint(tmp_path, "gemma3_text", num_hidden_layers=26, rope_scaling=None, **bases)
    keys = {"rope.freq_base": None, "rope.global.freq_base": 5e4, "rope.local.freq_base": 300.0}
    assert_agrees(load(folder, under("gemma3", keys | {"final_logit_softcapping": 30.0})), folder)


def test_ollamas_gemma_4b_has_a_vision_tower_and_leaves_out_its_rotary_settings(load):
    folder = checkpoint("gemma3_text", num_hidden_layers=34)
    absent = ["rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"]
    keys = dict.fromkeys(absent) | {"vision.block_count": 27, "mm.tokens_per_image": 256}
    tower = {"v.blk.40.attn_q.weight": [1.0], "mm.mm_soft_emb_norm.weight": [1.0]}
    assert_agrees(load(folder, under("gemma3", keys), tower), folder)


def test_what_converters_ordinarily_write_changes_nothing(load, tmp_path):
    folder = make_checkpoint(tmp_path, "smollm3", rope_parameters=YARN)
    keys = {
        "vocab_size": 259,
        "feed_forward_length": 80,
        "expert_count": 0,
        "expert_used_count": 0,
        "pooling_type": 0,
        **under("attention", {"value_length": 12, "head_dim": 12, "causal": True, "layer_norm_epsilon": 1e-5}),
        "attention.rope_pattern": [True, True, True, False],
        **under("rope.scaling", {"finetuned": True, "yarn_beta_fast": 32.0, "yarn_attn_factor": 1.13862944}),
    }
    assert load(folder, under("smollm3", keys)).fingerprint == load(folder, {}).fingerprint


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "llama.novel", 0),
        ("llama", "llama.attention.causal", False),
        ("llama", "llama.attention.scale", 0.5),
        ("llama", "llama.attention.sliding_window_pattern", 2),
        ("llama", "llama.rope.scaling.attn_factor", 1.5),
        ("llama", "llama.rope.scaling.yarn_ext_factor", 0.5),
        ("llama", "llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("llama", "prism.hadamard.version", 1),
        ("phi3", "phi3.rope.scaling.factor", 2.0),  # on top of LongRoPE
    ],
)
def test_a_key_that_would_go_unused_is_refused_by_name(family, key, value, load):
    with pytest.raises(ModelError, match=f"sets {re.escape(key)}, which is not supported"):
        load(checkpoint(family), {key: value})


def test_a_pattern_of_the_wrong_length_or_two_kinds_of_divisors_are_refused(load):
    with pytest.raises(ModelError, match=r"rope_pattern is \[True\], and must be a list of 4 flags"):
        load(checkpoint("smollm3"), {"smollm3.attention.rope_pattern": [True]})
    with pytest.raises(ModelError, match=r"both rope_freqs\.weight and rope_factors_short"):
        load(checkpoint("phi3"), {}, {"rope_freqs.weight": [1.0] * 3})


def test_metadata_that_was_cached_in_the_first_format_is_not_used(load):
    folder = load(checkpoint(), {}).folder
    path = folder.parents[2] / "0.gguf"
    versions = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)]
    old = folder.rename(folder.with_name(hashlib.sha256(repr((1, versions)).encode()).hexdigest()[:32]))
    assert load_model(str(path), device="cpu").folder != old


def test_the_makers_sampling_settings_are_the_defaults(load):
    keys = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 0}
    settings = load(checkpoint(), under("general.sampling", keys)).generation_config
    assert settings == {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    sampling = SamplingFields(top_k=3).sampling(settings)
    assert (sampling.temperature, sampling.top_k) == (0.6, 3)
    without_penalty = under("general.sampling", {"temp": 0.0, "penalty_repeat": 1.1, "penalty_last_n": 0})
    assert load(checkpoint(), without_penalty).generation_config == {"temperature": 0.0}


def test_the_tokens_that_the_makers_suppress_are_read(load):
    assert load(checkpoint(), {"tokenizer.ggml.suppress_tokens": [7, 200, 9999]}).suppressed_tokens == (7, 200)
    with pytest.raises(ModelError, match="suppress_tokens is not a list"):
        load(checkpoint(), {"tokenizer.ggml.suppress_tokens": ["7"]})


def test_heads_that_are_listed_for_each_layer_load_as_one_number_does(load):
    lists = under("llama.attention", {"head_count": [4, 4], "head_count_kv": [2, 2]})
    assert load(checkpoint(), lists).fingerprint == load(checkpoint(), {}).fingerprint


def test_layers_that_only_draft_tokens_are_left_out(load):
    keys = under("llama", {"block_count": 3, "nextn_predict_layers": 1, "attention.head_count_kv": [2, 2, 1]})
    drafting = {"blk.2.attn_q.weight": [1.0], "blk.2.nextn.eh_proj.weight": [1.0]}
    assert load(checkpoint(), keys, drafting).fingerprint == load(checkpoint(), {}).fingerprint


NEVER_VALID = [-1, "2", math.nan, math.inf, [1.5], True]


@pytest.mark.parametrize(
    ("key", "more"),
    [
        ("block_count", [0, 3, 60_000, 10**9, 2.0]),
        ("nextn_predict_layers", [2]),
        ("context_length", [0, 2.5, 10**9]),
        ("embedding_length", [0, 64, 10**9]),
        ("attention.head_count", [0, 10**9, [4], [4, 0]]),
        ("attention.head_count_kv", [0, 10**9, [2] * 3, [0, 0]]),
        ("attention.key_length", [0, 10**9]),
        ("attention.layer_norm_rms_epsilon", [0.0]),
        ("attention.sliding_window", [2.5]),
        ("rope.freq_base", [0.0, 1.0]),
        ("rope.dimension_count", [0, 3, 14]),
        ("rope.scaling.factor", []),
        ("rope.scaling.type", []),
    ],
)
def test_a_value_that_makes_no_sense_is_refused_by_its_key(key, more, load):
    for value in [*NEVER_VALID, *more]:
        with pytest.raises(ModelError, match=f"{key} is .*download it again"):
            load(checkpoint(), {f"llama.{key}": value})


def test_a_missing_key_is_named(load):
    with pytest.raises(ModelError, match=r"lacks llama\.attention\.head_count;"):
        load(checkpoint(), {"llama.attention.head_count": None})
