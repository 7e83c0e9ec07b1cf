"""The plain torch backend: the reference for the tuned kernels, and the way to run on CUDA."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Floats, LinearLayer, Slab
from kvkeep.backends.formats import INT8
from kvkeep.backends.layers import Attention, Linear, Norm
from kvkeep.backends.matrices import Part, Quantised, as_floats, parts_of, round_inputs
from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.attention import Turning, attend
from kvkeep.backends.reference.batch import Batch
from kvkeep.backends.reference.graphs import Graphs, capture_on_cuda
from kvkeep.backends.reference.pool import Pool, PoolSlab
from kvkeep.backends.shape import Shape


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
        narrow = torch.bfloat16 if precision.weights == torch.int8 else precision.weights
        self._product_dtype = narrow if cuda else self._dtype
        self.capture = capture_on_cuda if cuda else None
        self._pool, self._rounds_inputs = Pool(self), not cuda
        if cuda:
            self.step_tokens = (1024, 256)
        if threads:
            torch.set_num_threads(threads)

    def slab(self, slots: int) -> Slab:
        return PoolSlab(self._pool, slots)

    def embedding(self, tokens: Part, position_table: Tensor | None, gain: float) -> Callable[[Any], Any]:
        table = as_floats(tokens, tokens.dtype if isinstance(tokens, Tensor) else self._product_dtype).to(self.device)
        learned = None if position_table is None else position_table.to(self.device, copy=True)

        def embed(batch: Batch) -> Tensor:
            x = table[batch.tokens[0]].to(self._dtype) * gain
            return x if learned is None else x + learned[batch.tokens[1]]

        return embed

    def linear(self, linear: Linear) -> LinearLayer:
        norm, output_norm, activation = self._norm(linear.norm), self._norm(linear.output_norm), linear.activation
        products = [self._product(part) for part in parts_of(linear.weight)]
        bias = None if linear.bias is None else linear.bias.to(self.device, self._dtype, copy=True)

        def apply(x: Tensor, onto: Tensor | None = None) -> Tensor:
            x = norm(x).to(self._product_dtype)
            x = torch.cat([product(x) for product in products], -1).to(self._dtype)
            x = x if bias is None else x + bias
            if activation in ("swiglu", "geglu"):
                gate, value = x.chunk(2, -1)
                x = (F.silu(gate) if activation == "swiglu" else F.gelu(gate, approximate="tanh")) * value
            elif activation == "gelu":
                x = F.gelu(x, approximate="tanh")
            return x if onto is None else onto + output_norm(x)

        return apply

    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        shape, query_norm, key_norm = self.shape, self._norm(attention.query_norm), self._norm(attention.key_norm)
        turning = Turning.of(shape.rotaries[attention.layer], self.device)

        def apply(qkv: Tensor, batch: Batch) -> Tensor:
            heads = qkv.unflatten(1, (-1, shape.head_dim))
            queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
            queries = query_norm(queries) * attention.scale
            if batch.wants_queries:
                batch.queries.append(queries.transpose(0, 1))
            fresh = self.precision.encode(torch.stack([key_norm(keys), values], 2)).transpose(0, 1)
            batch.fresh.append(fresh)
            queries = queries.unflatten(1, (shape.kv_heads, -1))
            parts = [
                attend(attention, queries, fresh, self._pool, group, turning, self.precision) for group in batch.groups
            ]
            return torch.cat(parts)[batch.tokens[2]]

        return apply

    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        def run(batch: Batch) -> Tensor:
            batch.fresh, batch.queries = [], []
            for group in batch.groups:
                group.tallied = []
            return forward(batch).float()

        graphs = Graphs(run, lambda step: self.capture(step) if self.capture else step)

        def read(chunks: Sequence[Chunk]) -> Floats:
            count = sum(len(chunk.tokens) for chunk in chunks)
            graphed = self.capture is not None and count == len(chunks)
            batch = Batch.pad(chunks, self.device, in_buckets=graphed)
            hidden = graphs.run(batch, self._pool.rows) if graphed else run(batch)
            batch.hand_back(chunks)
            return hidden[:count].cpu().numpy()

        return read

    def projector(self, head: LinearLayer) -> Callable[[Floats], Floats]:
        return lambda hidden: head(torch.from_numpy(hidden).to(self.device, self._dtype)).float().cpu().numpy()

    def _product(self, part: Part) -> Callable[[Tensor], Tensor]:
        dtype, inputs = self._product_dtype, part.shape[1]
        prepare = round_inputs if self._rounds_inputs and isinstance(part, Quantised) else lambda x: x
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
