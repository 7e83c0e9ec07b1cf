"""The cache of `full`, `window`, `sink` and `block`. A new entry takes the slot of the one that it pushes out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Backend, Chunk, Integers, Slab
from kvkeep.backends.shape import SHIFT_TOKENS
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.cache.entry_tensors import SessionFacts
from kvkeep.errors import InputError
from kvkeep.policies.base import LARGEST, Policy, PositionalPolicy, ScoredPolicy


class Staged(NamedTuple):
    read_indices: Integers  # of the chunk's columns
    pinned: NDArray[np.bool_] | None  # for each column; None if all of them will stay
    freed: Integers  # the slots of the entries that the chunk leaves out


class PositionalCache(Cache):
    """A cache in which all heads hold the same tokens, each head in its own `limit` slots of the slab.

    `auto` uses this cache too, with an endless window, until it begins to sum attention.
    """

    def __init__(self, backend: Backend, policy: Policy, slab: Slab | None = None) -> None:
        super().__init__(backend, policy, slab)
        self._window = policy.window if isinstance(policy, PositionalPolicy) else LARGEST
        self._head_starts = np.arange(backend.shape.cache_heads) * self.limit
        # For each entry, oldest first: its read index, and its slot counted from its head's first.
        self._read_indices = self._order = np.empty(0, np.int64)
        self._freed = np.empty(0, np.int64)  # slots that have held an entry. They are used before any new slot is.
        self._held = np.zeros(backend.shape.cache_heads, np.int64)

    def room(self, wanted: int) -> int:
        return (
            min(wanted, self.policy.plain_entries - self.entries) if isinstance(self.policy, ScoredPolicy) else wanted
        )

    def _stage(self, tokens: Sequence[int], read_indices: Integers) -> Chunk:
        is_decoding = len(tokens) == 1 and read_indices.item() == self.tokens_read and not self.is_ahead
        is_simple = is_decoding and (self.tokens_read < self._window or not len(self.pinned.by_request))
        order, starts, pin_ends = self._lay_out_one() if is_simple else self._lay_out(read_indices)
        limit = self.limit
        position = min(self.tokens_read, limit + (self.tokens_read - limit) % SHIFT_TOKENS)
        count = min(self.room(len(starts)), limit + SHIFT_TOKENS - position)
        self._held.fill(len(order))
        return Chunk(
            slab=self.slab,
            tokens=tokens[:count],
            table_row=self.table_row,
            head_starts=self._head_starts,
            held=self._held,
            order=order,
            window_starts=starts[:count],
            pin_ends=pin_ends[:count],
            position_offset=position - len(order),
        )

    def _lay_out(self, read_indices: Integers) -> tuple[Integers, Integers, Integers]:
        """Return a chunk's `order`, `window_starts` and `pin_ends`, for as many of the tokens as one chunk can hold."""
        columns = np.concatenate((self._read_indices, read_indices))
        starts = self.pinned.aged(columns).searchsorted(read_indices - (self._window - 1))
        pinned = self.pinned.covers(columns)

        # Leave out the entries that have left the window for the chunk's first token already.
        seen = pinned.copy()
        seen[starts[0] :] = True
        order = self._order[seen[: self.entries]]
        columns, pinned, starts = columns[seen], pinned[seen], starts - (self.entries - len(order))

        # A chunk can describe one gap: after its leading pinned columns. It ends before a second gap would open.
        leading = len(pinned) if pinned.all() else int(pinned.argmin())
        later = leading + np.flatnonzero(pinned[leading:])
        starts = starts[: starts.searchsorted(later[0], "right")] if len(later) else starts
        self._staged = Staged(columns, pinned, self._order[~seen[: self.entries]])
        return order, starts, np.minimum(starts, leading)

    def _lay_out_one(self) -> tuple[Integers, Integers, Integers]:
        """Lay out a chunk of one token under only the policy's pins, with far fewer calls of numpy than `_lay_out`.

        The cache holds what the last token saw. So at most one entry leaves the window, and all before it are pinned.
        """
        indices, order, newest = self._read_indices, self._order, self._staged_indices
        start = int(indices.searchsorted(self.tokens_read - self._window + 1))
        leaves = start and not any(indices.item(start - 1) in span for span in self.pinned.by_policy)
        pins = start - 1 if leaves else start
        self._staged = Staged(np.concatenate((indices[:pins], indices[start:], newest)), None, order[pins:start])
        starts = np.array([pins])
        return np.concatenate((order[:pins], order[start:])), starts, starts

    def _accept(self, chunk: Chunk, count: int) -> None:
        (columns, pinned, freed), order, rows = self._staged, chunk.order, chunk.fresh[:, :count]
        del self._staged
        if pinned is not None:
            # What stays is what the last token attends to.
            held, stays = len(order), pinned[: len(order) + count]
            stays[chunk.window_starts[count - 1] :] = True
            rows = rows if stays[held:].all() else rows[:, np.flatnonzero(stays[held:])]
            columns, freed = columns[: held + count][stays], np.concatenate((freed, order[~stays[:held]]))
            order = order[stays[:held]]
        added, used = rows.shape[1], len(order) + len(freed) + len(self._freed)
        unused = np.arange(used, len(order) + added)
        free = np.concatenate((freed, self._freed, unused))
        if len(order) + added > self.limit:
            # Only `full` can run out of room, and only on a log that kvkeep did not write.
            raise InputError(
                "the session's log does not fit the model's context; rebuild it under a policy that evicts", "policy"
            )
        self.slab.write(self._head_starts[:, None] + free[:added], rows)
        self._read_indices, self._order, self._freed = columns, np.concatenate((order, free[:added])), free[added:]
        self.entries = len(columns)

    def held(self) -> Integers:
        return self._read_indices

    def contents(self) -> Contents:
        counts, slots = np.full(len(self._head_starts), self.entries), self._slots()
        return Contents(
            counts, self._read_indices, self.slab, slots, self.tokens_read, self.table_row, self.rewritten_at
        )

    def _fill(self, contents: Contents) -> None:
        self._read_indices = contents.read_indices[: self.entries].copy()
        self._order, self._freed = np.arange(self.entries), np.empty(0, np.int64)
        contents.move_to(self.slab, self._slots())

    def inherit(self, contents: Contents, earlier: Policy, session: SessionFacts) -> None:
        common = contents.in_every_head()
        kept = common[self._stays(common, contents.tokens_read)]
        self.fill(replace(contents, extras={}).only(np.isin(contents.all_read_indices(), kept)))

    def release_unpinned(self) -> None:
        stays = self._stays(self._read_indices, self.tokens_read)
        self._freed = np.concatenate((self._order[~stays], self._freed))
        self._read_indices, self._order, self.entries = self._read_indices[stays], self._order[stays], int(stays.sum())

    def _stays(self, read_indices: Integers, tokens_read: int) -> NDArray[np.bool_]:
        return self.pinned.covers(read_indices) | (self.pinned.aged(read_indices) >= tokens_read - self._window)

    def to_reread(self, most: int) -> Integers:
        return self._pinned_and_newest(self._read_indices, most)

    def _slots(self) -> Integers:
        return (self._head_starts[:, None] + self._order).ravel()
