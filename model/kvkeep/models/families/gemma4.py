"""Gemma 4: sliding and global layers with heads of different sizes.

The small sizes have an embedding for each layer, and their later layers use earlier ones' K/V. One size has experts.
"""

from dataclasses import replace
from typing import Any

import torch

from kvkeep.backends.layers import Norm, Routing
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Branch, Experts, LayerEmbedding, LayerInput, SelfAttention, Sum, Weights
from kvkeep.models.families.parts import Parts
from kvkeep.models.layer_kinds import FULL, SLIDING, Heads, Layout, layer_types
from kvkeep.models.sizes import expect
from kvkeep.models.tensors import TensorSource

DEFAULTS: dict[str, Any] = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 1,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}


def read_gemma4(config: dict[str, Any], tensors: TensorSource) -> Weights:
    config = DEFAULTS | config
    kinds = [*layer_types(config, (SLIDING, FULL), [SLIDING] * 5 + [FULL])[:-1], FULL]
    heads = {SLIDING: Heads.of(config, SLIDING), FULL: Heads.of(config | _global_sizes(config, kinds))}
    parts = Parts(
        config, tensors, Layout(config, [heads[kind] for kind in kinds], config.get("num_kv_shared_layers", 0))
    )
    extra = _layer_embedding(parts) if "embed_tokens_per_layer.weight" in tensors else None

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        sums = [
            Sum((_attention(parts, layer),), parts.norm(f"{at}.post_attention_layernorm")),
            Sum(_feed_forward(parts, at), parts.norm(f"{at}.post_feedforward_layernorm")),
        ]
        if extra:
            gate, out = parts.linear(f"{at}.per_layer_input_gate"), parts.linear(f"{at}.per_layer_projection")
            sums.append(Sum((LayerInput(layer, gate, out),), parts.norm(f"{at}.post_per_layer_input_norm")))
        gain = tensors[f"{at}.layer_scalar"].flatten()
        expect("layer_scalar", gain.shape, (1,))
        return *sums[:-1], replace(sums[-1], gain=gain.item())

    return replace(parts.weights(block), embedding_gain=config["hidden_size"] ** 0.5, layer_embedding=extra)


def _global_sizes(config: dict[str, Any], kinds: list[str]) -> dict[str, Any]:
    """The sizes in which global layers differ. Newer configs list them by layer, and older ones have keys for them."""
    if (by_layer := config.get("per_layer_config")) is None:
        kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        return {"head_dim": config.get("global_head_dim", 512)} | (
            {"num_key_value_heads": kv_heads} if kv_heads else {}
        )
    sizes = {int(layer): changes for layer, changes in by_layer.items()}
    last = sizes.get(len(kinds) - 1, {})
    is_regular = all(sizes.get(layer, {}) == (last if kind == FULL else {}) for layer, kind in enumerate(kinds))
    if not is_regular or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise ModelError("its per_layer_config changes more than the global layers' heads, which is not supported")
    return last


def _attention(parts: Parts, layer: int) -> SelfAttention:
    at, (heads, attention) = f"layers.{layer}.self_attn", parts.layout.attention(layer)
    # Some global layers have no matrix for values, and use that of their keys.
    names = ["q", "k", "k" if parts.config.get("attention_k_eq_v") and not heads.window else "v"]
    if not attention.has_kv:
        names = ["q"]
        for unused in ("k_proj", "v_proj"):  # a checkpoint may have them all the same
            if f"{at}.{unused}.weight" in parts.tensors:
                parts.projection(f"{at}.{unused}")
    projections = [parts.projection(f"{at}.{name}_proj") for name in names]
    value_norm = Norm(torch.ones(heads.head_dim), parts.eps)
    return parts.attention(layer, parts.norm(f"layers.{layer}.input_layernorm"), projections, value_norm=value_norm)


def _feed_forward(parts: Parts, at: str) -> tuple[Branch, ...]:
    config, tensors = parts.config, parts.tensors
    mlp = parts.mlp(f"{at}.mlp", parts.norm(f"{at}.pre_feedforward_layernorm"))
    if not config.get("enable_moe_block"):
        return (mlp,)
    router_norm = Norm(tensors[f"{at}.router.scale"].float() * config["hidden_size"] ** -0.5, parts.eps)
    experts = Experts(
        parts.linear(f"{at}.router.proj", router_norm),
        Routing(config["top_k_experts"], gains=tensors[f"{at}.router.per_expert_scale"]),
        parts.expert_mlps(f"{at}.experts", config["num_experts"], parts.norm(f"{at}.pre_feedforward_layernorm_2")),
    )
    first, second = (parts.norm(f"{at}.post_feedforward_layernorm_{number}") for number in (1, 2))
    return Sum((mlp,), first), Sum((experts,), second)


def _layer_embedding(parts: Parts) -> LayerEmbedding:
    # The model divides the projection by the root of its width. Before a norm, that only changes the norm's epsilon.
    norm = replace(parts.norm("per_layer_projection_norm"), eps=parts.eps * parts.layout.shape.width)
    table = parts.tensors.matrix("embed_tokens_per_layer.weight")
    return LayerEmbedding(table, norm.weight.numel() ** 0.5, parts.linear("per_layer_model_projection"), norm)
