"""One tensor for all sessions' entries, so that a batch gathers them in one operation."""

import threading
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Integers, StoredRows
from kvkeep.backends.precision import Precision

PAGE_SLOTS = 64


class Pool:
    """K/V of one head size, as `rows` [pages * page_slots, 2, row]. Freed pages are reused; padding reads page 0."""

    def __init__(self, precision: Precision, head_dim: int, device: torch.device) -> None:
        self.page_slots = PAGE_SLOTS
        size = self.page_slots, 2, precision.row_length(head_dim)
        self.rows = torch.zeros(size, dtype=precision.kv, device=device)
        self.lock = threading.Lock()  # growing replaces `rows`, and a write meanwhile would be lost
        self.free: deque[int] = deque()

    def gather(self, pages: Tensor, slots: Tensor, is_held: Tensor) -> Tensor:
        """Copy out the rows of `slots` [..., columns], of slabs that have the `pages` [..., the most pages]."""
        rows = pages.gather(-1, slots // self.page_slots) * self.page_slots + slots % self.page_slots
        return self.rows.index_select(0, (rows * is_held).flatten()).unflatten(0, slots.shape)

    def take(self, count: int) -> list[int]:
        """Return `count` free pages. The caller holds the lock."""
        if (lacking := count - len(self.free)) > 0:
            size = len(self.rows) // self.page_slots
            added = max(lacking, size // 4)
            self.rows = torch.cat([self.rows, self.rows.new_zeros(added * self.page_slots, *self.rows.shape[1:])])
            self.free.extend(range(size, size + added))
        return [self.free.popleft() for _ in range(count)]


class PoolSlab:
    """A cache's slots in the pool. Each of its pages is page 0 until it is first written."""

    def __init__(self, pool: Pool, slots: int) -> None:
        self._pool = pool
        self.pages = pages = np.zeros(-(-slots // pool.page_slots), np.int64)
        weakref.finalize(self, lambda: pool.free.extend(pages[pages > 0].tolist()))

    def read(self, slots: Integers) -> Tensor:
        return self._pool.rows[self._in_pool(slots)]

    def write(self, slots: Integers, rows: StoredRows) -> None:
        with self._pool.lock:
            written = np.unique(slots // self._pool.page_slots)
            new = written[self.pages[written] == 0]
            self.pages[new] = self._pool.take(len(new))
            self._pool.rows[self._in_pool(slots)] = torch.as_tensor(rows, device=self._pool.rows.device)

    def _in_pool(self, slots: Integers) -> Tensor:
        page, within = np.divmod(slots, self._pool.page_slots)
        return torch.from_numpy(self.pages[page] * self._pool.page_slots + within)
