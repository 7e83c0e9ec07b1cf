"""The cache of `full`, `window`, `sink` and `block`. A new entry takes the slot of the one that it pushes out.

Rotary attention depends only on distances, so a key keeps one ordinal for life. To close the gap between the pinned
keys and the window, the query meets them at a lower ordinal than its own.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kvkeep.backends.base import Backend, Chunk, Integers
from kvkeep.cache.base import Cache, Contents, common_ticks
from kvkeep.policies.base import LARGEST, Policy

NOTHING = np.empty(0, np.int64)


class PositionalCache(Cache):
    def __init__(self, backend: Backend, policy: Policy, capacity: int) -> None:
        super().__init__(backend, policy, capacity)
        self._window = getattr(policy, "window", LARGEST)
        # Oldest first. The slots in use are always 0 to `entries`, in some order.
        self._ticks = self._ordinals = self._slots = NOTHING

    def make_room(self, wanted: int) -> int:
        return wanted

    def _admit(self, tokens: Sequence[int], ticks: Integers) -> Chunk:
        held, steps = self.entries, np.arange(len(tokens))
        every = np.concatenate((self._ticks, ticks))
        ordinals = np.concatenate((self._ordinals, steps + (self._ordinals[-1] + 1 if held else 0)))
        starts = every.searchsorted(ticks - (self._window - 1))
        pin_start, pin_stop = every.searchsorted((self.pinned.start, self.pinned.stop)).tolist()
        pin_ends = np.minimum(np.maximum(starts, pin_start), pin_stop)
        pin_ordinals = ordinals[pin_ends - 1] + (held + 1) + steps - starts

        # What stays is what the last token sees.
        stays = np.zeros(len(every), bool)
        stays[pin_start : pin_ends[-1]] = stays[starts[-1] :] = True
        self.entries = int(np.count_nonzero(stays))
        if self.entries > self.slab.capacity:
            raise RuntimeError(f"{self.entries} entries do not fit the {self.slab.capacity} reserved")
        slots = np.full(len(tokens), -1)
        slots[stays[held:]] = np.concatenate((self._slots[~stays[:held]], np.arange(held, self.entries)))
        chunk = Chunk(
            self.slab, self._slots, ordinals, tokens, self.place, starts, pin_start, pin_ends, pin_ordinals, slots
        )
        self._ticks, self._ordinals = every[stays], ordinals[stays]
        self._slots = np.concatenate((self._slots, slots))[stays]
        return chunk

    def held(self) -> Integers:
        return self._ticks

    def contents(self) -> Contents:
        rows = self.slab.read(torch.from_numpy(self._slots))
        ticks, ordinals = torch.tensor(self._ticks), torch.tensor(self._ordinals)
        return Contents(
            rows, ticks, ordinals, torch.empty(0, *rows.shape[:3], device=rows.device), self.ticks_read, self.place
        )

    def fill(self, contents: Contents) -> None:
        self._ticks, self._ordinals = contents.ticks.numpy().copy(), contents.ordinals.numpy().copy()
        self.entries, self.ticks_read, self.place = len(self._ticks), contents.ticks_read, contents.place
        self._slots = np.arange(self.entries)
        self.slab.write(contents.rows, self._ordinals)

    def inherit(self, contents: Contents, earlier: Policy) -> None:
        common = common_ticks(contents.ticks)
        pinned = (self.pinned.start <= common) & (common < self.pinned.stop)
        ticks = torch.from_numpy(common[pinned | (common >= contents.ticks_read - self._window)])
        kept = contents.only(torch.isin(contents.ticks, ticks))
        self.fill(Contents(kept.rows, ticks, kept.ordinals, kept.tallies, kept.ticks_read, kept.place))

    def restart(self, most: int) -> Integers:
        again = self._pinned_and_newest(self._ticks, most)
        self._ticks = self._ordinals = self._slots = NOTHING
        self.entries = self.place = 0
        return again
