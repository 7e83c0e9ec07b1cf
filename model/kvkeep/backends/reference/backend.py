"""The plain torch backend: the reference for the tuned kernels, and the way to run on CUDA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Floats, LinearLayer, Slab
from kvkeep.backends.codebook import Codebook
from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.formats import INT8
from kvkeep.backends.layers import (
    CLAMPED_SWIGLU_SLOPE,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Gate,
    Linear,
    Norm,
    Routing,
)
from kvkeep.backends.matrices import Part, as_floats, parts_of, round_inputs
from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.attention import Turning, attend
from kvkeep.backends.reference.batch import Batch
from kvkeep.backends.reference.experts import mix
from kvkeep.backends.reference.graphs import CudaCapture, Graphs
from kvkeep.backends.reference.pool import Pool, PoolSlab
from kvkeep.backends.reference.recurrent import convolve, scan
from kvkeep.backends.shape import Shape

Layer = TypeVar("Layer", Attention, Convolution, DeltaRule, Routing)


class ReferenceBackend(Backend):
    """The backend in plain torch. On a CPU it computes in float64, so that the order of its sums does not show.

    It rounds the inputs of quantised weights, as the kernels do. On CUDA it does not: there matrix products run at the
    weights' width, or for quantised ones in bfloat16, and the rest in float32.
    """

    def __init__(self, shape: Shape, precision: Precision, device: torch.device, threads: int | None) -> None:
        super().__init__(shape, precision)
        self.name, self.device = f"reference-{device.type}", device
        cuda = device.type == "cuda"
        self._dtype, self.tally_dtype = (torch.float32, np.float32) if cuda else (torch.float64, np.float64)
        self.capture = CudaCapture() if cuda else None
        self._rounds_inputs, self._has_narrow_products = not cuda, cuda
        self._make_pools()
        self._turning = cache(partial(Turning.of, device=device))
        if cuda:
            self.step_tokens = (1024, 256)
        if threads:
            torch.set_num_threads(threads)

    def _make_pools(self) -> None:
        """Make the pool of the growing layers' K/V, and that of the sliding layers'."""
        head_dims = (self.shape.attention_sizes(is_sliding).head_dim for is_sliding in (False, True))
        self._pools = [Pool(self.precision, head_dim, self.device) for head_dim in head_dims]

    def use_codebooks(self, codebooks: Sequence[Codebook]) -> None:
        super().use_codebooks(codebooks)
        self._make_pools()

    def slab(self, slots: int, is_sliding: bool = False) -> Slab:
        return PoolSlab(self._pools[is_sliding], slots)

    def recurrent_state(self) -> Tensor:
        return torch.zeros(self.recurrent_floats, device=self.device)

    def embedding(self, tokens: Part, position_table: Tensor | None, gain: float) -> Callable[[Any], Any]:
        dtype = tokens.dtype if isinstance(tokens, Tensor) else self._product_dtype(tokens)
        table = as_floats(tokens, dtype).to(self.device)
        learned = None if position_table is None else position_table.to(self.device, copy=True)

        def embed(batch: Batch) -> Tensor:
            x = table[batch.tokens[0]].to(self._dtype) * gain
            return x if learned is None else x + learned[batch.tokens[1]]

        return embed

    def linear(self, linear: Linear) -> LinearLayer:
        norm, activation, limit, is_gated = self._norm(linear.norm), linear.activation, linear.limit, linear.is_gated
        products = [self._product(part) for part in parts_of(linear.weight)]
        bias = None if linear.bias is None else linear.bias.to(self.device, self._dtype, copy=True)

        def apply(x: Tensor, onto: Tensor | None = None) -> Tensor:
            x = norm(x)
            x = products[0](x) if len(products) == 1 else torch.cat([product(x) for product in products], -1)
            x = x.to(self._dtype) if bias is None else x + bias
            if activation:
                x = _activate(activation, limit, *(x.chunk(2, -1) if is_gated else (x, x)))
            return x if onto is None else onto + x

        return apply

    def experts(self, routing: Routing, ups: Sequence[Linear], downs: Sequence[Linear]) -> Callable[..., Any]:
        self.capture = None  # which experts run depends on the tokens, so a step cannot be replayed as a graph
        routing = self._on_device(routing)
        pairs = zip(map(self.linear, ups), map(self.linear, downs), strict=True)
        experts = [lambda x, up=up, down=down: down(up(x)) for up, down in pairs]

        def apply(x: Tensor, logits: Tensor, onto: Tensor | None = None) -> Tensor:
            x = mix(routing, experts, x, logits)
            return x if onto is None else onto + x

        return apply

    def gate(self, kind: Gate, limit: float = 0.0) -> Callable[[Any, Any], Any]:
        return lambda gates, values: _activate(kind, limit, gates, values)

    def norm(self, norm: Norm | None, gain: float = 1.0) -> LinearLayer:
        normalise, size = self._norm(norm), len(norm.weight) if norm else 1

        def apply(x: Tensor, onto: Tensor | None = None) -> Tensor:
            x = normalise(x.unflatten(1, (-1, size))).flatten(1)
            x = x if onto is None else onto + x
            return x if gain == 1 else x * gain

        return apply

    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        shape = self.shape.attention_sizes(attention.is_sliding)
        cache_heads = attention.layer * shape.kv_heads + torch.arange(shape.kv_heads, device=self.device)
        query_norm, key_norm, value_norm = map(
            self._norm, (attention.query_norm, attention.key_norm, attention.value_norm)
        )
        layer, turning = self._on_device(attention), self._turning(shape.rotaries[attention.layer])

        def apply(qkv: Tensor, batch: Batch) -> Tensor:
            heads, view = qkv.unflatten(1, (-1, shape.head_dim)), batch.views[layer.is_sliding]
            pool, codec = self._pools[layer.is_sliding], self.codecs[layer.is_sliding]
            queries = query_norm(heads[:, : shape.heads]) * layer.scale
            if layer.has_kv:
                keys, values = heads[:, shape.heads :].chunk(2, 1)
                key_rows = codec.encode(key_norm(keys), KEY, cache_heads)
                value_rows = codec.encode(value_norm(values), VALUE, cache_heads)
                view.fresh.append(torch.stack([key_rows, value_rows], 2).transpose(0, 1))
                if view.wants_queries:
                    view.queries.append(queries.transpose(0, 1))
            queries, fresh = queries.unflatten(1, (shape.kv_heads, -1)), view.fresh[layer.layer]
            decode = partial(codec.decode, heads=cache_heads[:, None, None])
            return view.unpadded([attend(layer, queries, fresh, pool, group, turning, decode) for group in view.groups])

        return apply

    def convolution(self, convolution: Convolution) -> Callable[[Any, Any], Any]:
        channels, taps = convolution.weight.shape
        return self._recurrent(convolve, self._on_device(convolution), (taps - 1, channels))

    def delta_rule(self, rule: DeltaRule) -> Callable[[Any, Any, Any], Any]:
        return self._recurrent(scan, self._on_device(rule), (rule.value_heads, rule.key_dim, rule.value_dim))

    def _recurrent(self, run: Callable[..., Any], layer: object, size: tuple[int, ...]) -> Callable[..., Any]:
        """Make a layer from a function of `recurrent.py`, whose state has this size for each session."""
        first = self._reserve_state(math.prod(size))

        def apply(*arguments: Any) -> Tensor:
            (*inputs, batch), parts = arguments, []
            for group in batch.groups:
                state = group.inputs["recurrent"][:, first : first + math.prod(size)].unflatten(1, size)
                outputs, after = run(layer, *(x[group.inputs["row"]] for x in inputs), state, group.inputs["kept"])
                parts.append(outputs.flatten(0, 1))
                group.states.append(after.flatten(2))
            return batch.unpadded(parts)

        return apply

    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        def run(batch: Batch) -> Tensor:
            batch.clear_results()
            return forward(batch).float()

        graphs = Graphs(run, lambda step: self.capture(step) if self.capture else step)

        def read(chunks: Sequence[Chunk]) -> Floats:
            count = sum(len(chunk.tokens) for chunk in chunks)
            graphed = self.capture is not None and count == len(chunks)
            batch = Batch.pad(chunks, self.device, in_buckets=graphed)
            hidden = graphs.run(batch, [pool.rows for pool in self._pools]) if graphed else run(batch)
            batch.hand_back(chunks)
            return hidden[:count].cpu().numpy()

        return read

    def projector(self, head: LinearLayer) -> Callable[[Floats], Floats]:
        return lambda hidden: head(torch.from_numpy(hidden).to(self.device, self._dtype)).float().cpu().numpy()

    def _product_dtype(self, part: Part) -> torch.dtype:
        """Quantised weights are never widened to float16, whose range is too small for some models' activations."""
        if not self._has_narrow_products:
            return self._dtype
        return part.dtype if isinstance(part, Tensor) else torch.bfloat16

    def _product(self, part: Part) -> Callable[[Tensor], Tensor]:
        dtype, inputs = self._product_dtype(part), part.shape[1]
        prepare = round_inputs if self._rounds_inputs and not isinstance(part, Tensor) else lambda x: x.to(dtype)
        if isinstance(part, Tensor) or part.format is not INT8:
            held = as_floats(part, dtype).to(self.device)
            return lambda x: F.linear(prepare(x), held)
        # int8 is simple enough to decode at each call, which halves its memory.
        blocks = torch.from_numpy(part.read()).unflatten(1, (-1, INT8.size)).to(self.device)
        values, scales = blocks[..., 2:].view(torch.int8), blocks[..., :2].contiguous().view(torch.bfloat16)
        return lambda x: F.linear(prepare(x), (values * scales.to(dtype)).flatten(1)[:, :inputs])

    def _norm(self, norm: Norm | None) -> Callable[[Tensor], Tensor]:
        if norm is None:
            return lambda x: x
        weight, eps = norm.weight.to(self.device, self._dtype, copy=True), norm.eps
        if norm.bias is None:
            return lambda x: F.rms_norm(x, weight.shape, weight, eps)
        bias = norm.bias.to(self.device, self._dtype, copy=True)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)

    def _on_device(self, layer: Layer) -> Layer:
        """Copy a layer's own tensors to the device."""
        values = {field.name: getattr(layer, field.name) for field in fields(layer)}
        tensors: dict[str, Any] = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            tensors[name] = tensor.to(self.device, self._dtype, copy=True)
        return replace(layer, **tensors)


def _activate(activation: Activation, limit: float, x: Tensor, values: Tensor) -> Tensor:
    """Apply an activation to x. Only a gate uses `values`."""
    match activation:
        case "swiglu":
            return F.silu(x) * values
        case "geglu":
            return F.gelu(x, approximate="tanh") * values
        case "glu":
            return x.sigmoid() * values
        case "bilinear":
            return x * values
        case "clamped_swiglu":
            x = x.clamp(max=limit)
            return x * (CLAMPED_SWIGLU_SLOPE * x).sigmoid() * (values.clamp(-limit, limit) + 1)
        case "softcap":
            return (x / limit).tanh() * limit
        case "gelu":
            return F.gelu(x, approximate="tanh")
