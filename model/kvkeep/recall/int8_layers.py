"""Runs the linear layers of a torch module on the CPU backend's int8 product, on the caller's thread."""

import copy
import functools
from itertools import chain
from typing import Any

import numba
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvkeep.backends.cpu.buffers import Arena
from kvkeep.backends.cpu.packing import in_panel_order, pack
from kvkeep.backends.cpu.products import compile_product, times_blocks
from kvkeep.backends.cpu.rounding import ROUNDED_BYTES, group_stride, round_row
from kvkeep.backends.cpu.sources import SOURCES_HASH
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.cpu.vectors import LANES, load, store, store_before
from kvkeep.backends.formats import INPUT_GROUP, INT8
from kvkeep.backends.matrices import as_quantised

BAND = 48  # rows that are rounded together, and then meet each panel of weights
SUMS_STRIDE = 4 * PANEL


def with_int8_layers(module: nn.Module) -> nn.Module:
    """Return a copy of the module whose linear layers are `Int8Linear`. It shares all other weights."""
    arena = Arena()
    replacements: dict[int, Any] = {id(each): each for each in chain(module.parameters(), module.buffers())}
    replacements |= {id(each): Int8Linear(each, arena) for each in module.modules() if type(each) is nn.Linear}
    return copy.deepcopy(module, replacements)


class Int8Linear(nn.Module):
    """A linear layer with int8 weights and inputs. A row's result does not depend on the other rows, bit for bit."""

    def __init__(self, linear: nn.Linear, arena: Arena) -> None:
        super().__init__()
        self.weight, self._outputs = linear.weight, linear.out_features  # some models read their weight's type
        self._packed = pack(as_quantised(linear.weight.detach(), INT8), False, arena)
        bias = torch.zeros(self._outputs) if linear.bias is None else linear.bias.detach()
        self._bias, self._product = in_panel_order(bias, False), compile_product(INT8).address

    def forward(self, x: Tensor) -> Tensor:  # [..., inputs] to [..., outputs]
        strips, depth = self._packed.strips, self._packed.depth
        rows = (x if x.shape[-1] == depth else F.pad(x, (0, depth - x.shape[-1]))).contiguous()
        result = x.new_empty((*x.shape[:-1], self._outputs))
        scratch = torch.empty((BAND + 1) * (SUMS_STRIDE + depth // INPUT_GROUP * ROUNDED_BYTES), dtype=torch.uint8)
        layer = (self._product, strips.ctypes.data, *strips.strides[:2], self._bias.data_ptr(), depth, self._outputs)
        _multiply()(layer, rows.data_ptr(), rows.numel() // depth, result.data_ptr(), scratch.data_ptr())
        return result


@functools.cache
def _multiply() -> Any:
    """Compile the layer's kernel, or load it from Numba's cache. It takes addresses."""
    key = SOURCES_HASH

    def multiply(layer: tuple[int, ...], source: int, count: int, target: int, sums: int) -> None:
        if len(key) == 0:  # never true; it puts `key` in the closure
            return
        product, weights, strip_stride, panel_stride, bias, depth, outputs = layer
        rounded, stride = sums + BAND * SUMS_STRIDE, group_stride(BAND)
        for first in range(0, count, BAND):
            rows = min(BAND, count - first)
            for row in range(rows):
                round_row(rounded + row * ROUNDED_BYTES, stride, source + 4 * (first + row) * depth, depth)
            for column in range(0, outputs, PANEL):
                for row in range(rows):
                    for at in range(0, PANEL, LANES):
                        store(sums + row * SUMS_STRIDE, at, load(bias, column + at))
                panel = weights + column // PANEL * panel_stride
                times_blocks(product, rows, sums, rounded, stride, panel, strip_stride, depth)
                for row in range(rows):
                    own = target + 4 * (first + row) * outputs
                    for at in range(0, min(PANEL, outputs - column), LANES):
                        store_before(own, column + at, load(sums + row * SUMS_STRIDE, at), outputs)

    return numba.njit(nogil=True, error_model="numpy", cache=True)(multiply)
