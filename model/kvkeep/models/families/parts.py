"""Reads the parts that most families share, from tensors under their usual names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvkeep.backends.layers import Gate, Linear, Norm
from kvkeep.backends.matrices import Part, stack, take_rows
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Mlp, SelfAttention, Weights
from kvkeep.models.layer_kinds import Layout
from kvkeep.models.packed_weights import read_matrix
from kvkeep.models.sizes import expect
from kvkeep.models.tensors import TensorSource, optional

GATES: dict[str, Gate] = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}
Projection = tuple[Part, Tensor | None]  # a matrix and its bias


def joined(projections: Sequence[Projection], norm: Norm | None = None, gate: Gate | None = None) -> Linear:
    """Make one linear layer of several that have the same input."""
    weight = stack([matrix for matrix, _ in projections])
    if all(bias is None for _, bias in projections):
        return Linear(weight, None, norm, gate)
    biases = [torch.zeros(matrix.shape[0]) if bias is None else bias for matrix, bias in projections]
    return Linear(weight, torch.cat(biases), norm, gate)


def rows_of(projection: Projection, rows: Tensor | slice) -> Projection:
    matrix, bias = projection
    return take_rows(matrix, rows), None if bias is None else bias[rows]


@dataclass
class Parts:
    config: dict[str, Any]
    tensors: TensorSource
    layout: Layout
    norm_offset: float = 0.0  # some families store a norm's weights less 1
    has_head_norms: bool = True  # on queries and keys. If not, those that the files have are still used.

    def __post_init__(self) -> None:
        config = self.config
        activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
        if activation not in GATES:
            raise ModelError(f"the activation {activation!r} is not supported; {' and '.join(GATES)} are")
        if config.get("attn_logit_softcapping"):
            raise ModelError("its config has attn_logit_softcapping, which is not supported")
        if config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise ModelError("its config has use_bidirectional_attention, which is not supported")
        self.gate, self.eps = GATES[activation], config.get("rms_norm_eps", 1e-6)

    def weights(self, block: Callable[[int], Block], last_norm: str = "norm") -> Weights:
        """The whole model, of which `block` reads a layer when its turn comes."""
        shape, embedding = self.layout.shape, self.tensors.matrix("embed_tokens.weight")
        matrix = embedding if self.config.get("tie_word_embeddings") else read_matrix(self.tensors, "lm_head.weight")
        cap = self.config.get("final_logit_softcapping") or 0.0
        head = Linear(matrix, None, self.norm(last_norm), "softcap" if cap else None, cap)
        return Weights(shape, embedding, None, map(block, range(shape.depth)), head)

    def norm(self, name: str) -> Norm:
        weight = self.tensors[f"{name}.weight"]
        return Norm(weight.float() + self.norm_offset if self.norm_offset else weight, self.eps)

    def projection(self, name: str) -> Projection:
        matrix, bias = read_matrix(self.tensors, f"{name}.weight"), optional(self.tensors, f"{name}.bias")
        if bias is not None:
            expect(f"bias of {name}", bias.shape, matrix.shape[:1])
        return matrix, bias

    def linear(self, name: str, norm: Norm | None = None) -> Linear:
        return Linear(*self.projection(name), norm)

    def mlp(self, at: str, norm: Norm, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> Mlp:
        *inputs, down = ("gate_up_proj", "down_proj") if f"{at}.gate_up_proj.weight" in self.tensors else names
        up = joined([self.projection(f"{at}.{name}") for name in inputs], norm, self.gate)
        return Mlp(up, self.linear(f"{at}.{down}"))

    def expert_mlps(
        self, at: str, count: int, norm: Norm, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    ) -> tuple[Mlp, ...]:
        """Read experts that are stored one by one under `names`, or stacked in tensors [experts, outputs, inputs]."""
        if f"{at}.0.{names[0]}.weight" in self.tensors:
            return tuple(self.mlp(f"{at}.{expert}", norm, names) for expert in range(count))
        inputs = ["gate_up_proj"] if f"{at}.gate_up_proj" in self.tensors else ["gate_proj", "up_proj"]
        stacks = [self.unstacked(f"{at}.{name}", count) for name in (*inputs, "down_proj")]
        return tuple(Mlp(joined(ups, norm, self.gate), joined([down])) for *ups, down in zip(*stacks, strict=True))

    def unstacked(self, name: str, count: int, matrix: Part | None = None) -> list[Projection]:
        """Split a stack of experts' matrices, and of their biases. `matrix` is given if it has been read already."""
        matrix = read_matrix(self.tensors, name) if matrix is None else matrix
        if count < 1 or matrix.shape[0] % count:
            raise ModelError(f"its tensor {name!r} does not hold the {count} experts that its config gives")
        size, bias = matrix.shape[0] // count, optional(self.tensors, f"{name}_bias")
        if bias is not None:
            expect(f"bias of {name}", bias.shape, (count, size))
        whole = matrix, None if bias is None else bias.flatten()
        return [rows_of(whole, slice(first, first + size)) for first in range(0, matrix.shape[0], size)]

    def attention(
        self,
        layer: int,
        norm: Norm,
        projections: Sequence[Projection] | None = None,
        names: Sequence[str] = ("q_norm", "k_norm", "o_proj"),
        **settings: Any,
    ) -> SelfAttention:
        """Read a layer's attention. `settings` are further fields of its `Attention`.

        `projections` are those of the queries, keys, values and gates that it has, if they are not the usual three.
        """
        at, (heads, attention) = f"layers.{layer}.self_attn", self.layout.attention(layer)
        counts = [self.layout.shape.heads, *[heads.kv_heads] * 2 * attention.has_kv]
        sizes = [count * heads.head_dim for count in counts]
        parts = list(projections or self._qkv(at, sizes))
        is_gated = len(parts) > len(sizes)
        if [matrix.shape[0] for matrix, _ in parts[: len(sizes)]] != sizes:
            found = sum(matrix.shape[0] for matrix, _ in parts[: len(sizes)]), parts[0][0].shape[1]
            expect("attention input", found, (sum(sizes), self.layout.shape.width))
            raise ModelError(f"the queries, keys and values of layer {layer} differ from the sizes in config.json")
        for index, size in enumerate(sizes[:2]):
            parts[index] = rows_of(
                parts[index], torch.arange(size).view(-1, heads.head_dim)[:, heads.pairing].flatten()
            )
        query_norm = self._head_norm(f"{at}.{names[0]}", heads.pairing, self.has_head_norms)
        key_norm = self._head_norm(f"{at}.{names[1]}", heads.pairing, self.has_head_norms and attention.has_kv)
        attention = replace(attention, query_norm=query_norm, key_norm=key_norm, **settings)
        return SelfAttention(joined(parts, norm), attention, self.linear(f"{at}.{names[2]}"), is_gated)

    def _qkv(self, at: str, sizes: list[int]) -> list[Projection]:
        if f"{at}.qkv_proj.weight" not in self.tensors:
            return [self.projection(f"{at}.{name}_proj") for name in "qkv"]
        fused, keys_at, values_at = self.projection(f"{at}.qkv_proj"), sizes[0], sizes[0] + sizes[1]
        return [rows_of(fused, rows) for rows in (slice(keys_at), slice(keys_at, values_at), slice(values_at, None))]

    def _head_norm(self, name: str, pairing: Tensor, is_needed: bool) -> Norm | None:
        if not is_needed and f"{name}.weight" not in self.tensors:
            return None
        norm = self.norm(name)
        expect("norm of the queries or keys", norm.weight.shape, pairing.shape)
        return Norm(norm.weight[pairing], norm.eps)
