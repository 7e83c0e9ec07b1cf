"""One tensor for all sessions' entries, so that a batch gathers them in one operation."""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Integers

SPARE = 0  # the slot that padding reads, and that takes entries which nobody keeps


class Pool:
    """`rows` is [layers, kv_heads, slots, 2, row]. It grows as needed; freed slots are reused."""

    def __init__(self, backend: Backend) -> None:
        size = (backend.shape.layers, backend.shape.kv_heads, 1, 2, backend.row_length)
        self.rows = torch.zeros(size, dtype=backend.precision.kv, device=backend.device)
        self._free: deque[int] = deque()

    def take(self, count: int) -> "PoolSlab":
        if (lacking := count - len(self._free)) > 0:
            layers, heads, size, *row = self.rows.shape
            added = max(lacking, size // 4)
            self.rows = torch.cat([self.rows, self.rows.new_zeros(layers, heads, added, *row)], 2)
            self._free.extend(range(size, size + added))
        slots = [self._free.popleft() for _ in range(count)]
        slab = PoolSlab(self, np.array(slots, np.int64))
        weakref.finalize(slab, self._free.extend, slots)
        return slab


class PoolSlab:
    def __init__(self, pool: Pool, slots: Integers) -> None:
        self._pool, self.slots, self.capacity = pool, slots, len(slots)

    def read(self, slots: Tensor) -> Tensor:
        rows = self._pool.rows
        layer, head = torch.arange(rows.shape[0])[:, None, None], torch.arange(rows.shape[1])[:, None]
        return rows[layer, head, torch.from_numpy(self.slots)[slots.cpu()]]

    def write(self, rows: Tensor, ordinals: Integers) -> None:
        self._pool.rows[:, :, torch.from_numpy(self.slots[: len(ordinals)])] = rows.to(self._pool.rows.device)
