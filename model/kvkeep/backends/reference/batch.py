"""A step's chunks as padded tensors. Single tokens and longer chunks are padded apart, as two groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Chunk
from kvkeep.backends.reference.pool import SPARE, PoolSlab

QUERY_FIELDS = ("row", "index", "ordinal", "pin_ordinal", "window_start", "pin_start", "pin_end", "slot", "tallies")
UNSEEN = -1


@dataclass
class Group:
    chunks: list[Chunk]
    queries: Tensor  # [QUERY_FIELDS, sessions, tokens]
    columns: Tensor  # [index, ordinal, slot; sessions, held + tokens]
    tally_count: int
    # Filled by the forward pass: what the layers share, and the attention that they add to the tallies.
    shared: dict[object, tuple[Tensor, ...]] = field(default_factory=dict)
    tallied: list[Tensor] = field(default_factory=list)

    @classmethod
    def pad(cls, members: list[tuple[int, Chunk]], sessions: int, held: int, device: torch.device) -> Self:
        """Each member is a chunk and its first row. Padding tokens see only themselves."""
        tokens = max(len(chunk.tokens) for _, chunk in members)
        queries = np.zeros((len(QUERY_FIELDS), sessions, tokens), np.int64)
        columns = np.zeros((3, sessions, held + tokens), np.int64)
        columns[0, :, :held] = UNSEEN
        columns[0, :, held:] = queries[1] = queries[4] = held + np.arange(tokens)
        for member, (first, chunk) in enumerate(members):
            slots, m, n = cast(PoolSlab, chunk.slab).slots, len(chunk.order), len(chunk.tokens)
            own = m + np.arange(n), chunk.ordinals[m:]
            sees = chunk.pin_ordinals, chunk.window_starts, chunk.pin_start, chunk.pin_ends
            targets = np.where(chunk.slots < 0, SPARE, slots[chunk.slots])
            counts = 0 if chunk.tally_counts is None else chunk.tally_counts
            queries[:, member, :n] = np.broadcast_arrays(first + np.arange(n), *own, *sees, targets, counts)
            columns[:, member, :m] = np.arange(m), chunk.ordinals[:m], slots[chunk.order]
            columns[:2, member, held : held + n] = own
        tensors = (torch.from_numpy(table).to(device) for table in (queries, columns))
        return cls([chunk for _, chunk in members], next(tensors), next(tensors), int(queries[-1].max()))

    def __getitem__(self, name: str) -> Tensor:
        return self.queries[QUERY_FIELDS.index(name)]

    def add_to_tallies(self) -> None:
        if not self.tally_count:
            return
        added = torch.stack(self.tallied, 2)  # [sessions, tallies, layers, kv_heads, columns]
        fresh = self.columns.shape[-1] - self.queries.shape[-1]
        for chunk, own in zip(self.chunks, added, strict=False):
            if chunk.tallies is not None:
                m, n, own = len(chunk.order), len(chunk.tokens), own[: len(chunk.tallies)]
                chunk.tallies[: len(own), ..., : m + n] += torch.cat([own[..., :m], own[..., fresh : fresh + n]], -1)


@dataclass
class Batch:
    tokens: Tensor  # [token, place, its row among the groups' padded rows; tokens]
    groups: list[Group]

    @classmethod
    def pad(cls, chunks: Sequence[Chunk], device: torch.device, in_buckets: bool = False) -> Self:
        """`in_buckets` rounds the sizes of a step of single tokens up, so that few shapes occur."""
        firsts = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)]).tolist()
        tokens = np.zeros((3, _power_of_two(firsts[-1]) if in_buckets else firsts[-1]), np.int64)
        groups: list[Group] = []
        for single in (True, False):
            members = [pair for pair in zip(firsts, chunks, strict=False) if (len(pair[1].tokens) == 1) == single]
            if not members:
                continue
            sessions, held = len(members), max(len(chunk.order) for _, chunk in members)
            if in_buckets:
                sessions, held = _power_of_two(sessions), held + -held % 256
            before, group = sum(group["row"].numel() for group in groups), Group.pad(members, sessions, held, device)
            for member, (first, chunk) in enumerate(members):
                steps, padded = np.arange(len(chunk.tokens)), before + member * group.queries.shape[-1]
                tokens[:, first + steps] = chunk.tokens, chunk.place + steps, padded + steps
            groups.append(group)
        return cls(torch.from_numpy(tokens).to(device), groups)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
