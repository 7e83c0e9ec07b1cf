"""The size of a model's weights, to set a cache's size against."""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor

from kvkeep.backends.matrices import Part, Quantised, Stack, parts_of
from kvkeep.models.load import Model, open_model_files


def weight_size(model: Model) -> tuple[int, int]:
    """Parameters, and bytes at the stored width. Masks and second copies in its files do not count."""
    weights = open_model_files(model.name).weights()
    sizes = [_size(tensor) for block in weights.blocks for tensor in _tensors(block)]
    ends = {
        id(tensor): tensor
        for part in (weights.embedding, weights.position_table, weights.layer_embedding, weights.head)
        for tensor in _tensors(part)
    }
    sizes += [_size(tensor) for tensor in ends.values()]
    return sum(count for count, _ in sizes), sum(size for _, size in sizes)


def _size(part: Part) -> tuple[int, int]:
    count = math.prod(part.shape)
    return count, part.nbytes if isinstance(part, Tensor) else count * part.format.size // part.format.weights


def _tensors(part: object) -> Iterator[Part]:
    if isinstance(part, Tensor | Quantised | Stack):
        yield from parts_of(part)
    elif isinstance(part, tuple):
        for each in part:
            yield from _tensors(each)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
