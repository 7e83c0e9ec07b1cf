"""The kinds of layer that a config lists, and the numbering of the attention layers that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kvkeep.backends.layers import Attention
from kvkeep.backends.shape import Rotary, Shape
from kvkeep.errors import ModelError
from kvkeep.models.rotary import read_rotary, rotary_parameters, rotated_channels, usable_context

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, eq=False)
class Heads:
    """The heads of one kind of attention layer."""

    kv_heads: int
    head_dim: int
    rotary: Rotary
    scale: float  # on attention scores
    # The order of a head's channels that puts each rotary pair side by side, as one complex number.
    pairing: Tensor
    window: int | None = None

    @classmethod
    def of(cls, config: dict[str, Any], kind: str = FULL) -> Self:
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        if heads % kv_heads or head_dim % 2:
            raise ModelError("heads must be a multiple of K/V heads, and the head size must be even")
        (rotary, gain), pairing = read_rotary(config, kind, head_dim), torch.arange(head_dim)
        if not config.get("rotary_pairs_are_adjacent"):
            # Most models pair channel i with the one that is half the rotated channels further on.
            count = rotated_channels(rotary_parameters(config, kind), head_dim)
            pairing[:count] = pairing[:count].view(2, -1).T.flatten()
        window = config.get("sliding_window") if kind == SLIDING else None
        if window is not None and window < 1:
            raise ModelError(f"its sliding_window is {window}")
        scale = gain * config.get("query_pre_attn_scalar", head_dim) ** -0.5
        return cls(kv_heads, head_dim, rotary, scale, pairing, window)


def layer_types(config: dict[str, Any], known: Sequence[str], usual: Sequence[str] | None = None) -> list[str]:
    """Return each layer's kind: as the config lists them, or else the `usual` pattern repeated."""
    depth = config["num_hidden_layers"]
    kinds = config.get("layer_types") or (usual and [usual[layer % len(usual)] for layer in range(depth)])
    if not kinds or len(kinds) != depth:
        raise ModelError(f"its layer_types has {len(kinds or ())} values for {depth} layers")
    if unknown := set(kinds) - set(known):
        raise ModelError(f"its layers of the type {min(unknown)!r} are not supported; {' and '.join(known)} are")
    return list(kinds)


class Layout:
    """Numbers a model's attention layers, the growing and the sliding ones apart, and makes its `Shape`.

    `heads` has a value for each layer, which is None if the layer has no attention. The last `sharing` layers have no
    K/V of their own, and use that of the last earlier layer with the same window.

    If no layer has full attention, the sliding ones count as growing. A policy would otherwise have nothing to govern.
    """

    def __init__(
        self, config: dict[str, Any], heads: Sequence[Heads | None], sharing: int = 0, has_delta_layers: bool = False
    ) -> None:
        self.heads, self._own = heads, len(heads) - sharing
        owners = {layer: each for layer, each in enumerate(heads[: max(0, self._own)]) if each}
        if not owners or {each.window for each in heads if each} != {each.window for each in owners.values()}:
            raise ModelError("it needs a layer with K/V of its own for each kind of attention that it has")
        self._has_full = any(not each.window for each in owners.values())
        self._growing = [layer for layer, each in owners.items() if not self._slides(each)]
        self._sliding = [layer for layer, each in owners.items() if self._slides(each)]

        def sizes(layers: list[int]) -> Shape:
            first = owners[layers[0]]
            if any((owners[at].kv_heads, owners[at].head_dim) != (first.kv_heads, first.head_dim) for at in layers):
                raise ModelError("its attention layers of one kind differ in their heads, which is not supported")
            return Shape(
                layers=len(layers),
                width=config["hidden_size"],
                heads=config["num_attention_heads"],
                kv_heads=first.kv_heads,
                head_dim=first.head_dim,
                vocabulary=config["vocab_size"],
                context=usable_context(config),
                rotaries=tuple(owners[layer].rotary for layer in layers),
                sliding_window=first.window,
            )

        self.shape = replace(
            sizes(self._growing),
            sliding=sizes(self._sliding) if self._sliding else None,
            other_layers=tuple(layer for layer in range(len(heads)) if layer not in self._growing),
            has_delta_layers=has_delta_layers,
        )

    def _slides(self, heads: Heads) -> bool:
        return self._has_full and bool(heads.window)

    def attention(self, layer: int) -> tuple[Heads, Attention]:
        """Return an attention layer's heads, and its `Attention` without any weights."""
        heads = self.heads[layer]
        assert heads
        is_sliding, has_kv = self._slides(heads), layer < self._own
        numbered = self._sliding if is_sliding else self._growing
        number = numbered.index(layer) if has_kv else len(numbered) - 1
        return heads, Attention(number, heads.scale, is_sliding, has_kv, None if is_sliding else heads.window)
