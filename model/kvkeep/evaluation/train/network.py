"""The character model as a trainable torch module. Its parameters are named as in a GPT-2 model."""

import string
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ALPHABET = string.printable


@dataclass(frozen=True)
class Sizes:
    context: int = 128
    layers: int = 3
    width: int = 128
    heads: int = 4


class Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = (
            self.attn["c_attn"](self.ln_1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class Network(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.wte, self.wpe = nn.Embedding(len(ALPHABET), sizes.width), nn.Embedding(sizes.context, sizes.width)
        self.h = nn.Sequential(*(Block(sizes) for _ in range(sizes.layers)))
        self.ln_f, self.lm_head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, len(ALPHABET))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens [batch, tokens] to logits [batch, tokens, vocabulary]."""
        return self.lm_head(self.ln_f(self.h(self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1])))))

    def losses(self, sequences: Tensor) -> Tensor:
        """Map sequences [batch, tokens] to the loss of each token after the first, [batch, tokens - 1]."""
        return F.cross_entropy(self(sequences[:, :-1]).mT, sequences[:, 1:], reduction="none")
