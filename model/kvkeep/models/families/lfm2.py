"""LFM2 and LFM2.5: gated short convolutions with some attention layers, and perhaps experts."""

from typing import Any

import torch

from kvkeep.backends.layers import Convolution, Norm, Routing
from kvkeep.models.blocks import Block, Branch, Experts, GatedConvolution, Weights
from kvkeep.models.families.parts import Parts
from kvkeep.models.layer_kinds import FULL, Heads, Layout, layer_types
from kvkeep.models.tensors import TensorSource, optional

CONVOLUTION = "conv"
MLP_NAMES = "w1", "w3", "w2"


def read_lfm2(config: dict[str, Any], tensors: TensorSource) -> Weights:
    config = {"rope_theta": 1e6, "tie_word_embeddings": config.get("tie_embedding", True)} | config
    config["rms_norm_eps"] = config.get("norm_eps", config.get("rms_norm_eps", 1e-5))
    layers = range(config["num_hidden_layers"])
    listed = [FULL if layer in (config.get("full_attn_idxs") or layers) else CONVOLUTION for layer in layers]
    kinds, heads = layer_types(config, (CONVOLUTION, FULL), listed), Heads.of(config)
    parts = Parts(config, tensors, Layout(config, [heads if kind == FULL else None for kind in kinds]))

    def block(layer: int) -> Block:
        at, norm = f"layers.{layer}", parts.norm(f"layers.{layer}.operator_norm")
        feed_forward = _feed_forward(parts, f"{at}.feed_forward", parts.norm(f"{at}.ffn_norm"))
        if kinds[layer] == FULL:
            return parts.attention(layer, norm, names=("q_layernorm", "k_layernorm", "out_proj")), feed_forward
        convolution = Convolution(
            torch.atleast_2d(tensors[f"{at}.conv.conv.weight"]).flatten(1), optional(tensors, f"{at}.conv.conv.bias")
        )
        projection, out = parts.linear(f"{at}.conv.in_proj", norm), parts.linear(f"{at}.conv.out_proj")
        return GatedConvolution(projection, convolution, out), feed_forward

    return parts.weights(block, last_norm="embedding_norm")


def _feed_forward(parts: Parts, at: str, norm: Norm) -> Branch:
    config = parts.config
    if f"{at}.gate.weight" not in parts.tensors:
        return parts.mlp(at, norm, MLP_NAMES)
    mlps = parts.expert_mlps(f"{at}.experts", config["num_experts"], norm, MLP_NAMES)
    routing = Routing(
        chosen=config["num_experts_per_tok"],
        score="sigmoid",
        is_normalised=config.get("norm_topk_prob", True),
        bias=optional(parts.tensors, f"{at}.expert_bias"),
        gains=torch.full([len(mlps)], float(config.get("routed_scaling_factor", 1))),
    )
    return Experts(parts.linear(f"{at}.gate", norm), routing, mlps)
