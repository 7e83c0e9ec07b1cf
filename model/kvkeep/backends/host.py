"""K/V in main memory: the CPU backend's caches."""

import contextlib
import ctypes
import mmap
import platform
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Integers, StoredRows
from kvkeep.backends.precision import Precision

SLACK = 256  # kernels load whole vectors and panels, so they read this far past the end of a row
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # the module mmap has it only from Python 3.13 on
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def allocate(size: int, is_sparse: bool = False) -> NDArray[np.uint8]:
    """Allocate zeroed, page-aligned bytes.

    A page takes memory only once it is written, and all go back to the system as soon as the array is freed. A sparse
    array may be larger than the machine's memory, and gets no huge pages, which one written byte would fill.
    """
    pages = mmap.mmap(-1, size + SLACK, mmap.MAP_PRIVATE | (MAP_NORESERVE if is_sparse else 0))
    if is_sparse and sys.platform == "linux":
        with contextlib.suppress(OSError):  # the kernel has no huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)[:size]


def trim_heap() -> None:
    """Give the heap's free pages back to the system, which glibc does by itself only for those at its end."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype).numpy().dtype


class HostSlab:
    def __init__(self, precision: Precision, head_dim: int, slots: int) -> None:
        memory = allocate(slots * precision.slot_bytes(head_dim), is_sparse=True)
        self._rows = memory.view(numpy_type(precision.kv)).reshape(slots, 2, precision.row_length(head_dim))
        self.address = memory.ctypes.data

    def read(self, slots: Integers) -> Tensor:
        return torch.from_numpy(self._rows.take(slots, axis=0))

    def write(self, slots: Integers, rows: StoredRows) -> None:
        self._rows[slots] = rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()
