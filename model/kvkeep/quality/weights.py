"""The size of a model's weights, to set a cache's size against."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor

from kvkeep.models.load import Model, open_checkpoint


def weight_size(model: Model) -> tuple[int, int]:
    """Parameters, and bytes at the checkpoint's width. Masks and second copies in its files do not count."""
    weights = open_checkpoint(str(model.folder)).weights()
    sizes = [(tensor.numel(), tensor.nbytes) for block in weights.blocks for tensor in _tensors(block)]
    ends = {
        id(tensor): tensor
        for part in (weights.embedding, weights.position_table, weights.head)
        for tensor in _tensors(part)
    }
    sizes += [(tensor.numel(), tensor.nbytes) for tensor in ends.values()]
    return sum(count for count, _ in sizes), sum(size for _, size in sizes)


def _tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
