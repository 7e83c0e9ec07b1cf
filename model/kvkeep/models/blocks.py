"""A model described layer by layer: the one form that every family is read into.

A layer is a list of branches. Each in turn reads the hidden state, and its result is added to that.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from kvkeep.backends.layers import Attention, Convolution, DeltaRule, Linear, Norm, Routing
from kvkeep.backends.matrices import Part
from kvkeep.backends.shape import Shape


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear  # the queries, then the keys and values if it has its own, then the gates if it has them
    attention: Attention
    out: Linear
    is_gated: bool = False  # each output is multiplied by the sigmoid of its gate


@dataclass(frozen=True)
class GatedConvolution:
    """out(c * convolution(b * x)), where the projection gives b, c and x."""

    projection: Linear
    convolution: Convolution
    out: Linear


@dataclass(frozen=True)
class DeltaNet:
    """A convolution, the delta rule, a norm for each head, and a gate."""

    projection: Linear  # the queries, keys and values, then the gates, then the rule's logits
    convolution: Convolution
    rule: DeltaRule
    norm: Norm
    out: Linear


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    router: Linear
    routing: Routing
    mlps: tuple[Mlp, ...]  # all of one size, and with the same norm, activation and formats


@dataclass(frozen=True)
class LayerInput:
    """out(gelu(gate(x)) * e), where e is this layer's part of the token's `LayerEmbedding`."""

    layer: int
    gate: Linear
    out: Linear


@dataclass(frozen=True)
class Sum:
    """Branches that all read the same input. Their sum passes through a norm before it joins the hidden state."""

    branches: tuple["Branch", ...]
    norm: Norm | None = None
    gain: float = 1.0  # on the whole hidden state, after that


Branch = SelfAttention | GatedConvolution | DeltaNet | Mlp | Experts | LayerInput | Sum
Block = tuple[Branch, ...]


@dataclass(frozen=True)
class LayerEmbedding:
    """A token's extra input to every layer: (its row of the table + norm(projection(its embedding))) / sqrt(2)."""

    table: Part  # [vocabulary, depth * the norm's size]
    table_gain: float
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class Weights:
    shape: Shape
    embedding: Part  # [vocabulary, width]
    position_table: Tensor | None  # [context, width], where positions are learned
    blocks: Iterable[Block]  # read one at a time, so that a model is never in memory twice
    head: Linear  # its weight may be the very same object as `embedding`
    embedding_gain: float = 1.0
    layer_embedding: LayerEmbedding | None = None


def linears_of(branch: Branch, chosen_only: bool = False) -> Iterator[Linear]:
    """Yield a branch's linear layers. With `chosen_only`, only as many experts' as one token uses."""
    yield from (value for value in vars(branch).values() if isinstance(value, Linear))
    inner: tuple[Branch, ...] = branch.branches if isinstance(branch, Sum) else ()
    if isinstance(branch, Experts):
        inner = branch.mlps[: branch.routing.chosen if chosen_only else None]
    for each in inner:
        yield from linears_of(each, chosen_only)


def with_linears(branch: Branch, change: Callable[[Linear], Linear]) -> Branch:
    """Change each of a branch's linear layers, but for routers: a small error there would choose another expert."""
    if isinstance(branch, Sum):
        return replace(branch, branches=tuple(with_linears(each, change) for each in branch.branches))
    if isinstance(branch, Experts):
        return replace(branch, mlps=tuple(Mlp(change(mlp.up), change(mlp.down)) for mlp in branch.mlps))
    linears = {name: change(value) for name, value in vars(branch).items() if isinstance(value, Linear)}
    return replace(branch, **linears)  # type: ignore[arg-type]
