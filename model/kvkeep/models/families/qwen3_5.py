"""Qwen3.5 and its successors of the same type: three gated delta nets to each attention layer, and perhaps experts."""

from typing import Any

import torch

from kvkeep.backends.layers import Convolution, DeltaRule, Linear, Norm, Routing
from kvkeep.models.blocks import Block, DeltaNet, Experts, SelfAttention, Sum, Weights
from kvkeep.models.families.parts import Parts, joined, rows_of
from kvkeep.models.layer_kinds import FULL, Heads, Layout, layer_types
from kvkeep.models.sizes import expect
from kvkeep.models.tensors import TensorSource

DELTA = "linear_attention"


def read_qwen3_5(config: dict[str, Any], tensors: TensorSource) -> Weights:
    config = {"head_dim": 256, "partial_rotary_factor": 0.25} | config
    kinds = layer_types(config, (DELTA, FULL), [DELTA] * (config.get("full_attention_interval", 4) - 1) + [FULL])
    heads = Heads.of(config)
    layout = Layout(config, [heads if kind == FULL else None for kind in kinds], has_delta_layers=DELTA in kinds)
    parts = Parts(config, tensors, layout, norm_offset=1.0)

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        first, second = parts.norm(f"{at}.input_layernorm"), parts.norm(f"{at}.post_attention_layernorm")
        mixer = (
            _attention(parts, layer, first) if kinds[layer] == FULL else _delta_net(parts, f"{at}.linear_attn", first)
        )
        has_experts = f"{at}.mlp.gate.weight" in tensors
        return mixer, _experts(parts, f"{at}.mlp", second) if has_experts else parts.mlp(f"{at}.mlp", second)

    return parts.weights(block)


def _attention(parts: Parts, layer: int, norm: Norm) -> SelfAttention:
    """The query matrix has each head's queries, and then its gates."""
    both, keys, values = (parts.projection(f"layers.{layer}.self_attn.{name}_proj") for name in "qkv")
    shape = parts.layout.shape
    expect("query matrix", both[0].shape, (2 * shape.heads * shape.head_dim, shape.width))
    rows = torch.arange(both[0].shape[0]).view(-1, 2, shape.head_dim)
    queries, gates = (rows_of(both, rows[:, half].flatten()) for half in range(2))
    return parts.attention(layer, norm, [queries, keys, values, gates])


def _delta_net(parts: Parts, at: str, norm: Norm) -> DeltaNet:
    config, tensors = parts.config, parts.tensors
    rule = DeltaRule(
        key_heads=config["linear_num_key_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        decay_rates=tensors[f"{at}.A_log"].float().exp(),
        decay_biases=tensors[f"{at}.dt_bias"],
        is_tiled=config.get("value_heads_are_tiled", False),
    )
    projection = joined([parts.projection(f"{at}.in_proj_{name}") for name in ("qkv", "z", "b", "a")], norm)
    convolution = Convolution(torch.atleast_2d(tensors[f"{at}.conv1d.weight"]).flatten(1), has_silu=True)
    head_norm = Norm(tensors[f"{at}.norm.weight"], parts.eps)  # the one norm whose weights are stored as they are
    return DeltaNet(projection, convolution, rule, head_norm, parts.linear(f"{at}.out_proj"))


def _experts(parts: Parts, at: str, norm: Norm) -> Sum:
    """The shared expert has a sigmoid gate, so it is a second layer of experts, with only one to choose from."""
    mlps = parts.expert_mlps(f"{at}.experts", parts.config["num_experts"], norm)
    routed = Experts(parts.linear(f"{at}.gate", norm), Routing(parts.config["num_experts_per_tok"]), mlps)
    gate = Linear(parts.tensors[f"{at}.shared_expert_gate.weight"].view(1, -1), norm=norm)
    shared = Experts(gate, Routing(1, "sigmoid", is_normalised=False), (parts.mlp(f"{at}.shared_expert", norm),))
    return Sum((routed, shared))
