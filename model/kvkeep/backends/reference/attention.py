"""Attention for a padded group of sessions, as a few batched operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.layers import Attention
from kvkeep.backends.reference.batch import Group
from kvkeep.backends.reference.pool import Pool
from kvkeep.backends.shape import Rotary


@dataclass(frozen=True, eq=False)
class Turning:
    """A `Rotary` on a device."""

    frequencies: Tensor
    gains: Tensor

    @classmethod
    def of(cls, rotary: Rotary, device: torch.device) -> Self:
        frequencies = torch.from_numpy(rotary.frequencies).to(device)
        return cls(frequencies, torch.as_tensor(1.0 if rotary.gains is None else rotary.gains).to(frequencies))


class Columns:
    """What a group's tokens attend to in one layer's heads. An axis h has the length 1 if all heads are alike.

    In the shapes, h is the KV head, g its query head, s the session, t the token, c the column and d the channel.
    """

    def __init__(self, group: Group, heads: slice, turning: Turning, reach: int | None, dtype: torch.dtype) -> None:
        inputs, width = group.inputs, group.inputs["order"].shape[1]
        held = (inputs["held"] if len(inputs["held"]) == 1 else inputs["held"][heads])[..., None]
        padded = torch.arange(width + inputs["row"].shape[1], device=held.device)
        columns = torch.where(padded < width, padded, held + padded - width)  # [h, s, c]
        is_real, self.is_held = (padded < held) | (padded >= width), padded[:width] < held
        positions = (
            inputs["positions"][heads] if "positions" in inputs else inputs["position_offset"][:, None] + columns
        )
        self.turns = _turns(positions, turning, dtype)

        column, own, start = columns[:, :, None], columns[..., width:, None], inputs["window_start"][..., None]
        pin_end = inputs["pin_end"][..., None] if "pin_end" in inputs else 0
        self.ranks = (pin_end + own - start)[..., 0]  # [h, s, t] the entries that each token follows
        start = start if reach is None else start.maximum(own + 1 - reach)
        self.recent = ((start <= column) & (column <= own) & is_real[:, :, None])[:, None]  # [h, 1, s, t, c]
        self.pinned = None
        if "pin_end" in inputs:
            first = 0 if reach is None else pin_end - reach + (own + 1 - start)
            self.pinned = ((first <= column) & (column < pin_end) & is_real[:, :, None])[:, None]
            self.pinned_turns = _turns(self.ranks, turning, dtype), _turns(columns, turning, dtype)


def attend(
    layer: Attention,
    queries: Tensor,
    fresh: Tensor,
    pool: Pool,
    group: Group,
    turning: Turning,
    decode: Callable[..., Tensor],
) -> Tensor:
    """Return [sessions * tokens, heads * head_dim].

    queries: [rows, kv_heads, query heads of each, head_dim], scaled; fresh: [kv_heads, rows, 2, row].
    `decode` is the codec's, for this layer's heads.
    """
    inputs, dtype = group.inputs, queries.dtype
    heads, (_, tokens) = slice(layer.layer * len(fresh), (layer.layer + 1) * len(fresh)), inputs["row"].shape
    columns = group.columns.get((turning, layer.reach)) or Columns(group, heads, turning, layer.reach, dtype)
    if len(inputs["held"]) == 1 and "positions" not in inputs:
        group.columns[turning, layer.reach] = columns

    slots = (inputs["head_start"][heads, :, None] + inputs["order"]) * columns.is_held
    stored = pool.gather(inputs["pages"].expand(len(fresh), -1, -1), slots, columns.is_held)
    keys, values = torch.cat([stored, fresh[:, inputs["row"]]], 2).unbind(-2)
    keys, queries = decode(keys, KEY, dtype=dtype), queries[inputs["row"]].permute(2, 3, 0, 1, 4)
    if layer.growth:
        gains = 1 + layer.growth * (columns.ranks // layer.growth_period).to(dtype).log1p()
        queries = queries * gains[:, None, ..., None]
    turned_queries, turned_keys = _turn(queries, columns.turns[:, None, :, -tokens:]), _turn(keys, columns.turns)

    has_tallies = "tally_weights" in inputs and layer.has_kv
    if tokens > 1 and not has_tallies and columns.pinned is None and layer.sinks is None and "biases" not in inputs:
        narrow = torch.float16 if queries.is_cuda and fresh.dtype != torch.float32 else dtype
        return _fused(turned_queries, turned_keys, decode(values, VALUE, dtype=narrow), columns.recent).to(dtype)
    logits = torch.einsum("hgstd,hscd->hgstc", turned_queries, turned_keys).where(columns.recent, -torch.inf)
    if columns.pinned is not None:
        query_turns, key_turns = columns.pinned_turns
        scores = torch.einsum("hgstd,hscd->hgstc", _turn(queries, query_turns[:, None]), _turn(keys, key_turns))
        logits = scores.where(columns.pinned, logits)
    if "biases" in inputs:
        logits = logits + inputs["biases"][heads, None, :, None]
    weights = softmax(logits, layer.sinks)
    if has_tallies:
        group.tallied.append(torch.einsum("hstc,stk->skhc", weights.mean(1), inputs["tally_weights"].to(dtype)))
    return torch.einsum("hgstc,hscd->sthgd", weights, decode(values, VALUE, dtype=dtype)).flatten(2).flatten(0, 1)


def _fused(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Attend with torch's own kernel, at the values' width. It never holds the weights, which are large in a prompt."""
    group = queries.shape[1]
    queries = queries.to(values.dtype).permute(2, 0, 1, 3, 4).flatten(2, 3)  # [s, h, g * t, d]
    mask = visible.expand(-1, group, -1, -1, -1).permute(2, 0, 1, 3, 4).flatten(2, 3)
    outputs = F.scaled_dot_product_attention(
        queries, keys.to(values.dtype).transpose(0, 1), values.transpose(0, 1), mask, scale=1
    )
    return outputs.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)


def softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """Turn logits [kv_heads, query heads of each, ..., columns] into weights. A head's sink takes part of their sum."""
    if sinks is None:
        return logits.softmax(-1)
    sinks = sinks.view(*logits.shape[:2], *[1] * (logits.ndim - 2)).expand(*logits.shape[:-1], 1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


def rotate(x: Tensor, positions: Tensor, turning: Turning) -> Tensor:
    return _turn(x, _turns(positions, turning, x.dtype))


def _turns(positions: Tensor, turning: Turning, dtype: torch.dtype) -> Tensor:
    """The complex factors [..., head_dim / 2] that rotate to these positions."""
    angles, gains = positions[..., None] * turning.frequencies, turning.gains
    return torch.complex((angles.cos() * gains).to(dtype), (angles.sin() * gains).to(dtype))


def _turn(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)
