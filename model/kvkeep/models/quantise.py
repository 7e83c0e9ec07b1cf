"""Quantises a model's float matrices as they are loaded, for `--weights`."""

from dataclasses import replace

from kvkeep.backends.formats import INT8, Q4_0, Format
from kvkeep.backends.layers import Linear
from kvkeep.backends.matrices import as_quantised, parts_of, stack
from kvkeep.models.blocks import Block, Weights, with_linears

BLOCK_FORMATS = {"int8": INT8, "int4": Q4_0}


def narrowed(weights: Weights, width: str) -> Weights:
    """The output layer gets 8 bits in either case, since its errors reach the logits directly."""
    if width not in BLOCK_FORMATS:
        return weights
    form, head = BLOCK_FORMATS[width], _linear(weights.head, INT8)

    def block(branches: Block) -> Block:
        return tuple(with_linears(branch, lambda linear: _linear(linear, form)) for branch in branches)

    if extra := weights.layer_embedding:  # its table is larger than all the rest of such a model
        extra = replace(extra, table=as_quantised(extra.table, INT8), projection=_linear(extra.projection, INT8))
    embedding = weights.embedding
    if width == "int4":  # a 16-bit table would be a large part of such a model
        embedding = parts_of(head.weight)[0] if weights.head.weight is embedding else as_quantised(embedding, INT8)
    return replace(weights, embedding=embedding, blocks=map(block, weights.blocks), head=head, layer_embedding=extra)


def _linear(linear: Linear, form: Format) -> Linear:
    return replace(linear, weight=stack([as_quantised(part, form) for part in parts_of(linear.weight)]))
