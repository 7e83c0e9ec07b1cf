"""Gemma 3: five sliding layers to each global one, and a norm after each branch as well as before it."""

from dataclasses import replace
from typing import Any

from kvkeep.backends.layers import Norm
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Sum, Weights
from kvkeep.models.families.parts import Parts
from kvkeep.models.layer_kinds import FULL, SLIDING, Heads, Layout, layer_types
from kvkeep.models.tensors import TensorSource

# The larger sizes also see images. Their configs hold the text model's, and leave out what has these values.
DEFAULTS: dict[str, Any] = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def read_gemma3(config: dict[str, Any], tensors: TensorSource) -> Weights:
    config = DEFAULTS | config
    if config.get("final_logit_softcapping"):  # Gemma 3 has none, so this is Gemma 2's, left in by mistake
        raise ModelError("its config has final_logit_softcapping, which is not supported")
    heads = {kind: Heads.of(config, kind) for kind in (SLIDING, FULL)}
    kinds = layer_types(config, (SLIDING, FULL), [SLIDING] * (config.get("sliding_window_pattern", 6) - 1) + [FULL])
    parts = Parts(config, tensors, Layout(config, [heads[kind] for kind in kinds]), norm_offset=1.0)

    def block(layer: int) -> Block:
        def norm(name: str) -> Norm:
            return parts.norm(f"layers.{layer}.{name}_layernorm")

        attention, mlp = (
            parts.attention(layer, norm("input")),
            parts.mlp(f"layers.{layer}.mlp", norm("pre_feedforward")),
        )
        return Sum((attention,), norm("post_attention")), Sum((mlp,), norm("post_feedforward"))

    return replace(parts.weights(block), embedding_gain=config["hidden_size"] ** 0.5)
