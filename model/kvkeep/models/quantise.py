"""Quantises a model's float matrices as they are loaded, for `--weights`."""

from dataclasses import replace

from kvkeep.backends.formats import INT8, Q4_0, Format
from kvkeep.backends.layers import Block, Linear, Weights
from kvkeep.backends.matrices import as_quantised, parts_of, stack

BLOCK_FORMATS = {"int8": INT8, "int4": Q4_0}


def narrowed(weights: Weights, width: str) -> Weights:
    """The output layer gets 8 bits in either case, since its errors reach the logits directly."""
    if width not in BLOCK_FORMATS:
        return weights
    form, head = BLOCK_FORMATS[width], _linear(weights.head, INT8)

    def block(each: Block) -> Block:
        qkv, out, up, down = (_linear(linear, form) for linear in (each.qkv, each.out, each.up, each.down))
        return Block(qkv, each.attention, out, up, down)

    embedding = weights.embedding
    if width == "int4":  # a 16-bit table would be a large part of such a model
        embedding = parts_of(head.weight)[0] if weights.head.weight is embedding else as_quantised(embedding, INT8)
    return replace(weights, embedding=embedding, blocks=map(block, weights.blocks), head=head)


def _linear(linear: Linear, form: Format) -> Linear:
    return replace(linear, weight=stack([as_quantised(part, form) for part in parts_of(linear.weight)]))
