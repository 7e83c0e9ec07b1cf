"""Attention for a padded group of sessions, as a few batched operations."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from kvkeep.backends.layers import Attention
from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.batch import Group
from kvkeep.backends.reference.pool import Pool
from kvkeep.backends.shape import Rotary


class Turning(NamedTuple):
    """A `Rotary` on a device."""

    frequencies: Tensor
    gains: Tensor

    @classmethod
    def of(cls, rotary: Rotary, device: torch.device) -> Self:
        frequencies = torch.from_numpy(rotary.frequencies).to(device)
        return cls(frequencies, torch.as_tensor(1.0 if rotary.gains is None else rotary.gains).to(frequencies))


def attend(
    layer: Attention,
    queries: Tensor,
    fresh: Tensor,
    pool: Pool,
    group: Group,
    turning: Turning,
    precision: Precision,
) -> Tensor:
    """Return [sessions * tokens, heads * head_dim].

    queries: [rows, kv_heads, query heads of each, head_dim], scaled; fresh: [kv_heads, rows, 2, row].
    In the einsums, h is the KV head, g its query head, s the session, t the token, c the column and d the channel.
    """
    inputs, dtype = group.inputs, queries.dtype
    heads = slice(layer.layer * len(fresh), (layer.layer + 1) * len(fresh))
    width, tokens = inputs["order"].shape[1], inputs["row"].shape[1]

    held, padded = inputs["held"][heads, :, None], torch.arange(width + tokens, device=queries.device)
    columns = torch.where(padded < width, padded, held + padded - width)  # [h, s, c]
    real = (padded < held) | (padded >= width)
    positions = inputs["positions"][heads] if "positions" in inputs else inputs["position_offset"][:, None] + columns

    slots = (inputs["head_start"][heads, :, None] + inputs["order"]) * real[..., :width]
    pages = inputs["pages"].expand(len(fresh), -1, -1).gather(2, slots // pool.page_slots)
    stored = pool.rows[(pages * pool.page_slots + slots % pool.page_slots) * real[..., :width]]
    entries = precision.decode(torch.cat([stored, fresh[:, inputs["row"]]], 2), dtype)
    queries, keys, values = queries[inputs["row"]].permute(2, 3, 0, 1, 4), entries[..., 0, :], entries[..., 1, :]

    def scores(query_positions: Tensor, key_positions: Tensor) -> Tensor:
        rotated = rotate(queries, query_positions[:, None], turning), rotate(keys, key_positions, turning)
        return torch.einsum("hgstd,hscd->hgstc", *rotated)

    own, window_start, pin_end = columns[..., width:], inputs["window_start"], inputs["pin_end"]
    pinned, recent = _masks(columns, own, window_start, pin_end, layer.reach)
    ranks = pin_end + own - window_start  # the entries that each token follows
    if layer.growth:
        queries = queries * (1 + layer.growth * (ranks // layer.growth_period).to(dtype).log1p())[:, None, ..., None]
    logits = scores(ranks, columns).where(pinned, -torch.inf)
    logits = scores(positions[..., width:], positions).where(recent, logits)
    if "biases" in inputs:
        logits = logits + inputs["biases"][heads, None, :, None]
    weights = softmax(logits.where(real[:, None, :, None], -torch.inf), layer.sinks)
    if "tally_weights" in inputs and layer.has_kv:
        group.tallied.append(torch.einsum("hstc,stk->skhc", weights.mean(1), inputs["tally_weights"].to(dtype)))
    return torch.einsum("hgstc,hscd->sthgd", weights, values).flatten(2).flatten(0, 1)


def softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """Turn logits [kv_heads, query heads of each, ..., columns] into weights. A head's sink takes part of their sum."""
    if sinks is None:
        return logits.softmax(-1)
    sinks = sinks.view(*logits.shape[:2], *[1] * (logits.ndim - 2)).expand(*logits.shape[:-1], 1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


def rotate(x: Tensor, positions: Tensor, turning: Turning) -> Tensor:
    angles, gains = positions[..., None] * turning.frequencies, turning.gains
    turns = torch.complex((angles.cos() * gains).to(x.dtype), (angles.sin() * gains).to(x.dtype))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


def _masks(columns: Tensor, own: Tensor, start: Tensor, pin_end: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
    """The columns that each token attends to as pinned, and those in its window. Both are [h, 1, s, t, c]."""
    column, own, start, pin_end = columns[:, :, None], own[..., None], start[..., None], pin_end[..., None]
    pinned = column < pin_end
    if reach is not None:
        start = start.maximum(own + 1 - reach)
        pinned = pinned & (column >= pin_end - reach + (own + 1 - start))
    return pinned[:, None], ((start <= column) & (column <= own))[:, None]
