"""Checks that a model's weights have the sizes that its config implies. The kernels rely on that."""

from torch import Tensor

from kvkeep.backends.layers import Convolution, Linear, Norm
from kvkeep.backends.matrices import parts_of
from kvkeep.errors import ModelError
from kvkeep.models.blocks import (
    Branch,
    DeltaNet,
    Experts,
    GatedConvolution,
    LayerInput,
    Mlp,
    SelfAttention,
    Sum,
    Weights,
)


def check_ends(weights: Weights) -> None:
    shape = weights.shape
    expect("embedding", weights.embedding.shape, (shape.vocabulary, shape.width))
    _linear("output layer", weights.head, shape.vocabulary, shape.width)
    if weights.position_table is not None:
        expect("position table", weights.position_table.shape, (shape.context, shape.width))
    if extra := weights.layer_embedding:
        size = shape.depth * extra.norm.weight.numel()
        expect("per-layer embedding", extra.table.shape, (shape.vocabulary, size))
        _linear("per-layer projection", extra.projection, size, shape.width)


def check_branch(branch: Branch, weights: Weights) -> None:
    width = weights.shape.width
    match branch:
        case SelfAttention():
            _attention(branch, weights)
        case GatedConvolution():
            _linear("convolution's input", branch.projection, 3 * width, width)
            _convolution(branch.convolution, width)
            _linear("convolution's output", branch.out, width, width)
        case DeltaNet():
            _delta_net(branch, width)
        case Mlp():
            _mlp(branch, width, branch.down.weight.shape[1])
        case Experts():
            _experts(branch, width)
        case LayerInput():
            size = weights.layer_embedding.norm.weight.numel() if weights.layer_embedding else 0
            _linear("per-layer gate", branch.gate, size, width)
            _linear("per-layer output", branch.out, width, size)
        case Sum():
            _norm("norm of a layer's output", branch.norm, width)
            for each in branch.branches:
                check_branch(each, weights)


def expect(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != expected:
        raise ModelError(f"the {name} has shape {list(found)}, but config.json implies {list(expected)}")


def _attention(branch: SelfAttention, weights: Weights) -> None:
    layer, shape = branch.attention, weights.shape.attention_sizes(branch.attention.is_sliding)
    heads = shape.heads * (1 + branch.is_gated) + 2 * shape.kv_heads * layer.has_kv
    _linear("attention input", branch.qkv, heads * shape.head_dim, shape.width)
    _linear("attention output", branch.out, shape.width, shape.heads * shape.head_dim)
    _vector("attention's sink", layer.sinks, shape.heads)
    for norm in (layer.query_norm, layer.key_norm, layer.value_norm):
        _norm("norm of the queries or keys", norm, shape.head_dim)


def _delta_net(branch: DeltaNet, width: int) -> None:
    rule = branch.rule
    if min(rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim) < 1 or rule.value_heads % rule.key_heads:
        raise ModelError("a delta net's value heads must be a multiple of its key heads, and no size may be 0")
    values = rule.value_heads * rule.value_dim
    channels = 2 * rule.key_heads * rule.key_dim + values
    _linear("delta net's input", branch.projection, channels + values + 2 * rule.value_heads, width)
    _convolution(branch.convolution, channels)
    for vector in (rule.decay_rates, rule.decay_biases):
        _vector("delta net's decay", vector, rule.value_heads)
    _norm("delta net's norm", branch.norm, rule.value_dim)
    _linear("delta net's output", branch.out, width, values)


def _convolution(convolution: Convolution, channels: int) -> None:
    expect("convolution", convolution.weight.shape, (channels, max(2, convolution.weight.shape[-1])))
    _vector("convolution's bias", convolution.bias, channels)


def _mlp(mlp: Mlp, width: int, inner: int) -> None:
    _linear("MLP input", mlp.up, inner * (2 if mlp.up.is_gated else 1), width)
    _linear("MLP output", mlp.down, width, inner)


def _experts(branch: Experts, width: int) -> None:
    count, routing = len(branch.mlps), branch.routing
    if not 1 <= routing.chosen <= count:
        raise ModelError(f"its config gives each token {routing.chosen} experts, and a layer has {count}")
    _linear("router", branch.router, count, width)
    _vector("router's bias", routing.bias, count)
    _vector("experts' scale", routing.gains, count)
    for mlp in branch.mlps:
        _mlp(mlp, width, branch.mlps[0].down.weight.shape[1])
    if len({(*_formats(mlp.up), *_formats(mlp.down)) for mlp in branch.mlps}) > 1:
        raise ModelError("the experts of one layer are stored in different types")


def _formats(linear: Linear) -> list[object]:
    return [
        (part.dtype if isinstance(part, Tensor) else part.format, part.shape[0]) for part in parts_of(linear.weight)
    ]


def _linear(name: str, linear: Linear, outputs: int, inputs: int) -> None:
    expect(name, linear.weight.shape, (outputs, inputs))
    _vector(f"{name}'s bias", linear.bias, outputs)
    _norm(f"{name}'s norm", linear.norm, inputs)


def _norm(name: str, norm: Norm | None, size: int) -> None:
    if norm:
        _vector(name, norm.weight, size)
        _vector(name, norm.bias, size)


def _vector(name: str, vector: Tensor | None, size: int) -> None:
    if vector is not None:
        expect(name, vector.shape, (size,))
