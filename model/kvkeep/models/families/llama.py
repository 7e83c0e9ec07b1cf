"""Llama, and the families that differ from it in details: Mistral, Ministral 3, Qwen2, Qwen3, SmolLM3 and Phi-3."""

from dataclasses import replace
from typing import Any

import numpy as np

from kvkeep.backends.shape import Rotary
from kvkeep.models.blocks import Block, Weights
from kvkeep.models.families.parts import Parts
from kvkeep.models.layer_kinds import FULL, SLIDING, Heads, Layout, layer_types
from kvkeep.models.rotary import rotary_parameters
from kvkeep.models.tensors import TensorSource


def read_llama(config: dict[str, Any], tensors: TensorSource) -> Weights:
    parts = Parts(config, tensors, llama_layout(config), has_head_norms=config["model_type"] == "qwen3")
    rope, growth = rotary_parameters(config), {}
    if beta := rope.get("llama_4_scaling_beta"):  # Ministral 3 scales its queries up as a text grows
        growth = {"growth": beta, "growth_period": max(1, rope["original_max_position_embeddings"])}

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        attention = parts.attention(layer, parts.norm(f"{at}.input_layernorm"), **growth)
        return attention, parts.mlp(f"{at}.mlp", parts.norm(f"{at}.post_attention_layernorm"))

    return parts.weights(block)


def llama_layout(config: dict[str, Any]) -> Layout:
    full, layers = Heads.of(config), []
    unrotated = replace(full, rotary=Rotary(np.zeros(full.head_dim // 2)), scale=full.head_dim**-0.5)
    for layer in range(config["num_hidden_layers"]):
        heads = full if _is_rotated(config, layer) else unrotated
        layers.append(replace(heads, window=config.get("sliding_window")) if _slides(config, layer) else heads)
    return Layout(config, layers)


def _slides(config: dict[str, Any], layer: int) -> bool:
    family = config["model_type"]
    if family in ("mistral", "ministral3", "phi3"):
        return True
    if not config.get("use_sliding_window"):
        return False
    if config.get("layer_types"):
        return layer_types(config, (FULL, SLIDING))[layer] == SLIDING
    if family == "smollm3":
        return not _is_rotated(config, layer)
    return family == "qwen3_moe" or layer >= config.get("max_window_layers", 28)


def _is_rotated(config: dict[str, Any], layer: int) -> bool:
    if config["model_type"] != "smollm3":
        return True
    if listed := config.get("no_rope_layers"):
        return bool(listed[layer])  # despite its name, 1 means that the layer is rotated
    return (layer + 1) % config.get("no_rope_layer_interval", 4) != 0
