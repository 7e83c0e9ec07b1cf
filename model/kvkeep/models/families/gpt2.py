"""GPT-2: learned positions, layer norms and biases."""

from typing import Any

import numpy as np

from kvkeep.backends.layers import Attention, Linear, Norm
from kvkeep.backends.shape import Rotary, Shape
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Mlp, SelfAttention, Weights
from kvkeep.models.tensors import TensorSource, optional


def read_gpt2(config: dict[str, Any], tensors: TensorSource) -> Weights:
    if config.get("activation_function", "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh"):
        raise ModelError(f"the activation {config['activation_function']!r} is not supported; gelu_new is")
    head_dim = config["n_embd"] // config["n_head"]
    shape = Shape(
        layers=config["n_layer"],
        width=config["n_embd"],
        heads=config["n_head"],
        kv_heads=config["n_head"],
        head_dim=head_dim,
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        rotaries=(Rotary(np.zeros(head_dim // 2)),) * config["n_layer"],
        learned_positions=True,
    )

    def norm(name: str) -> Norm:
        return Norm(tensors[f"{name}.weight"], config.get("layer_norm_epsilon", 1e-5), tensors[f"{name}.bias"])

    def linear(name: str, **fused: Any) -> Linear:
        return Linear(tensors[f"{name}.weight"].T, tensors[f"{name}.bias"], **fused)

    def block(layer: int) -> Block:
        at = f"h.{layer}"
        scale = head_dim**-0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        qkv = linear(f"{at}.attn.c_attn", norm=norm(f"{at}.ln_1"))
        up = linear(f"{at}.mlp.c_fc", norm=norm(f"{at}.ln_2"), activation="gelu")
        attention = SelfAttention(qkv, Attention(layer, scale), linear(f"{at}.attn.c_proj"))
        return attention, Mlp(up, linear(f"{at}.mlp.c_proj"))

    embedding = tensors["wte.weight"]
    unembedding = embedding if config.get("tie_word_embeddings", True) else tensors["lm_head.weight"]
    head = Linear(unembedding, optional(tensors, "lm_head.bias"), norm("ln_f"))
    return Weights(shape, embedding, tensors["wpe.weight"], map(block, range(shape.layers)), head)
