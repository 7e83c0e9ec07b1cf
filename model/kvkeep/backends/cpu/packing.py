"""Packs weight matrices into the layout that the tile kernels read.

A matrix is [strips per panel, panels, blocks, a block's bytes], padded with zeros. A strip of floats is one block,
[inputs, STRIP]. For a quantised block, see `unpacking.py`. With `READS_ONE_STREAM`, a quantised matrix lies in memory
in the order in which it is read: by panel, then by block, and then by strip.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Floats
from kvkeep.backends.cpu.buffers import Arena
from kvkeep.backends.cpu.target import READS_ONE_STREAM
from kvkeep.backends.cpu.tiles import PANEL, STRIP
from kvkeep.backends.cpu.unpacking import WORD_ORDERS
from kvkeep.backends.formats import Format
from kvkeep.backends.matrices import Bytes, Part, decode

PIECE_BYTES = 1 << 18  # packed at a time, so that the copies on the way stay in the CPU's cache


def panel_order(outputs: int, gated: bool) -> NDArray[np.int64]:
    """For each column of the panels, the output that it holds, or -1 for padding.

    A gated layer's outputs are interleaved, so that each panel holds its columns' gates and then their values.
    """
    parts = np.arange(outputs).reshape(2 if gated else 1, -1)
    width = PANEL // len(parts)
    padded = np.pad(parts, ((0, 0), (0, -parts.shape[1] % width)), constant_values=-1)
    return padded.reshape(len(parts), -1, width).swapaxes(0, 1).ravel()


def in_panel_order(bias: Tensor, gated: bool) -> Tensor:
    return F.pad(bias, (0, 1))[torch.from_numpy(panel_order(len(bias), gated))]


@dataclass(frozen=True)
class Packed:
    strips: Bytes
    kind: Format | torch.dtype
    inputs: int
    depth: int  # the inputs with their padding

    def rows(self, outputs: list[int]) -> Floats:
        """Look rows up in a quantised matrix that is not gated, as an embedding does."""
        assert isinstance(self.kind, Format)
        panel, column = np.divmod(outputs, PANEL)
        starts = column // STRIP * self.strips.strides[0] + panel * self.strips.strides[1]
        blocks = self.strips.ravel("K")[starts[:, None] + self._places[column % STRIP]]
        return decode(blocks, self.kind, self.inputs).numpy()

    @cached_property
    def _places(self) -> NDArray[np.int64]:
        """[STRIP, a row's bytes]: how far each byte lies from its strip's start."""
        assert isinstance(self.kind, Format)
        _, _, blocks, size = self.strips.shape
        numbered = np.arange(blocks * size, dtype="<u4").view(np.uint8).reshape(STRIP, -1, 4)
        digits = [_quantised_strips(np.ascontiguousarray(numbered[..., digit]), self.kind)[0] for digit in range(4)]
        block, byte = np.divmod(np.argsort(np.stack(digits, -1).view("<u4").ravel()).reshape(STRIP, -1), size)
        return block * self.strips.strides[2] + byte


def pack(part: Part, gated: bool, arena: Arena) -> Packed:
    kind, (outputs, inputs) = part.dtype if isinstance(part, Tensor) else part.format, part.shape
    depth = inputs + -inputs % (kind.weights if isinstance(kind, Format) else PANEL)
    read_rows = part.contiguous().view(torch.uint8).numpy().__getitem__ if isinstance(part, Tensor) else part.read_rows
    row_bytes = depth // kind.weights * kind.size if isinstance(kind, Format) else depth * kind.itemsize
    order = panel_order(outputs, gated).reshape(-1, PANEL)
    room, blocks = arena.take(order.size * row_bytes), depth // kind.weights if isinstance(kind, Format) else 1
    if READS_ONE_STREAM and isinstance(kind, Format):
        strips = room.reshape(len(order), blocks, PANEL // STRIP, -1).transpose(2, 0, 1, 3)
    else:
        strips = room.reshape(PANEL // STRIP, len(order), blocks, -1)
    count = max(1, PIECE_BYTES // (PANEL * row_bytes))
    for first in range(0, len(order), count):
        wanted = order[first : first + count].ravel()
        piece = read_rows(np.maximum(wanted, 0))
        piece[wanted < 0] = 0
        packed = _quantised_strips(piece, kind) if isinstance(kind, Format) else _float_strips(piece, kind, depth)
        strips[:, first : first + count] = packed.reshape(-1, PANEL // STRIP, *strips.shape[2:]).swapaxes(0, 1)
    return Packed(strips, kind, inputs, depth)


def _float_strips(rows: Bytes, dtype: torch.dtype, depth: int) -> Bytes:
    numbers = rows.view(f"u{dtype.itemsize}")
    numbers = np.pad(numbers, ((0, 0), (0, depth - numbers.shape[1])))
    return np.ascontiguousarray(numbers.reshape(-1, STRIP, depth).swapaxes(1, 2)).view(np.uint8)


def _quantised_strips(rows: Bytes, form: Format) -> Bytes:
    """Turn rows of blocks into [strips, a strip's bytes]."""
    blocks = rows.reshape(len(rows) // STRIP, STRIP, -1, form.size)

    def side_by_side(start: int, stop: int, size: int) -> Bytes:
        items = blocks[..., start:stop].view(f"u{size}")
        items = items[..., WORD_ORDERS[form]] if size == 4 and form in WORD_ORDERS else items
        return (
            np.ascontiguousarray(items.transpose(0, 2, 3, 1)).reshape(len(blocks), blocks.shape[2], -1).view(np.uint8)
        )

    if form.scale_at is None:
        return side_by_side(0, form.size, 4).reshape(len(blocks), -1)
    scales = side_by_side(form.scale_at, form.scale_at + form.scale_bytes, form.scale_bytes)
    words = side_by_side(0, form.scale_at, 4) if form.scale_at else side_by_side(form.scale_bytes, form.size, 4)
    return np.concatenate((scales, words), -1).reshape(len(blocks), -1)
