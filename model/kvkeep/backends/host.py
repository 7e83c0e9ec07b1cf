"""K/V in main memory: the CPU backend's caches, and every backend's snapshots."""

import mmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Backend, Integers, StoredRows

SLACK = 256  # kernels load whole vectors and panels, so they read this far past the end of a row


def allocate(size: int) -> NDArray[np.uint8]:
    """Allocate zeroed, page-aligned bytes. Unlike heap memory, they go back to the system as soon as they are freed."""
    pages = mmap.mmap(-1, size + SLACK, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, np.uint8)[:size]


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype).numpy().dtype


class HostSlab:
    def __init__(self, backend: Backend, slots: int) -> None:
        memory = allocate(slots * backend.slot_bytes)
        self._rows = memory.view(numpy_type(backend.precision.kv)).reshape(slots, 2, backend.row_length)
        self.address, self.nbytes = memory.ctypes.data, memory.nbytes

    def read(self, slots: Integers) -> Tensor:
        return torch.from_numpy(self._rows.take(slots, axis=0))

    def write(self, slots: Integers, rows: StoredRows) -> None:
        self._rows[slots] = rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()
