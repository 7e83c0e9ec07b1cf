"""The forward pass over packed tokens, written once for all families and backends.

Each function below hands one kind of branch to the backend, and returns the branch's part of the forward pass. That
part must not refer to the branch itself, whose weights are then freed.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from kvkeep.backends.base import Backend
from kvkeep.backends.matrices import Quantised, size_in_bytes
from kvkeep.models.blocks import (
    Block,
    Branch,
    DeltaNet,
    Experts,
    GatedConvolution,
    LayerEmbedding,
    LayerInput,
    Mlp,
    SelfAttention,
    Sum,
    Weights,
    linears_of,
)
from kvkeep.models.sizes import check_branch, check_ends


class Step(NamedTuple):
    """What a branch may need beside the hidden state."""

    batch: Any
    layer_inputs: Any = None


Forward = Callable[[Any, Step, Any], Any]  # from (x, the step, `onto` or None) to the branch's result, plus `onto`


class Decoder:
    """The forward pass. `read(chunks)` gives hidden states [tokens, width]; `logits(hidden)` [rows, vocabulary].

    They are separate so that logits are computed only for the rows that need them.
    """

    def __init__(self, weights: Weights, backend: Backend) -> None:
        check_ends(weights)
        self._embed = backend.embedding(weights.embedding, weights.position_table, weights.embedding_gain)
        head = backend.linear(weights.head)  # the largest matrices come first, while little else is in memory
        extra = weights.layer_embedding
        self._layer_inputs = extra and _layer_inputs(extra, backend)
        tables = [weights.embedding, weights.head.weight, *([extra.table, extra.projection.weight] if extra else [])]
        is_held_once = weights.head.weight is weights.embedding and isinstance(weights.embedding, Quantised)
        self.weight_bytes = sum(map(size_in_bytes, tables[is_held_once:]))
        self.weight_count = sum(math.prod(table.shape) for table in tables)
        self.block_products = 0  # the multiplications by weights that one token takes, before its logits
        self.prompt_products = 0  # those up to the last K/V or state, which is all that most of a prompt's tokens need
        self.bytes_read = size_in_bytes(weights.head.weight)  # the weights that one token meets
        self._blocks = []
        for block in weights.blocks:
            for branch in block:
                check_branch(branch, weights)
                self._count(branch)
            self._blocks.append(build_block(block, backend))
        self.in_use = threading.Lock()  # a backend has one set of buffers, whoever calls it
        self.read = backend.reader(self._forward)
        self.logits = backend.projector(head)

    def _forward(self, batch: Any) -> Any:
        x = self._embed(batch)
        step = Step(batch, self._layer_inputs(x, batch) if self._layer_inputs else None)
        for block in self._blocks:
            x = block(x, step)
        return x

    def _count(self, branch: Branch) -> None:
        if isinstance(branch, Sum):
            for part in branch.branches:
                self._count(part)
            return
        self.weight_bytes += sum(size_in_bytes(linear.weight) for linear in linears_of(branch))
        self.weight_count += sum(math.prod(linear.weight.shape) for linear in linears_of(branch))
        if isinstance(branch, SelfAttention) and branch.attention.has_kv:
            self.prompt_products = self.block_products + math.prod(branch.qkv.weight.shape)
        elif isinstance(branch, DeltaNet | GatedConvolution):
            self.prompt_products = self.block_products + math.prod(branch.projection.weight.shape)
        for linear in linears_of(branch, chosen_only=True):
            self.block_products += math.prod(linear.weight.shape)
            self.bytes_read += size_in_bytes(linear.weight)


def build_block(block: Block, backend: Backend) -> Callable[[Any, Step], Any]:
    branches = [_build(branch, backend) for branch in block]

    def forward(x: Any, step: Step) -> Any:
        for branch in branches:
            x = branch(x, step, x)
        return x

    return forward


def _build(branch: Branch, backend: Backend) -> Forward:
    return BUILDERS[type(branch)](branch, backend)


def _self_attention(branch: SelfAttention, backend: Backend) -> Forward:
    project, attend, out = backend.linear(branch.qkv), backend.attention(branch.attention), backend.linear(branch.out)
    if not branch.is_gated:
        return lambda x, step, onto: out(attend(project(x), step.batch), onto)
    gate, size = backend.gate("glu"), branch.out.weight.shape[1]

    def forward(x: Any, step: Step, onto: Any) -> Any:
        x = project(x)
        return out(gate(x[:, -size:], attend(x[:, :-size], step.batch)), onto)

    return forward


def _gated_convolution(branch: GatedConvolution, backend: Backend) -> Forward:
    project, out, times = backend.linear(branch.projection), backend.linear(branch.out), backend.gate("bilinear")
    convolve, size = backend.convolution(branch.convolution), len(branch.convolution.weight)

    def forward(x: Any, step: Step, onto: Any) -> Any:
        x = project(x)
        before, after, values = x[:, :size], x[:, size:-size], x[:, -size:]
        return out(times(after, convolve(times(before, values), step.batch)), onto)

    return forward


def _delta_net(branch: DeltaNet, backend: Backend) -> Forward:
    project, out, gate = backend.linear(branch.projection), backend.linear(branch.out), backend.gate("swiglu")
    convolve, scan = backend.convolution(branch.convolution), backend.delta_rule(branch.rule)
    norm, gates_at, logits_at = backend.norm(branch.norm), len(branch.convolution.weight), -2 * branch.rule.value_heads

    def forward(x: Any, step: Step, onto: Any) -> Any:
        x = project(x)
        qkv, gates, logits = x[:, :gates_at], x[:, gates_at:logits_at], x[:, logits_at:]
        return out(gate(gates, norm(scan(convolve(qkv, step.batch), logits, step.batch))), onto)

    return forward


def _mlp(branch: Mlp, backend: Backend) -> Forward:
    up, down = backend.linear(branch.up), backend.linear(branch.down)
    return lambda x, step, onto: down(up(x), onto)


def _experts(branch: Experts, backend: Backend) -> Forward:
    route = backend.linear(branch.router)
    mix = backend.experts(branch.routing, [mlp.up for mlp in branch.mlps], [mlp.down for mlp in branch.mlps])
    return lambda x, step, onto: mix(x, route(x), onto)


def _layer_input(branch: LayerInput, backend: Backend) -> Forward:
    project, gate, out = backend.linear(branch.gate), backend.gate("geglu"), backend.linear(branch.out)
    columns = slice(branch.layer * branch.gate.outputs, (branch.layer + 1) * branch.gate.outputs)
    return lambda x, step, onto: out(gate(project(x), step.layer_inputs[:, columns]), onto)


def _layer_inputs(embedding: LayerEmbedding, backend: Backend) -> Callable[[Any, Any], Any]:
    look_up = backend.embedding(embedding.table, None, embedding.table_gain)
    project, add = backend.linear(embedding.projection), backend.norm(embedding.norm, gain=0.5**0.5)
    return lambda x, batch: add(project(x), look_up(batch))


def _sum(branch: Sum, backend: Backend) -> Forward:
    branches, add = [_build(each, backend) for each in branch.branches], backend.norm(branch.norm, branch.gain)

    def forward(x: Any, step: Step, onto: Any) -> Any:
        total = None
        for each in branches:
            total = each(x, step, total)
        return add(total, onto)

    return forward


BUILDERS: dict[type, Callable[[Any, Backend], Forward]] = {
    SelfAttention: _self_attention,
    GatedConvolution: _gated_convolution,
    DeltaNet: _delta_net,
    Mlp: _mlp,
    Experts: _experts,
    LayerInput: _layer_input,
    Sum: _sum,
}
