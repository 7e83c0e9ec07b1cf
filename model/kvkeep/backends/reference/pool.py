"""One tensor for all sessions' entries, so that a batch gathers them in one operation."""

import threading
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Integers, StoredRows


class Pool:
    """`rows` is [pages * page_slots, 2, row]. It grows as needed, and freed pages are reused. Padding reads page 0."""

    def __init__(self, backend: Backend) -> None:
        self.page_slots = backend.shape.cache_heads
        size = self.page_slots, 2, backend.row_length
        self.rows = torch.zeros(size, dtype=backend.precision.kv, device=backend.device)
        self.lock = threading.Lock()  # growing replaces `rows`, and a write meanwhile would be lost
        self._free: deque[int] = deque()

    def take(self, slots: int) -> "PoolSlab":
        count = -(-slots // self.page_slots)
        with self.lock:
            if (lacking := count - len(self._free)) > 0:
                size = len(self.rows) // self.page_slots
                added = max(lacking, size // 4)
                self.rows = torch.cat([self.rows, self.rows.new_zeros(added * self.page_slots, *self.rows.shape[1:])])
                self._free.extend(range(size, size + added))
            pages = [self._free.popleft() for _ in range(count)]
        slab = PoolSlab(self, np.array(pages, np.int64))
        weakref.finalize(slab, self._free.extend, pages)
        return slab


class PoolSlab:
    def __init__(self, pool: Pool, pages: Integers) -> None:
        self._pool, self.pages = pool, pages

    def read(self, slots: Integers) -> Tensor:
        return self._pool.rows[self._in_pool(slots)]

    def write(self, slots: Integers, rows: StoredRows) -> None:
        with self._pool.lock:
            self._pool.rows[self._in_pool(slots)] = torch.as_tensor(rows, device=self._pool.rows.device)

    def _in_pool(self, slots: Integers) -> Tensor:
        page, within = np.divmod(slots, self._pool.page_slots)
        return torch.from_numpy(self.pages[page] * self._pool.page_slots + within)
