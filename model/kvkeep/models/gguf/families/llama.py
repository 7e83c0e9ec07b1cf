"""Llama, and the families that differ from it in details: Qwen2, Qwen3, SmolLM3, Phi-3 and Ministral 3."""

from functools import partial
from typing import Any

from kvkeep.errors import ModelError
from kvkeep.models.gguf.architecture import Architecture
from kvkeep.models.gguf.config import common_config, expert_counts
from kvkeep.models.gguf.keys import Keys, periodic
from kvkeep.models.gguf.naming import Naming, expert_names
from kvkeep.models.gguf.tensors import GgufTensors

SMOLLM3_PERIOD = 4  # every fourth layer has no rotary positions


def llama_config(keys: Keys, tensors: GgufTensors, pairs_are_adjacent: bool = False) -> dict[str, Any]:
    if keys.size("expert_count", 0, least=0):
        architecture = keys.metadata["general.architecture"]
        raise ModelError(f"it is a mixture of experts, which is not supported in the architecture {architecture!r}")
    keys.ignore("expert_")
    return common_config(keys, tensors) | {
        "sliding_window": keys.length("attention.sliding_window", 0, least=0) or None,
        "rotary_pairs_are_adjacent": pairs_are_adjacent,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0, may_be_zero=True) or None,
    }


def _smollm3_config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    config = llama_config(keys, tensors, pairs_are_adjacent=True)
    rotates = keys.flags("attention.rope_pattern", SMOLLM3_PERIOD)
    return config if rotates == periodic(SMOLLM3_PERIOD, keys.layers) else config | {"no_rope_layers": rotates}


def _ministral3_config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    """Mistral Small 3 has this architecture too, without YaRN and without the scale on queries."""
    original_context = keys.unused.get("rope.scaling.original_context_length")
    config = llama_config(keys, tensors, pairs_are_adjacent=True)
    scaling = config["rope_scaling"]
    scaling.setdefault("original_max_position_embeddings", original_context or config["max_position_embeddings"])
    scaling["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0.0, may_be_zero=True)
    # With an explicit gain, this key stays unused and is refused.
    if "attention_factor" not in scaling:
        scaling["mscale"] = 1.0  # the file does not have it, and llama.cpp assumes the same
        scaling["mscale_all_dim"] = keys.number("rope.scaling.yarn_log_multiplier", 0.0, may_be_zero=True)
    return config


def _qwen3_experts_config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    experts, used = expert_counts(keys, tensors, "mlp.gate")
    return common_config(keys, tensors) | {"num_experts": experts, "num_experts_per_tok": used, "norm_topk_prob": True}


ARCHITECTURES = {
    "llama": Architecture("llama", partial(llama_config, pairs_are_adjacent=True)),
    "qwen2": Architecture("qwen2", llama_config),
    "qwen3": Architecture("qwen3", llama_config),
    "qwen3moe": Architecture(
        "qwen3_moe", _qwen3_experts_config, Naming({"ffn_gate_inp": "mlp.gate", **expert_names("mlp.experts")})
    ),
    "smollm3": Architecture("smollm3", _smollm3_config),
    "phi3": Architecture("phi3", llama_config, Naming({"ffn_up": "mlp.gate_up_proj"})),
    "mistral3": Architecture("ministral3", _ministral3_config),
}
