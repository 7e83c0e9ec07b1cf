"""Random weights, for running a cache where there is no model."""

import numpy as np
import torch

from kvkeep.backends.layers import Activation, Attention, Block, Linear, Norm, Weights
from kvkeep.backends.shape import Rotary, Shape


def random_weights(layers: int, heads: int, kv_heads: int, head_dim: int, vocabulary: int, context: int) -> Weights:
    """A rotary model, the same at every call."""
    width, generator = heads * head_dim, torch.Generator().manual_seed(0)
    frequencies = 10000.0 ** -(np.arange(0, head_dim, 2) / head_dim)
    norm = Norm(torch.ones(width), 1e-5)

    def linear(outputs: int, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
        return Linear(torch.randn(outputs, width, generator=generator) / width**0.5, None, norm, activation)

    blocks = [
        Block(
            qkv=linear((heads + 2 * kv_heads) * head_dim, norm),
            attention=Attention(layer, head_dim**-0.5),
            out=linear(width),
            up=linear(width, norm, "gelu"),
            down=linear(width),
        )
        for layer in range(layers)
    ]
    shape = Shape(layers, width, heads, kv_heads, head_dim, vocabulary, context, (Rotary(frequencies),) * layers)
    return Weights(shape, torch.randn(vocabulary, width, generator=generator), None, blocks, linear(vocabulary, norm))
