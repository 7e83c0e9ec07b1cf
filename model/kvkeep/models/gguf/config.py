"""Turns a GGUF file's metadata into the config.json of the same model."""

from typing import Any

from kvkeep.errors import ModelError
from kvkeep.models.gguf.tensors import GgufTensors

FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "phi3")} | {"gemma3": "gemma3_text"}
GEMMA_27B_LAYERS = 62  # it alone scales its queries by another number than its head size, and the file does not say so


def family_of(metadata: dict[str, Any]) -> str:
    name = metadata.get("general.architecture")
    if name not in FAMILIES:
        raise ModelError(f"its architecture {name!r} is not supported; these are: {', '.join(FAMILIES)}")
    if metadata.get(f"{name}.expert_count"):
        raise ModelError("it is a mixture of experts, which is not supported")
    return FAMILIES[name]


def as_config(metadata: dict[str, Any], tensors: GgufTensors) -> dict[str, Any]:
    family, prefix = family_of(metadata), f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    heads, width = own["attention.head_count"], own["embedding_length"]
    head_dim = own.get("attention.key_length", width // heads)
    config = {
        "model_type": family,
        "num_hidden_layers": own["block_count"],
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "vocab_size": tensors.matrix("embed_tokens.weight").shape[0],
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "sliding_window": own.get("attention.sliding_window") or None,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "rope_theta": own.get("rope.freq_base", 10000.0),
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "rope_scaling": _rotary_scaling(own, tensors),
        "rotary_pairs_are_adjacent": family in ("llama", "smollm3"),
        "final_logit_softcapping": own.get("final_logit_softcapping"),
    }
    if family == "gemma3_text":
        config["hidden_activation"], config["rope_local_base_freq"] = (
            "gelu_pytorch_tanh",
            own.get("rope.freq_base_swa", 10000.0),
        )
        config["query_pre_attn_scalar"] = width // heads if own["block_count"] == GEMMA_27B_LAYERS else head_dim
    return config


def _rotary_scaling(own: dict[str, Any], tensors: GgufTensors) -> dict[str, Any]:
    trained = {
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length") or own["context_length"]
    }
    if "rope_factors_short.weight" in tensors:
        factors, gain = tensors["rope_factors_short.weight"].tolist(), own.get("rope.scaling.attn_factor", 1.0)
        return trained | {"rope_type": "longrope", "short_factor": factors, "attention_factor": gain}
    if (
        "rope_freqs.weight" in tensors
    ):  # Llama 3's scaling, worked out to a divisor for each frequency as LongRoPE has it
        return {"rope_type": "longrope", "short_factor": tensors["rope_freqs.weight"].tolist(), "attention_factor": 1.0}
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor")
    return trained | {"rope_type": kind, "factor": factor} if factor and kind != "none" else {}
