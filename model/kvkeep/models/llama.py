"""Llama, and the families that differ from it in details: Mistral, Qwen2 and Qwen3."""

from typing import Any

import torch
from torch import Tensor

from kvkeep.backends.layers import Attention, Block, Linear, Norm, Weights
from kvkeep.backends.shape import Shape
from kvkeep.errors import ModelError
from kvkeep.models.checkpoint import Tensors
from kvkeep.models.rotary import rotary_frequencies


def read_llama(config: dict[str, Any], tensors: Tensors) -> Weights:
    if config.get("hidden_act", "silu") != "silu":
        raise ModelError(f"the activation {config['hidden_act']!r} is not supported; silu is")
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    frequencies, gain = rotary_frequencies(config, head_dim)
    windows = [_sliding_window(config, layer) for layer in range(config["num_hidden_layers"])]
    shape = Shape(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        frequencies=frequencies,
        sliding_window=next(filter(None, windows), None),
    )
    eps = config.get("rms_norm_eps", 1e-6)

    def paired(tensor: Tensor) -> Tensor:
        """Checkpoints rotate channel i with i + head_dim / 2. Side by side, such a pair is one complex number."""
        return tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)

    def joined(prefix: str, parts: list[str], kind: str) -> Tensor:
        found = ((part, tensors[f"{prefix}.{part}_proj.{kind}"]) for part in parts)
        return torch.cat([paired(tensor) if part in ("q", "k") else tensor for part, tensor in found])

    def linear(prefix: str, parts: list[str], **fused: Any) -> Linear:
        biased = tensors.get(f"{prefix}.{parts[0]}_proj.bias") is not None
        return Linear(joined(prefix, parts, "weight"), joined(prefix, parts, "bias") if biased else None, **fused)

    def head_norm(name: str) -> Norm | None:
        weight = tensors.get(f"{name}.weight")
        return None if weight is None else Norm(paired(weight), eps)

    def block(layer: int) -> Block:
        at = f"layers.{layer}"
        first, second = (Norm(tensors[f"{at}.{name}_layernorm.weight"], eps) for name in ("input", "post_attention"))
        norms = head_norm(f"{at}.self_attn.q_norm"), head_norm(f"{at}.self_attn.k_norm")
        return Block(
            qkv=linear(f"{at}.self_attn", ["q", "k", "v"], norm=first),
            attention=Attention(layer, gain * head_dim**-0.5, windows[layer], *norms),
            out=linear(f"{at}.self_attn", ["o"]),
            up=linear(f"{at}.mlp", ["gate", "up"], norm=second, activation="swiglu"),
            down=linear(f"{at}.mlp", ["down"]),
        )

    embedding = tensors["embed_tokens.weight"]
    head = embedding if config.get("tie_word_embeddings") else tensors["lm_head.weight"]
    blocks = map(block, range(shape.layers))
    return Weights(shape, embedding, None, blocks, Linear(head, norm=Norm(tensors["norm.weight"], eps)))


def _sliding_window(config: dict[str, Any], layer: int) -> int | None:
    if config["model_type"] == "mistral":
        return config.get("sliding_window")
    if not config.get("use_sliding_window"):
        return None
    kinds = config.get("layer_types")
    slides = kinds[layer] == "sliding_attention" if kinds else layer >= config.get("max_window_layers", 28)
    return config.get("sliding_window") if slides else None
