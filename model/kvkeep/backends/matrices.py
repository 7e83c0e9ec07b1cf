"""A weight matrix [outputs, inputs] is a float tensor, or quantised, or several of those one above the other."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.formats import INPUT_GROUP, INT8, Format
from kvkeep.backends.precision import quantise
from kvkeep.errors import ModelError

Bytes = NDArray[np.uint8]
RowNumbers = NDArray[np.int64]
PIECE_WEIGHTS = 1 << 21  # converted at a time, so that a large matrix is never in memory as float32


@dataclass(frozen=True, eq=False)
class Quantised:
    format: Format
    shape: tuple[int, int]
    # Gives the blocks of these rows, as [rows, bytes of a row]. A backend reads a few at a time, and then frees them.
    read_rows: Callable[[RowNumbers], Bytes]

    def read(self, rows: slice = slice(None)) -> Bytes:
        return self.read_rows(np.arange(*rows.indices(self.shape[0])))


Part = Tensor | Quantised


@dataclass(frozen=True)
class Stack:
    """Parts that differ in format. A GGUF file often has more bits for a layer's values than for its keys."""

    parts: tuple[Part, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]


Matrix = Part | Stack


def parts_of(matrix: Matrix) -> tuple[Part, ...]:
    return matrix.parts if isinstance(matrix, Stack) else (matrix,)


def size_in_bytes(matrix: Matrix) -> int:
    return sum(
        part.nbytes if isinstance(part, Tensor) else math.prod(part.shape) * part.format.size // part.format.weights
        for part in parts_of(matrix)
    )


def take_rows(part: Part, rows: Tensor | slice) -> Part:
    if isinstance(part, Tensor):
        return part[rows]
    numbers = rows.numpy() if isinstance(rows, Tensor) else np.arange(*rows.indices(part.shape[0]))
    return Quantised(part.format, (len(numbers), part.shape[1]), lambda wanted: part.read_rows(numbers[wanted]))


def stack(parts: Sequence[Part]) -> Matrix:
    if len({part.shape[1] for part in parts}) > 1:
        raise ModelError("the matrices of one layer take different numbers of inputs")
    runs = itertools.groupby(parts, lambda part: part.dtype if isinstance(part, Tensor) else part.format)
    joined = tuple(_join(list(run)) for _, run in runs)
    return joined[0] if len(joined) == 1 else Stack(joined)


def _join(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    if quantised := [part for part in parts if isinstance(part, Quantised)]:
        return Quantised(quantised[0].format, Stack(tuple(parts)).shape, partial(_read_joined, quantised))
    return torch.cat([part for part in parts if isinstance(part, Tensor)])


def _read_joined(parts: list[Quantised], rows: RowNumbers) -> Bytes:
    form, first = parts[0].format, 0
    blocks = np.empty((len(rows), -(-parts[0].shape[1] // form.weights) * form.size), np.uint8)
    for part in parts:
        inside = (first <= rows) & (rows < first + part.shape[0])
        if inside.any():
            blocks[inside] = part.read_rows(rows[inside] - first)
        first += part.shape[0]
    return blocks


def in_pieces(rows: int, inputs: int) -> list[slice]:
    size = max(1, PIECE_WEIGHTS // inputs)
    return [slice(first, first + size) for first in range(0, rows, size)]


def encode(weight: Tensor, form: Format) -> Bytes:
    """Round float rows to blocks. A last block that is not whole is filled with zeros."""
    if form is INT8:
        values, scales = quantise(weight)
        return torch.cat([scales.view(torch.uint8), values.view(torch.uint8)], -1).flatten(1).numpy()
    import gguf

    padded = F.pad(weight.float(), (0, -weight.shape[1] % form.weights))
    return gguf.quantize(padded.numpy(), gguf.GGMLQuantizationType[form.name])


def decode(blocks: Bytes, form: Format, inputs: int) -> Tensor:
    """The inverse of `encode`, to float32."""
    if form is INT8:
        rows = torch.from_numpy(blocks).unflatten(1, (-1, form.size))
        scales = rows[..., :2].contiguous().view(torch.bfloat16).float()
        return (rows[..., 2:].view(torch.int8) * scales).flatten(1)[:, :inputs]
    import gguf

    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[form.name]))[:, :inputs]


def as_quantised(part: Part, form: Format) -> Quantised:
    """A part that is quantised already stays as it is."""
    if isinstance(part, Quantised):
        return part
    rows, inputs = part.shape

    def read_rows(wanted: RowNumbers) -> Bytes:
        return np.concatenate([encode(part[wanted[piece]], form) for piece in in_pieces(len(wanted), inputs)])

    return Quantised(form, (rows, inputs), read_rows)


def as_floats(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Always a copy."""
    result, first = torch.empty(matrix.shape, dtype=dtype), 0
    for part in parts_of(matrix):
        target, first = result[first : first + part.shape[0]], first + part.shape[0]
        if isinstance(part, Tensor):
            target.copy_(part)
            continue
        for piece in in_pieces(*part.shape):
            target[piece] = decode(part.read(piece), part.format, part.shape[1])
    return result


def round_inputs(x: Tensor) -> Tensor:
    """Round activations [tokens, inputs] as the CPU kernels do before a product with quantised weights."""
    groups = F.pad(x, (0, -x.shape[1] % INPUT_GROUP)).unflatten(1, (-1, INPUT_GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups / scales).round() * scales).flatten(1)[:, : x.shape[1]]
