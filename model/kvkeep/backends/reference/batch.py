"""A step's chunks as padded tensors. Chunks of very different sizes are padded apart, in groups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Chunk, Tallies
from kvkeep.backends.reference.pool import PoolSlab

BUCKET = 256


@dataclass
class Group:
    """Chunks padded to one size. A padded session has `width` columns for held entries, and then its own tokens'.

    | input | shape |
    |---|---|
    | row, window_start, pin_end (if any chunk has pins) | [sessions, tokens] |
    | head_start | [cache_heads, sessions] |
    | held | [cache_heads, sessions], or [1, sessions] if all heads hold as many entries |
    | position_offset | [sessions] |
    | order, pages | [sessions, width], [sessions, the most pages] |
    | positions, biases (if any chunk has them) | [cache_heads, sessions, width + tokens] |
    | tally_weights (likewise) | [sessions, tokens, tallies] |
    | recurrent (if the model has such layers) | [sessions, recurrent_floats] |
    | kept: the tokens after which that state is wanted | [sessions, 1], or [sessions, tokens] with drafts |
    """

    chunks: list[Chunk]
    inputs: dict[str, Tensor]
    tallied: list[Tensor] = field(default_factory=list)  # each layer adds [sessions, tallies, kv_heads, columns]
    states: list[Tensor] = field(default_factory=list)  # each recurrent layer adds [sessions, kept, its floats]
    columns: dict[object, Any] = field(default_factory=dict)  # what attention has worked out that other layers can use

    @classmethod
    def pad(cls, members: list[tuple[int, Chunk]], in_buckets: bool, device: torch.device) -> Self:
        """Pad chunks into one batch. Each member is a chunk and its first row in the step."""
        chunks = [chunk for _, chunk in members]
        slabs = [cast(PoolSlab, chunk.slab) for chunk in chunks]
        sessions, tokens = len(chunks), max(len(chunk.tokens) for chunk in chunks)
        width, pages = max(len(chunk.order) for chunk in chunks), max(len(slab.pages) for slab in slabs)
        if in_buckets:
            sessions, width, pages = _power_of_two(sessions), width + -width % BUCKET, pages + -pages % BUCKET
        heads = len(chunks[0].held)
        inputs = {
            "row": _stack([first + np.arange(len(chunk.tokens)) for first, chunk in members], sessions, tokens),
            "window_start": _stack([chunk.window_starts for chunk in chunks], sessions, tokens),
            "head_start": _stack([chunk.head_starts for chunk in chunks], sessions, heads).T,
            "held": _stack([chunk.held for chunk in chunks], sessions, heads).T,
            "position_offset": _stack([np.array(chunk.position_offset) for chunk in chunks], sessions),
            "order": _stack([chunk.order for chunk in chunks], sessions, width),
            "pages": _stack([slab.pages for slab in slabs], sessions, pages),
        }
        if any(chunk.pin_ends.any() for chunk in chunks):
            inputs["pin_end"] = _stack([chunk.pin_ends for chunk in chunks], sessions, tokens)
        if (inputs["held"] == inputs["held"][0]).all():
            inputs["held"] = inputs["held"][:1]
        size = sessions, heads, width + tokens
        if any(chunk.positions is not None for chunk in chunks):
            inputs["positions"] = _stack([_positions(chunk, width) for chunk in chunks], *size).swapaxes(0, 1)
        if any(chunk.biases is not None for chunk in chunks):
            inputs["biases"] = _stack([_biases(chunk, width) for chunk in chunks], *size).swapaxes(0, 1)
        if count := max(len(chunk.tallies.sums) if chunk.tallies else 0 for chunk in chunks):
            weights = [_tally_weights(chunk.tallies) if chunk.tallies else np.zeros((0, 0)) for chunk in chunks]
            inputs["tally_weights"] = _stack(weights, sessions, tokens, count)
        tensors = {}
        if states := [chunk.recurrent for chunk in chunks if chunk.recurrent is not None]:
            lasts = _stack([np.array([len(chunk.tokens) - 1]) for chunk in chunks], sessions, 1)
            inputs["kept"] = np.minimum(np.arange(tokens), lasts) if any(each.has_drafts for each in chunks) else lasts
            tensors["recurrent"] = torch.stack(states + states[:1] * (sessions - len(states)))
        return cls(chunks, tensors | {name: torch.from_numpy(table).to(device) for name, table in inputs.items()})

    def hand_back_states(self) -> None:
        if self.states:
            for chunk, after in zip(self.chunks, torch.cat(self.states, 2), strict=False):
                chunk.recurrent_after = after

    def add_to_tallies(self) -> None:
        if not self.tallied:
            return
        width = self.inputs["order"].shape[1]
        for chunk, added in zip(self.chunks, torch.cat(self.tallied, 2).cpu().numpy(), strict=False):
            if tallies := chunk.tallies:
                columns, real = _columns(chunk, width)
                targets = (tallies.head_starts[:, None] + columns)[real]
                tallies.sums *= float(tallies.decay) ** _adds_to(tallies).sum(0)[:, None]
                tallies.sums[:, targets] += added[: len(tallies.sums), :, : real.shape[1]][:, real]


@dataclass
class Batch:
    tokens: Tensor  # [token, its row in a learned position table, its row among the groups' padded rows; tokens]
    groups: list[Group]
    wants_queries: bool
    sliding: "Batch | None" = None  # the same step, as the sliding layers see it
    # Each layer adds its part: [kv_heads, tokens, 2, row], and if they are wanted [heads, tokens, head_dim].
    fresh: list[Tensor] = field(default_factory=list)
    queries: list[Tensor] = field(default_factory=list)

    @classmethod
    def pad(cls, chunks: Sequence[Chunk], device: torch.device, in_buckets: bool = False) -> Self:
        """`in_buckets` rounds the sizes of a step of single tokens up, so that few shapes occur."""
        firsts = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)]).tolist()
        tokens = np.zeros((3, _power_of_two(firsts[-1]) if in_buckets else firsts[-1]), np.int64)
        groups: list[Group] = []
        by_size = defaultdict[tuple[int, int], list[tuple[int, Chunk]]](list)
        for first, chunk in zip(firsts, chunks, strict=False):
            columns = 0 if in_buckets else _power_of_two(len(chunk.order) // BUCKET + 1)  # a graph has one group
            by_size[_power_of_two(len(chunk.tokens)), columns].append((first, chunk))
        for members in by_size.values():
            before, group = sum(group.inputs["row"].numel() for group in groups), Group.pad(members, in_buckets, device)
            for member, (first, chunk) in enumerate(members):
                steps, padded = np.arange(len(chunk.tokens)), before + member * group.inputs["row"].shape[1]
                tokens[:, first + steps] = chunk.tokens, chunk.table_row + steps, padded + steps
            groups.append(group)
        views = [chunk.sliding for chunk in chunks if chunk.sliding]
        sliding = cls.pad(views, device, in_buckets) if views else None
        return cls(torch.from_numpy(tokens).to(device), groups, any(chunk.wants_queries for chunk in chunks), sliding)

    @property
    def views(self) -> list["Batch"]:
        return [self, self.sliding] if self.sliding else [self]

    def clear_results(self) -> None:
        for view in self.views:
            view.fresh, view.queries = [], []
            for group in view.groups:
                group.tallied, group.states, group.columns = [], [], {}

    def unpadded(self, parts: list[Tensor]) -> Tensor:
        """Turn the groups' results, each [sessions * tokens, width], into the step's rows."""
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[self.tokens[2]]

    def hand_back(self, chunks: Sequence[Chunk]) -> None:
        """After the forward pass, give each chunk its results."""
        fresh, queries = torch.cat(self.fresh), torch.stack(self.queries) if self.queries else None
        first = 0
        for chunk in chunks:
            rows = slice(first, first := first + len(chunk.tokens))
            chunk.fresh = fresh[:, rows]
            if queries is not None:
                chunk.queries = queries[:, :, rows].float()
        for group in self.groups:
            group.add_to_tallies()
            group.hand_back_states()
        if self.sliding:
            self.sliding.hand_back([chunk.sliding for chunk in chunks if chunk.sliding])


def _stack(tables: Sequence[NDArray[Any]], *size: int) -> NDArray[Any]:
    """Stack the tables, padding every axis with zeros."""
    stacked = np.zeros(size, tables[0].dtype)
    for index, table in enumerate(tables):
        stacked[index, ...][tuple(map(slice, table.shape))] = table
    return stacked


def _columns(chunk: Chunk, width: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each head and padded column: the chunk's own column, and whether it is real and not padding."""
    padded, held = np.arange(width + len(chunk.tokens)), chunk.held[:, None]
    real = (padded < held) | (padded >= width)
    return np.where(padded < width, padded, held + padded - width) * real, real


def _positions(chunk: Chunk, width: int) -> NDArray[np.int64]:
    columns, _ = _columns(chunk, width)
    if chunk.positions is None:
        return chunk.position_offset + columns
    return chunk.positions[chunk.head_starts[:, None] + columns]


def _biases(chunk: Chunk, width: int) -> NDArray[np.float32]:
    if chunk.biases is None:
        return np.zeros((0, 0), np.float32)
    return chunk.biases[chunk.head_starts[:, None] + _columns(chunk, width)[0]]


def _tally_weights(tallies: Tallies) -> NDArray[np.float64]:
    """[tokens, tallies]: how much of each token's attention is in each tally when the chunk ends."""
    adds = _adds_to(tallies)
    return adds * float(tallies.decay) ** (adds.sum(0) - adds.cumsum(0))


def _adds_to(tallies: Tallies) -> NDArray[np.bool_]:
    """[tokens, tallies]: whether the token adds to the tally."""
    return tallies.counts[:, None] > np.arange(len(tallies.sums))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
