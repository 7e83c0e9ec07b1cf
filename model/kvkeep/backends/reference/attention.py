"""Attention for a padded group of sessions, as a few batched operations."""

import torch
from torch import Tensor

from kvkeep.backends.layers import Attention
from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.batch import Group


def attend(
    layer: Attention,
    queries: Tensor,
    fresh: Tensor,
    stored: Tensor,
    group: Group,
    frequencies: Tensor,
    precision: Precision,
) -> Tensor:
    """Gives [sessions * tokens, heads * head_dim], and stores the group's fresh entries.

    queries: [rows, kv_heads, query heads of each, head_dim]; fresh: [rows, kv_heads, 2, row]; stored: the pool's layer.
    """
    dtype, tokens = queries.dtype, group.queries.shape[-1]
    if "turns" not in group.shared:
        ordinals = group.columns[1], group["ordinal"], group["pin_ordinal"]
        group.shared["turns"] = tuple(_turns(each, frequencies, dtype) for each in ordinals)
    if layer.reach not in group.shared:
        group.shared[layer.reach] = _masks(group, layer.reach)
    (key_turns, query_turns, pin_turns), (pinned, recent) = group.shared["turns"], group.shared[layer.reach]

    queries, fresh = queries[group["row"]] * layer.scale, fresh[group["row"]].permute(2, 0, 1, 3, 4)
    entries = precision.decode(torch.cat([stored[:, group.columns[2, :, :-tokens]], fresh], 2), dtype)
    keys, values = rotate(entries[..., 0, :], key_turns), entries[..., 1, :]

    def scores(turns: Tensor) -> Tensor:
        return torch.einsum("sthgd,hscd->hgstc", rotate(queries, turns[:, :, None, None]), keys)

    weights = scores(query_turns).where(recent, scores(pin_turns).where(pinned, -torch.inf)).softmax(-1)
    if group.tally_count:
        counted = group["tallies"][..., None] > torch.arange(group.tally_count, device=weights.device)
        group.tallied.append(torch.einsum("hstc,stk->skhc", weights.mean(1), counted.to(dtype)))
    stored[:, group["slot"]] = fresh
    return torch.einsum("hgstc,hscd->sthgd", weights, values).flatten(2).flatten(0, 1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)


def _turns(ordinals: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Tensor:
    angles = ordinals[..., None] * frequencies
    return torch.complex(angles.cos().to(dtype), angles.sin().to(dtype))


def _masks(group: Group, reach: int | None) -> tuple[Tensor, Tensor]:
    """Which columns each token sees as pinned, and which in its window: [sessions, tokens, columns]."""
    own, start, pin_start, pin_end = (
        group[name][..., None] for name in ("index", "window_start", "pin_start", "pin_end")
    )
    if reach is not None:
        start = start.maximum(own + 1 - reach)
        pin_start = pin_start.maximum(pin_end - reach + (own + 1 - start))
    column = group.columns[0][:, None]
    return (pin_start <= column) & (column < pin_end), (start <= column) & (column <= own)
