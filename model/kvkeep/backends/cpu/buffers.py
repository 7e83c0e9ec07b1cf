"""The memory that kernels work in."""

import mmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Backend, Integers

SLACK = 256  # kernels load whole vectors and panels, so they read this far past the end of a row


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed, aligned bytes that go back to the system when they are dropped, as the heap's need not."""
    pages = mmap.mmap(-1, size + SLACK, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, np.uint8)[:size]


class Buffer:
    """Grows to what is asked of it, and forgets its contents when it does."""

    def __init__(self) -> None:
        self.bytes = allocate(1)
        self.address = self.bytes.ctypes.data

    def fit(self, size: int) -> int:
        if size > len(self.bytes):
            self.bytes = allocate(size + size // 2)
            self.address = self.bytes.ctypes.data
        return self.address

    def hold(self, values: NDArray[np.generic]) -> int:
        self.fit(values.nbytes)
        self.bytes[: values.nbytes] = values.reshape(-1).view(np.uint8)
        return self.address


class Arena:
    """Holds weights end to end in large blocks, for which numpy asks the system for huge pages."""

    BLOCK = 64 << 20

    def __init__(self) -> None:
        self._blocks: list[NDArray[np.uint8]] = []
        self._free = np.empty(0, np.uint8)
        self.used = 0

    def add(self, tensor: Tensor) -> int:
        size = tensor.nbytes + -tensor.nbytes % 64
        if size + SLACK > len(self._free):
            self._blocks.append(block := np.zeros(max(self.BLOCK, size + 2 * SLACK), np.uint8))
            self._free = block[-block.ctypes.data % 64 :]
        room, self._free = self._free[: tensor.nbytes], self._free[size:]
        torch.from_numpy(room).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self.used += size
        return room.ctypes.data


class CpuSlab:
    """Entries [layers, kv_heads, slots, 2, row], and for each slot the rotation of its keys."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.capacity, self._shape = capacity, backend.shape
        memory, split = allocate(capacity * backend.slot_bytes), capacity * 4 * backend.shape.head_dim
        self._rotations = memory[:split].view(np.complex64).reshape(capacity, -1)
        stored = torch.from_numpy(memory[split:]).view(backend.precision.kv)
        self._rows = stored.view(self._shape.layers, self._shape.kv_heads, capacity, 2, -1)
        self.rotations_address, self.address = memory.ctypes.data, stored.data_ptr()

    def read(self, slots: Tensor) -> Tensor:
        layers, heads = self._rows.shape[:2]
        flat = torch.arange(layers * heads).view(layers, heads, 1) * self.capacity + slots
        return self._rows.flatten(0, 2).index_select(0, flat.flatten()).unflatten(0, flat.shape)

    def write(self, rows: Tensor, ordinals: Integers) -> None:
        self._rows[:, :, : len(ordinals)] = rows
        self._rotations[: len(ordinals)] = self._shape.rotations(ordinals)
