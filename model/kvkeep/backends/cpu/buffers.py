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

    def add(self, tensor: Tensor) -> int:
        size = tensor.nbytes + -tensor.nbytes % 64
        if size + SLACK > len(self._free):
            self._blocks.append(block := np.zeros(max(self.BLOCK, size + 2 * SLACK), np.uint8))
            self._free = block[-block.ctypes.data % 64 :]
        room, self._free = self._free[: tensor.nbytes], self._free[size:]
        torch.from_numpy(room).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self.used += size
        return room.ctypes.data


class RotationTable:
    """The rotation of every rotary position from 0 up, shared by all sessions. It grows on demand."""

    STEP = 4096

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._rows = shape.rotations(np.arange(0))
        self._address = 0

    def fit(self, positions: int) -> int:
        """Make the table cover this many positions, and return its address."""
        if positions > len(self._rows):
            known, size = self._rows, positions + -positions % self.STEP
            memory = allocate(size * 4 * self._shape.head_dim)
            self._rows, self._address = memory.view(np.complex64).reshape(size, -1), memory.ctypes.data
            self._rows[: len(known)] = known
            self._rows[len(known) :] = self._shape.rotations(np.arange(len(known), size))
        return self._address
