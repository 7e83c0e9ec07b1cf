"""Llama, and the families that differ from it in details: Mistral, Qwen2, Qwen3, SmolLM3, Phi-3 and Gemma 3."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.layers import Activation, Attention, Block, Linear, Norm, Weights
from kvkeep.backends.matrices import Part, Stack, as_floats, stack, take_rows
from kvkeep.backends.shape import Rotary, Shape
from kvkeep.errors import ModelError
from kvkeep.models.layer_kinds import FULL, SLIDING, is_rotated, sliding_window
from kvkeep.models.rotary import read_rotary, rotary_parameters, rotated_channels, usable_context
from kvkeep.models.tensors import TensorSource, optional

GATES: dict[str, Activation] = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}


def read_llama(config: dict[str, Any], tensors: TensorSource) -> Weights:
    return _Reader(config, tensors).weights()


class _Reader:
    def __init__(self, config: dict[str, Any], tensors: TensorSource) -> None:
        self._config, self._tensors = config, tensors
        self._is_gemma = config["model_type"] == "gemma3_text"
        activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
        if activation not in GATES:
            raise ModelError(f"the activation {activation!r} is not supported; {' and '.join(GATES)} are")
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
            if config.get(key):
                raise ModelError(f"its config has {key}, which is not supported")
        self._gate, layers, heads = GATES[activation], config["num_hidden_layers"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self._windows = [sliding_window(config, layer) for layer in range(layers)]
        of_kind = functools.cache(lambda kind: read_rotary(config, kind, head_dim))
        unrotated = Rotary(np.zeros(head_dim // 2)), 1.0
        # For each layer: its rotation, and that rotation's factor on attention scores.
        self._rotaries = [
            of_kind(SLIDING if window and self._is_gemma else FULL) if is_rotated(config, layer) else unrotated
            for layer, window in enumerate(self._windows)
        ]
        self._shape = Shape(
            layers=layers,
            width=config["hidden_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            vocabulary=config["vocab_size"],
            context=usable_context(config),
            rotaries=tuple(rotary for rotary, _ in self._rotaries),
            sliding_window=next(filter(None, self._windows), None),
        )

    def weights(self) -> Weights:
        shape, embedding = self._shape, self._tensors.matrix("embed_tokens.weight")
        head = embedding if self._config.get("tie_word_embeddings") else self._tensors.matrix("lm_head.weight")
        blocks, gain = map(self._block, range(shape.layers)), shape.width**0.5 if self._is_gemma else 1.0
        return Weights(shape, embedding, None, blocks, Linear(head, norm=self._norm("norm")), gain)

    def _block(self, layer: int) -> Block:
        at, shape = f"layers.{layer}", self._shape
        names = ("pre_feedforward", "post_attention", "post_feedforward") if self._is_gemma else ("post_attention",)
        before_mlp, after_attention, after_mlp, *_ = (
            *(self._norm(f"{at}.{name}_layernorm") for name in names),
            None,
            None,
        )
        scale = self._rotaries[layer][1] * self._config.get("query_pre_attn_scalar", shape.head_dim) ** -0.5
        head_norms = (self._head_norm(f"{at}.self_attn.{name}_norm") for name in "qk")
        return Block(
            qkv=self._qkv(f"{at}.self_attn", self._norm(f"{at}.input_layernorm")),
            attention=Attention(layer, scale, self._windows[layer], *head_norms),
            out=Linear(*self._projection(f"{at}.self_attn.o"), output_norm=after_attention),
            up=self._up(f"{at}.mlp", before_mlp),
            down=Linear(*self._projection(f"{at}.mlp.down"), output_norm=after_mlp),
        )

    def _projection(self, name: str) -> tuple[Part, Tensor | None]:
        return self._tensors.matrix(f"{name}_proj.weight"), optional(self._tensors, f"{name}_proj.bias")

    def _projections(self, prefix: str, names: list[str], fused: str) -> tuple[list[Part], Tensor | None]:
        """Phi-3 has them fused into one matrix already."""
        names = [fused] if f"{prefix}.{fused}_proj.weight" in self._tensors else names
        weights, biases = zip(*(self._projection(f"{prefix}.{name}") for name in names), strict=True)
        if all(bias is None for bias in biases):
            return list(weights), None
        pairs = zip(weights, biases, strict=True)
        return list(weights), torch.cat([torch.zeros(each.shape[0]) if bias is None else bias for each, bias in pairs])

    def _qkv(self, prefix: str, norm: Norm) -> Linear:
        (weights, bias), shape = self._projections(prefix, ["q", "k", "v"], "qkv"), self._shape
        sizes = [weight.shape[0] for weight in weights]
        if sum(sizes) != (shape.heads + 2 * shape.kv_heads) * shape.head_dim:
            return Linear(stack(weights))  # the decoder refuses it, with the sizes
        order = torch.arange(sum(sizes)).view(-1, shape.head_dim)
        order[: -shape.kv_heads] = order[: -shape.kv_heads, self._pairing]
        parts = [
            take_rows(weight, rows - rows.min())
            for weight, rows in zip(weights, order.flatten().split(sizes), strict=True)
        ]
        return Linear(stack(parts), None if bias is None else bias[order.flatten()], norm)

    def _up(self, prefix: str, norm: Norm | None) -> Linear:
        weights, bias = self._projections(prefix, ["gate", "up"], "gate_up")
        weight = stack(weights)
        # The kernels take a gate and its value from one panel, so the two need one format.
        return Linear(as_floats(weight, torch.float16) if isinstance(weight, Stack) else weight, bias, norm, self._gate)

    @functools.cached_property
    def _pairing(self) -> Tensor:
        """The order of a head's channels that puts each rotary pair side by side, as one complex number.

        Most models pair channel i with the one that is half the rotated channels further on.
        """
        channels = torch.arange(self._shape.head_dim)
        if not self._config.get("rotary_pairs_are_adjacent"):
            count = rotated_channels(rotary_parameters(self._config), len(channels))
            channels[:count] = channels[:count].view(2, -1).T.flatten()
        return channels

    def _norm(self, name: str) -> Norm:
        weight = self._tensors[f"{name}.weight"]
        return Norm(weight.float() + 1 if self._is_gemma else weight, self._config.get("rms_norm_eps", 1e-6))

    def _head_norm(self, name: str) -> Norm | None:
        if f"{name}.weight" not in self._tensors:
            return None
        norm = self._norm(name)
        return Norm(norm.weight[self._pairing], norm.eps) if len(norm.weight) == len(self._pairing) else norm
