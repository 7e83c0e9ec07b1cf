"""The cache of `full`, `window`, `sink` and `block`. A new entry takes the slot of the one that it pushes out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Integers
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.cache.showing import Source
from kvkeep.errors import InputError
from kvkeep.policies.base import LARGEST, Policy

# Rotary attention depends only on distances. So once the cache is full, all rotary positions are shifted back after
# every so many tokens, and a small table of rotations serves a stream of any length.
SHIFT_TOKENS = 2048


class PositionalCache(Cache):
    """All heads hold the same tokens, each head in its own `capacity` slots of the slab."""

    def __init__(self, backend: Backend, policy: Policy, capacity: int) -> None:
        super().__init__(backend, policy, capacity)
        self._window = getattr(policy, "window", LARGEST)
        self._head_starts = np.arange(backend.shape.cache_heads) * capacity
        # For each entry, oldest first: its read index, and its slot counted from its head's first.
        self._read_indices = self._order = np.empty(0, np.int64)
        self._free = np.arange(capacity)

    def _stage(self, tokens: Sequence[int], read_indices: Integers) -> Chunk:
        columns = np.concatenate((self._read_indices, read_indices))
        starts = columns.searchsorted(read_indices - (self._window - 1))
        pinned = self.is_pinned(columns)

        # Leave out the entries that have left the window for the chunk's first token already.
        seen = pinned.copy()
        seen[starts[0] :] = True
        order = self._order[seen[: self.entries]]
        columns, pinned, starts = columns[seen], pinned[seen], starts - (self.entries - len(order))

        # A chunk can describe one gap: after its leading pinned columns. It ends before a second gap would open.
        leading = len(pinned) if pinned.all() else int(pinned.argmin())
        later = leading + np.flatnonzero(pinned[leading:])
        count = int(starts.searchsorted(later[0], "right")) if len(later) else len(tokens)

        limit = self.policy.limit or self.backend.shape.context
        position = min(self.tokens_read, limit + (self.tokens_read - limit) % SHIFT_TOKENS)
        count = min(count, limit + SHIFT_TOKENS - position)
        self._staged = columns, pinned, self._order[~seen[: self.entries]]
        return Chunk(
            slab=self.slab,
            tokens=tokens[:count],
            table_row=self.table_row,
            head_starts=self._head_starts,
            held=np.full(len(self._head_starts), len(order)),
            order=order,
            window_starts=starts[:count],
            pin_ends=np.minimum(starts[:count], leading),
            position_offset=position - len(order),
        )

    def _accept(self, chunk: Chunk, count: int) -> None:
        (columns, pinned, freed), held = self._staged, len(chunk.order)
        del self._staged
        # What stays is what the last token attends to.
        stays = pinned[: held + count]
        stays[chunk.window_starts[count - 1] :] = True
        new = np.flatnonzero(stays[held:])
        free = np.concatenate((freed, chunk.order[~stays[:held]], self._free))
        if len(new) > len(free):
            # Only `full` can run out of room, and only on a log that kvkeep did not write.
            raise InputError(
                "the session's log does not fit the model's context; rebuild it under a policy that evicts", "policy"
            )
        rows = chunk.fresh if len(new) == len(chunk.tokens) else chunk.fresh[:, new]
        self.slab.write(self._head_starts[:, None] + free[: len(new)], rows)
        self._read_indices = columns[: held + count][stays]
        self._order, self._free = np.concatenate((chunk.order[stays[:held]], free[: len(new)])), free[len(new) :]
        self.entries = len(self._order)

    def held(self) -> Integers:
        return self._read_indices

    def contents(self) -> Contents:
        counts, slots = np.full(len(self._head_starts), self.entries), self._slots()
        return Contents(
            counts, self._read_indices, self.slab, slots, self.tokens_read, self.table_row, self.rewritten_at
        )

    def _fill(self, contents: Contents) -> None:
        self._read_indices = contents.read_indices[: self.entries].copy()
        self._order, self._free = np.arange(self.entries), np.arange(self.entries, self.capacity)
        contents.move_to(self.slab, self._slots())

    def inherit(self, contents: Contents, earlier: Policy, source: Source) -> None:
        common = contents.in_every_head()
        kept = common[self.is_pinned(common) | (common >= contents.tokens_read - self._window)]
        self.fill(replace(contents, extras={}).only(np.isin(contents.all_read_indices(), kept)))

    def to_reread(self, most: int) -> Integers:
        return self._pinned_and_newest(self._read_indices, most)

    def _slots(self) -> Integers:
        return (self._head_starts[:, None] + self._order).ravel()
