"""Packs weight matrices into the layout that the tile kernels read.

The layout is [strips per panel, panels, inputs, STRIP], padded with zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.cpu.tiles import PANEL, STRIP
from kvkeep.backends.precision import quantise


def in_panel_order(outputs: Tensor, gated: bool) -> Tensor:
    """Pad [outputs, n] to a whole number of panels.

    A gated layer's outputs are also interleaved, so that each panel holds its columns' gates and then their values.
    """
    parts = outputs.unflatten(0, (2 if gated else 1, -1))
    width = PANEL // len(parts)
    return F.pad(parts, (0, 0, 0, -parts.shape[1] % width)).unflatten(1, (-1, width)).transpose(0, 1).flatten(0, 2)


def pack(weight: Tensor, gated: bool, int8: bool) -> Tensor:
    weight = F.pad(in_panel_order(weight, gated), (0, -weight.shape[1] % PANEL))
    if int8:
        strips = torch.cat([_int8_strips(part) for part in weight.split(32 * PANEL)])
    else:
        strips = weight.unflatten(0, (-1, STRIP)).transpose(1, 2)
    return strips.unflatten(0, (-1, PANEL // STRIP)).transpose(0, 1)


def _int8_strips(weight: Tensor) -> Tensor:
    """Quantise to int8 strips, in which each group's scales come just before its weights."""
    values, scales = (part.unflatten(0, (-1, STRIP)).permute(0, 2, 3, 1).flatten(2) for part in quantise(weight))
    return torch.cat([scales.contiguous().view(torch.int8), values], -1)
