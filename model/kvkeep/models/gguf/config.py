"""Turns a GGUF file's metadata into the config.json of the same model."""

import math
from typing import Any

from kvkeep.errors import ModelError
from kvkeep.models.gguf.keys import architecture_keys, refuse_unused
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.layer_kinds import FULL, SLIDING

FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "phi3")} | {"gemma3": "gemma3_text"}
GEMMA_1B_LAYERS, GEMMA_4B_LAYERS, GEMMA_12B_LAYERS = 26, 34, 48
GEMMA_27B_LAYERS = 62  # it alone scales its queries by another number than its head size, and the file does not say so


def family_of(metadata: dict[str, Any]) -> str:
    name = metadata.get("general.architecture")
    if name not in FAMILIES:
        raise ModelError(f"its architecture {name!r} is not supported; these are: {', '.join(FAMILIES)}")
    if metadata.get(f"{name}.expert_count"):
        raise ModelError("it is a mixture of experts, which is not supported")
    return FAMILIES[name]


def as_config(metadata: dict[str, Any], tensors: GgufTensors) -> dict[str, Any]:
    """Convert GGUF's keys to a config. Each is taken out of `own` as it is used, and what remains is refused.

    The config is part of the model's fingerprint. A setting at its default is therefore left out where it can be, so
    that supporting one more key does not make stored snapshots stale.
    """
    family, own = family_of(metadata), architecture_keys(metadata)
    if family == "gemma3_text" and ("gemma3.rope.local.freq_base" in metadata or "rope.freq_base" not in own):
        _repair_ollamas_gemma(own)
    layers, context = own.pop("block_count"), own.pop("context_length")
    heads, width = own.pop("attention.head_count"), own.pop("embedding_length")
    head_dim = own.pop("attention.key_length", width // heads)
    config = {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": own.pop("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": tensors.matrix("embed_tokens.weight").shape[0],
        "max_position_embeddings": context,
        "rms_norm_eps": own.pop("attention.layer_norm_rms_epsilon"),
        "sliding_window": own.pop("attention.sliding_window", None) or None,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "rope_theta": own.pop("rope.freq_base", 10000.0),
        "partial_rotary_factor": own.pop("rope.dimension_count", head_dim) / head_dim,
        "rope_scaling": _rotary_scaling(own, tensors, context),
        "rotary_pairs_are_adjacent": family in ("llama", "smollm3"),
        "final_logit_softcapping": own.pop("final_logit_softcapping", None),
    }
    if family == "gemma3_text":
        config["hidden_activation"] = "gelu_pytorch_tanh"
        config["rope_local_base_freq"] = own.pop("rope.freq_base_swa", 10000.0)
        config["query_pre_attn_scalar"] = width // heads if layers == GEMMA_27B_LAYERS else head_dim
        if slides := _unusual_pattern(own, "attention.sliding_window_pattern", layers, usual_period=6):
            config["layer_types"] = [SLIDING if each else FULL for each in slides]
    if family == "smollm3" and (rotates := _unusual_pattern(own, "attention.rope_pattern", layers, usual_period=4)):
        config["no_rope_layers"] = rotates
    refuse_unused(metadata, own)
    return config


def _repair_ollamas_gemma(own: dict[str, Any]) -> None:
    """Make the corrections that Ollama makes when it runs its own Gemma 3 files, whose metadata is incomplete."""
    own.setdefault("rope.freq_base", 1e6)
    own.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    if own["block_count"] == GEMMA_1B_LAYERS:
        own.pop("final_logit_softcapping", None)  # the file has Gemma 2's, and the model has none
    if own["block_count"] in (GEMMA_4B_LAYERS, GEMMA_12B_LAYERS, GEMMA_27B_LAYERS):
        own.setdefault("rope.scaling.factor", 8.0)


def _unusual_pattern(own: dict[str, Any], key: str, layers: int, usual_period: int) -> list[bool] | None:
    """Return a flag for each layer, or None if they are the family's usual ones.

    The key holds either the flags or a period, in which only the last layer's flag is off.
    """

    def repeated(period: int) -> list[bool]:
        return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]

    if (given := own.pop(key, None)) is None:
        return None
    flags = given if isinstance(given, list) else repeated(given)
    if len(flags) != layers:
        raise ModelError(f"its {key} has {len(flags)} values for {layers} layers; download it again")
    return None if flags == repeated(usual_period) else flags


def _rotary_scaling(own: dict[str, Any], tensors: GgufTensors, context: int) -> dict[str, Any]:
    trained = {"original_max_position_embeddings": own.pop("rope.scaling.original_context_length", None) or context}
    kind = own.pop("rope.scaling.type", "linear")
    if kind == "none" or not own.get("rope.scaling.factor"):
        own.pop("rope.scaling.factor", None)
    # Llama 3's scaling is in rope_freqs, worked out to a divisor for each frequency as LongRoPE has it.
    if divisors := [name for name in ("rope_freqs.weight", "rope_factors_short.weight") if name in tensors]:
        if len(divisors) > 1:
            raise ModelError(f"it has both {' and '.join(divisors)}, which is not supported; use another GGUF file")
        factors, gain = tensors[divisors[0]].tolist(), own.pop("rope.scaling.attn_factor", 1.0)
        scaling = {"rope_type": "longrope", "short_factor": factors, "attention_factor": gain}
        return scaling if "rope_freqs.weight" in tensors else trained | scaling
    if "rope.scaling.factor" not in own:
        return {}
    factor = own.pop("rope.scaling.factor")
    return trained | {"rope_type": kind, "factor": factor} | (_yarn_settings(own, factor) if kind == "yarn" else {})


def _yarn_settings(own: dict[str, Any], factor: float) -> dict[str, Any]:
    usual = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
    given = {name: own.pop(f"rope.scaling.yarn_{name}", default) for name, default in usual.items()}
    settings = {name: value for name, value in given.items() if value != usual[name]}
    # llama.cpp's converter stores either of two settings under one key. A config's `attention_factor` replaces the
    # usual gain, and is above 1 as that is. Its `attn_factor` is 1 or less, and transformers and llama.cpp ignore it.
    usual_gain, stored_gain = 1 + 0.1 * math.log(max(factor, 1)), own.pop("rope.scaling.yarn_attn_factor", 1.0)
    gain = (stored_gain if stored_gain > 1 else usual_gain) * own.pop("rope.scaling.attn_factor", 1.0)
    return settings if math.isclose(gain, usual_gain, rel_tol=1e-6) else settings | {"attention_factor": gain}
