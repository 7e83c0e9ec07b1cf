"""The memory that kernels work in."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.host import SLACK, allocate
from kvkeep.backends.shape import Shape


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


class Arena:
    """Holds weights end to end in large blocks, for which numpy asks the system for huge pages."""

    BLOCK = 64 << 20

    def __init__(self) -> None:
        self._blocks: list[NDArray[np.uint8]] = []
        self._free = np.empty(0, np.uint8)
        self.used = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        """Room for so many bytes, which are zero."""
        padded = size + -size % 64
        if padded + SLACK > len(self._free):
            self._blocks.append(block := np.zeros(max(self.BLOCK, padded + 2 * SLACK), np.uint8))
            self._free = block[-block.ctypes.data % 64 :]
        room, self._free = self._free[:size], self._free[padded:]
        self.used += padded
        return room

    def add(self, tensor: Tensor) -> int:
        room = self.take(tensor.nbytes)
        torch.from_numpy(room).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return room.ctypes.data


class RotationTables:
    """For each kind of layer, the rotation of every rotary position from 0 up. They grow on demand."""

    STEP = 4096

    def __init__(self, shape: Shape) -> None:
        self.rotaries = list(dict.fromkeys(shape.rotaries))
        self._rows = np.empty((len(self.rotaries), 0, shape.head_dim // 2), np.complex64)
        self.address = self.table_bytes = 0

    def fit(self, positions: int) -> None:
        tables, known, pairs = self._rows.shape
        if positions > known:
            size = positions + -positions % self.STEP
            rows = allocate(tables * size * pairs * 8).view(np.complex64).reshape(tables, size, pairs)
            rows[:, :known] = self._rows
            rows[:, known:] = [rotary.rotations(np.arange(known, size)) for rotary in self.rotaries]
            self._rows, self.address, self.table_bytes = rows, rows.ctypes.data, rows[0].nbytes
