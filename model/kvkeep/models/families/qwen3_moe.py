"""Qwen3 with experts."""

from typing import Any

from kvkeep.backends.layers import Routing
from kvkeep.models.blocks import Block, Experts, Weights
from kvkeep.models.families.llama import llama_layout
from kvkeep.models.families.parts import Parts
from kvkeep.models.tensors import TensorSource


def read_qwen3_moe(config: dict[str, Any], tensors: TensorSource) -> Weights:
    parts = Parts(config, tensors, llama_layout(config))
    routing = Routing(config["num_experts_per_tok"], is_normalised=config.get("norm_topk_prob", False))
    count = config.get("num_local_experts") or config["num_experts"]

    def block(layer: int) -> Block:
        at, norm = f"layers.{layer}.mlp", parts.norm(f"layers.{layer}.post_attention_layernorm")
        attention = parts.attention(layer, parts.norm(f"layers.{layer}.input_layernorm"))
        if f"{at}.gate.weight" not in tensors:  # a config may list layers without experts
            return attention, parts.mlp(at, norm)
        mlps = parts.expert_mlps(f"{at}.experts", count, norm)
        return attention, Experts(parts.linear(f"{at}.gate", norm), routing, mlps)

    return parts.weights(block)
