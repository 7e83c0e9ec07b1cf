"""Reads the two kinds of quantised weights that models' makers publish in safetensors: FP8 and MXFP4."""

import numpy as np
import torch

from kvkeep.backends.formats import INT8, MXFP4
from kvkeep.backends.matrices import Bytes, Part, Quantised, RowNumbers, encode, in_pieces
from kvkeep.errors import ModelError
from kvkeep.models.tensors import TensorSource, optional

METHODS = ("fp8", "mxfp4")  # as `quant_method` in a config's `quantization_config`
FP8_BLOCK = 128


def read_matrix(tensors: TensorSource, name: str) -> Part:
    """Read a matrix, or a stack of them as one. It stays quantised if it is stored so."""
    if f"{name}_blocks" in tensors:
        return _mxfp4(tensors, name)
    matrix = tensors.matrix(name)
    return _fp8(tensors, name) if isinstance(matrix, torch.Tensor) and matrix.dtype.itemsize == 1 else matrix


def _mxfp4(tensors: TensorSource, name: str) -> Quantised:
    """Regroup the blocks as GGUF has them, which changes no weight.

    Here a byte holds two neighbours. In GGUF the exponent comes first, and byte i holds weights i and i + 16.
    """
    size, scales = tensors[f"{name}_blocks"].shape, tensors[f"{name}_scales"]
    if size != (*scales.shape, MXFP4.weights // 2) or scales.dtype != torch.uint8:
        raise ModelError(f"its tensors {name}_blocks and {name}_scales are not MXFP4 blocks and their scales")

    def read_rows(rows: RowNumbers) -> Bytes:
        pairs = tensors[f"{name}_blocks"].flatten(0, -3).numpy()[rows]
        codes = np.stack((pairs & 15, pairs >> 4), -1).reshape(*pairs.shape[:2], 2, -1)
        exponents = tensors[f"{name}_scales"].flatten(0, -2).numpy()[rows, :, None]
        return np.concatenate((exponents, codes[:, :, 0] | codes[:, :, 1] << 4), -1).reshape(len(rows), -1)

    return Quantised(MXFP4, (size[:-2].numel(), size[-2] * MXFP4.weights), read_rows)


def _fp8(tensors: TensorSource, name: str) -> Quantised:
    """Convert to int8. The stored weights have one scale, or one for each square block."""
    weights, scales = tensors[name], tensors[f"{name}_scale_inv"].float()
    optional(tensors, f"{name.removesuffix('weight')}activation_scale")  # activations get scales of their own
    block = FP8_BLOCK if scales.numel() > 1 else max(weights.shape)
    blocks = [-(-size // block) for size in weights.shape]
    if not weights.is_floating_point() or weights.ndim != 2 or (scales.numel() > 1 and list(scales.shape) != blocks):
        raise ModelError(f"its tensor {name!r} is not FP8 with one scale, or one for each {FP8_BLOCK} by {FP8_BLOCK}")
    outputs, inputs = weights.shape
    by_column = scales.view(blocks)[:, torch.arange(inputs) // block]

    def read_rows(rows: RowNumbers) -> Bytes:
        pieces = (rows[piece] for piece in in_pieces(len(rows), inputs))
        return np.concatenate([encode(tensors[name][each].float() * by_column[each // block], INT8) for each in pieces])

    return Quantised(INT8, (outputs, inputs), read_rows)
