"""A forward and a backward pass with the whole cache, which show how much each head's output matters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvkeep.backends.layers import Attention
from kvkeep.backends.matrices import as_floats, take_rows
from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.attention import Turning, rotate
from kvkeep.backends.reference.backend import ReferenceBackend
from kvkeep.errors import InputError
from kvkeep.models.blocks import Branch, SelfAttention, Sum, Weights
from kvkeep.models.decoder import Step, build_block

LOGIT_ROWS, STRETCH_TOKENS = 256, 32


class Trace(NamedTuple):
    """One layer's attention over a passage."""

    queries: Tensor  # [kv_heads, query heads of each, tokens, head_dim], scaled and rotated
    keys: Tensor  # [kv_heads, tokens, head_dim], rotated
    values: Tensor
    visible: Tensor  # [tokens, tokens]: the keys that each query may attend to
    outputs: Tensor  # shaped like the queries


class TracingBackend(ReferenceBackend):
    """The reference backend's layers in float32. Each reads a whole passage, and a growing one leaves a trace."""

    trace: Trace

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights.shape, Precision(torch.float32, torch.float32), device, None)
        self._dtype, self._has_narrow_products = torch.float32, False
        self._rounds_inputs = False  # rounding has no gradient

    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        shape = self.shape.attention_sizes(attention.is_sliding)
        query_norm, key_norm, value_norm = map(
            self._norm, (attention.query_norm, attention.key_norm, attention.value_norm)
        )
        turning = Turning.of(shape.rotaries[attention.layer], self.device)
        reach = shape.longest_distance if attention.is_sliding else attention.reach

        def apply(qkv: Tensor, positions: Tensor) -> Tensor:
            heads = qkv.unflatten(1, (-1, shape.head_dim)).transpose(0, 1)
            queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
            scales = attention.scale * (1 + attention.growth * (positions // attention.growth_period).log1p())
            queries, values = rotate(query_norm(queries) * scales[:, None], positions, turning), value_norm(values)
            keys, distances = rotate(key_norm(keys), positions, turning), positions[:, None] - positions
            visible = (distances >= 0) & (distances < (reach or len(positions)))
            mask = {"attn_mask": visible} if reach else {"is_causal": True}
            outputs = F.scaled_dot_product_attention(
                queries[None], keys[None], values[None], scale=1, enable_gqa=True, **mask
            )[0].unflatten(0, (shape.kv_heads, -1))
            if not attention.is_sliding:
                self.trace = Trace(queries.unflatten(0, (shape.kv_heads, -1)), keys, values, visible, outputs)
            return outputs.flatten(0, 1).transpose(0, 1).flatten(1)

        return apply

    def _recurrent(self, run: Callable[..., Any], layer: object, size: tuple[int, ...]) -> Callable[..., Any]:
        """The backward pass computes each stretch again, so that the state of every token is never held at once."""

        def apply(*arguments: Tensor) -> Tensor:
            state, parts = torch.zeros(1, *size, device=self.device), []
            for inputs in zip(*(x[None].split(STRETCH_TOKENS, 1) for x in arguments[:-1]), strict=True):
                last = torch.tensor([[inputs[0].shape[1] - 1]], device=self.device)
                outputs, after = checkpoint(run, layer, *inputs, state, last, use_reentrant=False)
                state = after[:, 0]
                parts.append(outputs[0])
            return torch.cat(parts)

        return apply


def check_traceable(weights: Weights) -> None:
    """Refuse a model that `Tracer` cannot take one layer at a time, or whose attention `head_costs` cannot model."""

    def refuse(part: str) -> NoReturn:
        problem = f"a model with {part} cannot be calibrated"
        raise InputError(f"{problem}; fade works on it all the same, with shares that are estimated", "model")

    if weights.layer_embedding:
        refuse("per-layer embeddings")
    for attention in (each for block in weights.blocks for each in _attentions(block)):
        if not attention.has_kv:
            refuse("layers that share K/V")
        if attention.sinks is not None:
            refuse("learned attention sinks")


def _attentions(branches: Iterable[Branch]) -> Iterator[Attention]:
    for branch in branches:
        if isinstance(branch, SelfAttention):
            yield branch.attention
        elif isinstance(branch, Sum):
            yield from _attentions(branch.branches)


class Tracer:
    """Runs the model with gradients. It holds the weights as stored, and only one layer's activations at a time."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self._weights, self._blocks, self._backend = weights, list(weights.blocks), TracingBackend(weights, device)
        self._random = torch.Generator(device).manual_seed(0)

    def layers(self, tokens: Sequence[int], start: int) -> Iterator[tuple[int, Trace, Tensor]]:
        """Yield each growing layer's number, trace and gradient, from the last layer to the first.

        The gradient is that of the log-likelihood of tokens drawn from the model's own predictions after position
        `start`, with respect to the trace's outputs. Its square estimates the Fisher information.
        """
        weights, backend, growing = self._weights, self._backend, self._weights.shape.growing_layers
        positions = torch.arange(len(tokens), device=backend.device)
        x = as_floats(take_rows(weights.embedding, torch.tensor(tokens)), torch.float32) * weights.embedding_gain
        x = x if weights.position_table is None else x + weights.position_table[: len(tokens)]
        inputs = [x.to(backend.device)]
        for block in self._blocks:
            inputs.append(build_block(block, backend)(inputs[-1], Step(positions)))
        gradient = self._final_gradient(inputs.pop(), start)
        for layer, block in reversed(list(enumerate(self._blocks))):
            x = inputs.pop().requires_grad_()
            result = build_block(block, backend)(x, Step(positions))
            if layer not in growing:
                (gradient,) = torch.autograd.grad(result, [x], gradient)
                continue
            gradient, of_outputs = torch.autograd.grad(result, [x, backend.trace.outputs], gradient)
            yield growing.index(layer), Trace(*(tensor.detach() for tensor in backend.trace)), of_outputs

    def _final_gradient(self, hidden: Tensor, start: int) -> Tensor:
        head, hidden = self._backend.linear(self._weights.head), hidden.requires_grad_()
        for first in range(start, len(hidden), LOGIT_ROWS):
            logprobs = head(hidden[first : first + LOGIT_ROWS]).log_softmax(-1)
            drawn = torch.multinomial(logprobs.detach().exp(), 1, generator=self._random)
            logprobs.gather(1, drawn).sum().backward()
        assert hidden.grad is not None
        return hidden.grad
