"""The forward pass over packed tokens, written once for all architectures and backends."""

import math
import threading
from typing import Any

from kvkeep.backends.base import Backend
from kvkeep.backends.layers import Block, Linear, Weights
from kvkeep.backends.matrices import size_in_bytes
from kvkeep.backends.shape import Shape
from kvkeep.errors import ModelError


class DecoderBlock:
    def __init__(self, block: Block, backend: Backend) -> None:
        _check_sizes(block, backend.shape)
        self.qkv, self.out = backend.linear(block.qkv), backend.linear(block.out)
        self.up, self.down = backend.linear(block.up), backend.linear(block.down)
        self.attend = backend.attention(block.attention)
        matrices = [linear.weight for linear in (block.qkv, block.out, block.up, block.down)]
        self.products = sum(math.prod(matrix.shape) for matrix in matrices)
        self.weight_bytes = sum(map(size_in_bytes, matrices))

    def __call__(self, x: Any, batch: Any) -> Any:
        x = self.out(self.attend(self.qkv(x), batch), onto=x)
        return self.down(self.up(x), onto=x)


class Decoder:
    """The forward pass. `read(chunks)` gives hidden states [tokens, width]; `logits(hidden)` [rows, vocabulary].

    They are separate so that logits are computed only for the rows that need them.
    """

    def __init__(self, weights: Weights, backend: Backend) -> None:
        shape = weights.shape
        _expect("embedding", weights.embedding.shape, (shape.vocabulary, shape.width))
        _expect("output layer", weights.head.weight.shape, (shape.vocabulary, shape.width))
        _check_vectors("output layer", weights.head)
        if weights.position_table is not None:
            _expect("position table", weights.position_table.shape, (shape.context, shape.width))
        self._embed = backend.embedding(weights.embedding, weights.position_table, weights.embedding_gain)
        head = backend.linear(weights.head)  # the largest matrix comes first, while little else is in memory
        self._blocks = [DecoderBlock(block, backend) for block in weights.blocks]
        self.block_products = sum(block.products for block in self._blocks)  # multiplications by weights, a token
        self.weight_bytes = sum(block.weight_bytes for block in self._blocks)
        self.weight_bytes += size_in_bytes(weights.embedding) + size_in_bytes(weights.head.weight)
        self.in_use = threading.Lock()  # a backend has one set of buffers, whoever calls it
        self.read = backend.reader(self._forward)
        self.logits = backend.projector(head)

    def _forward(self, batch: Any) -> Any:
        x = self._embed(batch)
        for block in self._blocks:
            x = block(x, batch)
        return x


def _check_sizes(block: Block, shape: Shape) -> None:
    """Kernels trust these sizes, so a config that disagrees with its weights must not reach them."""
    if shape.heads % shape.kv_heads or shape.head_dim % 2:
        raise ModelError("heads must be a multiple of K/V heads, and the head size must be even")
    inner = block.down.weight.shape[1]
    layers: list[tuple[str, Linear, int, int]] = [
        ("attention input", block.qkv, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.width),
        ("attention output", block.out, shape.width, shape.heads * shape.head_dim),
        ("MLP input", block.up, inner * (2 if block.up.is_gated else 1), shape.width),
        ("MLP output", block.down, shape.width, inner),
    ]
    for name, linear, outputs, inputs in layers:
        _expect(name, linear.weight.shape, (outputs, inputs))
        _check_vectors(name, linear)
    for norm in filter(None, (block.attention.query_norm, block.attention.key_norm)):
        _expect("norm of the queries or keys", norm.weight.shape, (shape.head_dim,))


def _check_vectors(name: str, linear: Linear) -> None:
    outputs, inputs = linear.weight.shape
    if linear.bias is not None:
        _expect(f"{name}'s bias", linear.bias.shape, (outputs,))
    for norm, size in ((linear.norm, inputs), (linear.output_norm, outputs)):
        if norm:
            _expect(f"{name}'s norm", norm.weight.shape, (size,))


def _expect(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != expected:
        raise ModelError(f"the {name} has shape {list(found)}, but config.json implies {list(expected)}")
