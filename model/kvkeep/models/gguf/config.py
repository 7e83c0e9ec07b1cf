"""Turns a GGUF file's keys into the parts of a config.json that the families have in common.

The config is part of the model's fingerprint. A setting at its default is therefore left out where it can be, so that
supporting one more key does not make stored snapshots stale.
"""

import math
from typing import Any

from kvkeep.errors import ModelError
from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.tensors import GgufTensors

HEADS, KV_HEADS = "attention.head_count", "attention.head_count_kv"


def common_config(keys: Keys, tensors: GgufTensors, kv_heads: int | None = None) -> dict[str, Any]:
    """Return the sizes and the rotary settings. A family whose layers differ in KV heads gives `kv_heads` itself."""
    context, width = keys.length("context_length"), keys.size("embedding_length")
    heads = keys.only_size(HEADS, keys.sizes(HEADS))
    vocabulary, stored_width = tensors.matrix("embed_tokens.weight").shape
    if width != stored_width:
        raise keys.invalid("embedding_length", width, f"{stored_width}, as in its tensors")
    head_dim = keys.size("attention.key_length", width // heads or None)
    if (rotated := keys.size("rope.dimension_count", head_dim, most=head_dim)) % 2:
        raise keys.invalid("rope.dimension_count", rotated, "even")
    if (base := keys.number("rope.freq_base", 10000.0)) <= 1:
        raise keys.invalid("rope.freq_base", base, "above 1")
    return {
        "num_hidden_layers": keys.layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or keys.only_size(KV_HEADS, keys.sizes(KV_HEADS, heads)),
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "rope_theta": base,
        "partial_rotary_factor": rotated / head_dim,
        "rope_scaling": _rotary_scaling(keys, tensors, context),
    }


def expert_counts(keys: Keys, tensors: GgufTensors, router: str) -> tuple[int, int]:
    """Return the number of experts, and how many a token uses. `router` is a router's name within its layer."""
    rows = tensors.matrix(f"layers.{keys.layers - 1}.{router}.weight").shape[0]
    return keys.size("expert_count", least=rows, most=rows), keys.size("expert_used_count", most=rows)


def _rotary_scaling(keys: Keys, tensors: GgufTensors, context: int) -> dict[str, Any]:
    original = keys.length("rope.scaling.original_context_length", 0, least=0)
    trained = {"original_max_position_embeddings": original or context}
    kind = keys.choice("rope.scaling.type", "linear", ("none", "linear", "yarn", "longrope"))
    if kind == "none" or keys.unused.get("rope.scaling.factor") == 0:
        keys.ignore("rope.scaling.factor")
    # Llama 3's scaling is in rope_freqs, worked out to a divisor for each frequency as LongRoPE has it.
    if divisors := [name for name in ("rope_freqs.weight", "rope_factors_short.weight") if name in tensors]:
        if len(divisors) > 1:
            raise ModelError(f"it has both {' and '.join(divisors)}, which is not supported; use another GGUF file")
        factors, gain = tensors[divisors[0]].tolist(), keys.number("rope.scaling.attn_factor", 1.0)
        scaling = {"rope_type": "longrope", "short_factor": factors, "attention_factor": gain}
        return scaling if "rope_freqs.weight" in tensors else trained | scaling
    if "rope.scaling.factor" not in keys:
        return {}
    factor = keys.number("rope.scaling.factor")
    return trained | {"rope_type": kind, "factor": factor} | (_yarn_settings(keys, factor) if kind == "yarn" else {})


def _yarn_settings(keys: Keys, factor: float) -> dict[str, Any]:
    usual = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
    given = {name: keys.number(f"rope.scaling.yarn_{name}", usual[name]) for name in ("beta_fast", "beta_slow")}
    given["truncate"] = keys.choice("rope.scaling.yarn_truncate", True, (True, False))
    settings = {name: value for name, value in given.items() if value != usual[name]}
    # llama.cpp's converter stores either of two settings under one key. A config's `attention_factor` replaces the
    # usual gain, and is above 1 as that is. Its `attn_factor` is 1 or less, and transformers and llama.cpp ignore it.
    usual_gain = 1 + 0.1 * math.log(max(factor, 1))
    stored_gain = keys.number("rope.scaling.yarn_attn_factor", 1.0, may_be_zero=True)
    gain = (stored_gain if stored_gain > 1 else usual_gain) * keys.number("rope.scaling.attn_factor", 1.0)
    return settings if math.isclose(gain, usual_gain, rel_tol=1e-6) else settings | {"attention_factor": gain}
