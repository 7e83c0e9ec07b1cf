"""gpt-oss: sliding and full attention in turn, a sink for each head, and experts with a clamped gate."""

from dataclasses import replace
from typing import Any

from kvkeep.backends.layers import CLAMPED_SWIGLU_SLOPE, Norm, Routing
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Experts, Mlp, Weights, linears_of
from kvkeep.models.families.parts import Parts, Projection, joined, rows_of
from kvkeep.models.layer_kinds import FULL, SLIDING, Heads, Layout, layer_types
from kvkeep.models.tensors import TensorSource


def read_gpt_oss(config: dict[str, Any], tensors: TensorSource) -> Weights:
    config = {"rope_theta": 150000.0, "rms_norm_eps": 1e-5} | config
    if config.get("swiglu_alpha", CLAMPED_SWIGLU_SLOPE) != CLAMPED_SWIGLU_SLOPE:
        raise ModelError(f"its swiglu_alpha is not supported; {CLAMPED_SWIGLU_SLOPE} is")
    heads = {kind: Heads.of(config, kind) for kind in (SLIDING, FULL)}
    kinds = layer_types(config, (SLIDING, FULL), (SLIDING, FULL))
    parts = Parts(config, tensors, Layout(config, [heads[kind] for kind in kinds]), has_head_norms=False)

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        attention = parts.attention(layer, parts.norm(f"{at}.input_layernorm"), sinks=tensors[f"{at}.self_attn.sinks"])
        norm = parts.norm(f"{at}.post_attention_layernorm")
        router, routing = parts.linear(f"{at}.mlp.router", norm), Routing(config["num_experts_per_tok"])
        experts = Experts(router, routing, _mlps(parts, f"{at}.mlp.experts", norm))
        if any(linear.bias is None for linear in linears_of(experts)):
            raise ModelError(f"the experts of layer {layer} lack their biases; download the model again")
        return attention, experts

    return parts.weights(block)


def _mlps(parts: Parts, at: str, norm: Norm) -> tuple[Mlp, ...]:
    count, limit = (
        parts.config.get("num_local_experts") or parts.config["num_experts"],
        parts.config.get("swiglu_limit", 7.0),
    )

    def fused(name: str) -> list[Projection]:
        """Float matrices are stored as [experts, inputs, outputs], and MXFP4 ones the usual way round."""
        return parts.unstacked(name, count, parts.tensors[name].mT.flatten(0, 1) if name in parts.tensors else None)

    if f"{at}.gate_proj" in parts.tensors:
        mlps = parts.expert_mlps(at, count, norm)
    else:  # gates and values take turns
        ups = [[rows_of(both, slice(half, None, 2)) for half in range(2)] for both in fused(f"{at}.gate_up_proj")]
        pairs = zip(ups, fused(f"{at}.down_proj"), strict=True)
        mlps = tuple(Mlp(joined(up, norm), joined([down])) for up, down in pairs)
    return tuple(Mlp(replace(mlp.up, activation="clamped_swiglu", limit=limit), mlp.down) for mlp in mlps)
