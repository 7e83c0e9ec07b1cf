"""A decoder's weights, in the one form that every architecture is read into and every backend takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from kvkeep.backends.matrices import Matrix, Part
from kvkeep.backends.shape import Shape

Activation = Literal["swiglu", "geglu", "gelu"]


@dataclass(frozen=True)
class Norm:
    """RMS norm or, with a bias, layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Linear:
    """output_norm(activation(norm(x) @ weight.T + bias)): one unit, so that a backend can fuse it."""

    weight: Matrix  # [outputs, inputs]. If gated, it has one format, and the gate's rows come before the value's.
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    output_norm: Norm | None = None

    @property
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")


@dataclass(frozen=True)
class Attention:
    """Takes rows of queries, keys and values side by side. A head's rotary pairs are adjacent channels."""

    layer: int
    scale: float
    reach: int | None = None  # the model's own sliding window, in entries
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Block:
    qkv: Linear
    attention: Attention
    out: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    shape: Shape
    embedding: Part  # [vocabulary, width]
    position_table: Tensor | None  # [context, width], where positions are learned
    blocks: Iterable[Block]  # read one at a time, so that a model is never in memory twice
    head: Linear  # its weight may be the very same object as `embedding`
    embedding_gain: float = 1.0
