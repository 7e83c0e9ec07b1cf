"""Random weights, for running a cache where there is no model."""

import numpy as np
import torch

from kvkeep.backends.layers import Activation, Attention, Linear, Norm
from kvkeep.backends.shape import Rotary, Shape
from kvkeep.models.blocks import Mlp, SelfAttention, Weights


def random_weights(layers: int, heads: int, kv_heads: int, head_dim: int, vocabulary: int, context: int) -> Weights:
    """A rotary model, the same at every call."""
    width, generator = heads * head_dim, torch.Generator().manual_seed(0)
    frequencies = 10000.0 ** -(np.arange(0, head_dim, 2) / head_dim)
    norm = Norm(torch.ones(width), 1e-5)

    def linear(outputs: int, norm: Norm | None = None, activation: Activation | None = None) -> Linear:
        return Linear(torch.randn(outputs, width, generator=generator) / width**0.5, None, norm, activation)

    blocks = [
        (
            SelfAttention(
                linear((heads + 2 * kv_heads) * head_dim, norm), Attention(layer, head_dim**-0.5), linear(width)
            ),
            Mlp(linear(width, norm, "gelu"), linear(width)),
        )
        for layer in range(layers)
    ]
    shape = Shape(layers, width, heads, kv_heads, head_dim, vocabulary, context, (Rotary(frequencies),) * layers)
    return Weights(shape, torch.randn(vocabulary, width, generator=generator), None, blocks, linear(vocabulary, norm))
