"""The tuned CPU backend. Its layers compute nothing when called: they record themselves into a program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Floats, LinearLayer, Slab
from kvkeep.backends.codebook import Codebook
from kvkeep.backends.cpu import records, vectors
from kvkeep.backends.cpu.attention_tables import AttentionTables
from kvkeep.backends.cpu.buffers import Arena
from kvkeep.backends.cpu.packing import Packed, in_panel_order, pack
from kvkeep.backends.cpu.products import compile_product
from kvkeep.backends.cpu.program import Program, Rows
from kvkeep.backends.cpu.recurrent import CHANNELS, COLUMNS
from kvkeep.backends.cpu.threads import Team
from kvkeep.backends.formats import Format
from kvkeep.backends.host import HostSlab, allocate
from kvkeep.backends.layers import Attention, Convolution, DeltaRule, Gate, Linear, Norm, Routing
from kvkeep.backends.matrices import Part, Quantised, Stack, parts_of
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape

KINDS = {
    torch.float32: vectors.FLOAT32,
    torch.float16: vectors.FLOAT16,
    torch.bfloat16: vectors.BFLOAT16,
    torch.int8: vectors.INT8,
}
ACTIVATIONS = {
    None: records.PLAIN,
    "gelu": records.GELU,
    "softcap": records.SOFTCAP,
    "swiglu": records.SWIGLU,
    "geglu": records.GEGLU,
    "glu": records.GLU,
    "bilinear": records.BILINEAR,
    "clamped_swiglu": records.CLAMPED_SWIGLU,
}
DEFAULT_THREADS = min(torch.get_num_threads(), 16)  # torch's default is the physical cores
UNLIMITED = 1 << 40
EXPERT_STEP_TOKENS = 512  # a step's tokens are spread over the experts, so it takes more to repay reading their weights


class CpuBackend(Backend):
    """The closures that record the layers hold only addresses in the arena, so the weights as read can be freed."""

    name = "cpu"

    def __init__(self, shape: Shape, precision: Precision, threads: int | None) -> None:
        super().__init__(shape, precision)
        self.team, self.arena = Team(threads or DEFAULT_THREADS), Arena()
        self._packed = WeakKeyDictionary[Quantised, Packed]()  # an embedding and an output layer may share one
        self._growing = AttentionTables(shape, precision, self.team.size)
        self._sliding = shape.sliding and AttentionTables(shape.sliding, precision, self.team.size)
        self._inputs: list[tuple[Rows, Callable[[Floats, Sequence[Chunk]], None]]] = []  # and what fills each
        # Torch only scores and moves entries here, and its idle threads would spin against the team.
        torch.set_num_threads(1)

    def use_codebooks(self, codebooks: Sequence[Codebook]) -> None:
        super().use_codebooks(codebooks)
        for tables, codebook in zip((self._growing, self._sliding), codebooks, strict=False):
            cast(AttentionTables, tables).set_format(self.precision, codebook)

    def slab(self, slots: int, is_sliding: bool = False) -> Slab:
        return HostSlab(self.precision, self.shape.attention_sizes(is_sliding).head_dim, slots)

    def recurrent_state(self) -> Tensor:
        return torch.from_numpy(allocate(4 * self.recurrent_floats).view(np.float32))

    def embedding(self, tokens: Part, position_table: Tensor | None, gain: float) -> Callable[[Any], Any]:
        # Copies, so that replacing the model's files cannot change a running model.
        positions, width = None if position_table is None else position_table.float().numpy().copy(), tokens.shape[1]
        look_up = _float_rows(tokens) if isinstance(tokens, Tensor) else self._pack(tokens, gated=False).rows

        def fill(x: Floats, chunks: Sequence[Chunk]) -> None:
            x[:] = look_up([token for chunk in chunks for token in chunk.tokens])
            if gain != 1:
                x *= gain
            if positions is not None:
                x += np.concatenate([positions[chunk.table_row :][: len(chunk.tokens)] for chunk in chunks])

        inputs = self._inputs

        def record(program: Program) -> Rows:
            inputs.append((program.rows(width), fill))
            return inputs[-1][0]

        return record

    def linear(self, linear: Linear) -> LinearLayer:
        return self._products([linear])

    def _products(self, linears: Sequence[Linear], **routed: int) -> LinearLayer:
        """Make a linear layer, or with the fields in `routed` one layer of each expert. All have the same formats."""
        first, width, choices = linears[0], linears[0].outputs, routed.get("choices", 1)
        if first.is_gated and isinstance(first.weight, Stack):  # a panel's gates and values must have one format
            both = self._products([replace(linear, activation=None) for linear in linears], **routed)
            gate = self.gate(cast(Gate, first.activation), first.limit)
            return lambda x, onto=None: gate((pairs := both(x))[:, :width], pairs[:, width:])
        operations, start = [], 0
        for parts in zip(*(parts_of(linear.weight) for linear in linears), strict=True):
            rows = slice(start, start := start + parts[0].shape[0])
            biases = [None if linear.bias is None else linear.bias[rows] for linear in linears]
            operations.append((rows, self._product(first, parts, biases) | routed))

        def record(x: Rows, onto: Rows | None = None) -> Rows:
            target = onto or x.program.rows(width, choices)
            for columns, fields in operations:
                x.program.record(fields | {"accumulate": onto is not None}, source=x, target=target[:, columns])
            return target

        return record

    def _product(self, linear: Linear, parts: Sequence[Part], biases: Sequence[Tensor | None]) -> dict[str, Any]:
        matrices = []  # in the order of `records.MATRIX`
        for part, bias in zip(parts, biases, strict=True):
            packed = self._pack(part, linear.is_gated)
            bias = None if bias is None else in_panel_order(bias, linear.is_gated)
            matrices.append((packed.strips.ctypes.data, self._floats(bias)))
        return self._norm(linear.norm) | {
            "code": records.LINEAR,
            "matrices": self.arena.add(torch.tensor(matrices)),
            "is_quantised": isinstance(packed.kind, Format),
            "kind": compile_product(packed.kind).address if isinstance(packed.kind, Format) else KINDS[packed.kind],
            "panels": packed.strips.shape[1],
            "strip_stride": packed.strips.strides[0],
            "panel_stride": packed.strips.strides[1],
            "depth": packed.depth,
            "activation": ACTIVATIONS[linear.activation],
            "limit": linear.limit,
        }

    def _pack(self, part: Part, gated: bool) -> Packed:
        if isinstance(part, Tensor):
            return pack(part, gated, self.arena)
        if part not in self._packed:
            self._packed[part] = pack(part, gated, self.arena)
        return self._packed[part]

    def _norm(self, norm: Norm | None) -> dict[str, Any]:
        return (
            {"norm": self._floats(norm.weight), "norm_bias": self._floats(norm.bias), "eps": norm.eps} if norm else {}
        )

    def experts(self, routing: Routing, ups: Sequence[Linear], downs: Sequence[Linear]) -> Callable[..., Any]:
        self.step_tokens = EXPERT_STEP_TOKENS, self.step_tokens[1]
        # Each layer counts its bands apart, since a thread that lags may read the count while others are layers ahead.
        routed = {"choices": routing.chosen, "band_count": self.arena.add(torch.tensor([0]))}
        up, down = self._products(ups, **routed), self._products(downs, **routed)
        choosing = routed | {
            "is_sigmoid": routing.score == "sigmoid",
            "is_normalised": routing.is_normalised,
            "bias": self._floats(routing.bias),
            "gains": self._floats(routing.gains),
        }

        def record(x: Rows, logits: Rows, onto: Rows | None = None) -> Rows:
            for code in (records.CHOOSE, records.SORT):
                x.program.record(choosing | {"code": code}, source=logits)
            outputs = down(up(x))
            target = onto or x.program.rows(outputs.width)
            x.program.record(
                routed | {"code": records.COMBINE, "accumulate": bool(onto)}, source=outputs, target=target
            )
            return target

        return record

    def gate(self, kind: Gate, limit: float = 0.0) -> Callable[[Any, Any], Any]:
        fields = {"code": records.GATE, "activation": ACTIVATIONS[kind], "limit": limit}

        def record(gates: Rows, values: Rows) -> Rows:
            target = gates.program.rows(gates.width, gates.whole.choices)
            gates.program.record(fields, source=gates, other=values, target=target)
            return target

        return record

    def norm(self, norm: Norm | None, gain: float = 1.0) -> LinearLayer:
        fields = self._norm(norm) | {"code": records.NORMALISE, "scale": gain, "depth": len(norm.weight) if norm else 0}

        def record(x: Rows, onto: Rows | None = None) -> Rows:
            target = onto or x.program.rows(x.width)
            x.program.record(fields | {"accumulate": onto is not None}, source=x, target=target)
            return target

        return record

    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        tables = self._sliding if attention.is_sliding and self._sliding else self._growing
        fields = {
            "tables": tables.fields.address,
            "layer": attention.layer,
            "rotary": tables.rotations.rotaries.index(tables.shape.rotaries[attention.layer]),
            "scale": attention.scale,
            "reach": attention.reach or UNLIMITED,
            "has_kv": attention.has_kv,
            "sinks": self._floats(attention.sinks),
            "growth": attention.growth,
            "growth_period": attention.growth_period,
        }
        norms = {"norm": attention.query_norm, "key_norm": attention.key_norm, "value_norm": attention.value_norm}
        for name, norm in norms.items():
            if norm:
                fields |= {name: self._floats(norm.weight), "eps": norm.eps}

        def record(qkv: Rows, program: Program) -> Rows:
            target = program.rows(tables.shape.heads * tables.shape.head_dim)
            program.record(fields | {"code": records.PREPARE}, source=qkv)
            program.record(fields | {"code": records.ATTEND}, source=qkv, target=target)
            return target

        return record

    def convolution(self, convolution: Convolution) -> Callable[[Any, Any], Any]:
        channels, taps = convolution.weight.shape
        weight = F.pad(convolution.weight, (0, 0, 0, -channels % CHANNELS))
        fields = {
            "code": records.CONVOLVE,
            "state": 4 * self._reserve_state(len(weight) * (taps - 1)),
            "weights": self._floats(weight.view(-1, CHANNELS, taps).transpose(1, 2)),
            "bias": self._floats(convolution.bias),
            "taps": taps,
            "activation": convolution.has_silu,
        }

        def record(x: Rows, program: Program) -> Rows:
            program.record(fields, source=x, target=(target := program.rows(channels)))
            return target

        return record

    def delta_rule(self, rule: DeltaRule) -> Callable[[Any, Any, Any], Any]:
        width, padded = rule.value_heads * rule.value_dim, rule.value_dim + -rule.value_dim % COLUMNS
        fields = {
            "code": records.DELTA_RULE,
            "state": 4 * self._reserve_state(rule.value_heads * rule.key_dim * padded),
            "weights": self._floats(rule.decay_rates),
            "bias": self._floats(rule.decay_biases),
            "heads": rule.value_heads,
            "key_heads": rule.key_heads,
            "key_head_of": self.arena.add(torch.tensor(rule.key_head_of)),
            "key_dim": rule.key_dim,
            "value_dim": rule.value_dim,
        }

        def record(qkv: Rows, logits: Rows, program: Program) -> Rows:
            program.record(fields, source=qkv, other=logits, target=(target := program.rows(width)))
            return target

        return record

    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        program = Program(self.team)
        result = forward(program)

        def read(chunks: Sequence[Chunk]) -> Floats:
            count = sum(len(chunk.tokens) for chunk in chunks)
            program.fit(count)
            program.list_wanted(chunks)
            for rows, fill in self._inputs:
                fill(rows.values(count), chunks)
            program.fit_scratch(self._growing.describe(chunks, count))
            if self._sliding:
                program.fit_scratch(self._sliding.describe([cast(Chunk, chunk.sliding) for chunk in chunks], count))
            if self.recurrent_floats:
                program.describe_states(chunks, self.recurrent_floats)
            program.run()
            return result.values(count)

        return read

    def projector(self, head: LinearLayer) -> Callable[[Floats], Floats]:
        program = Program(self.team)
        source = program.rows(self.shape.width)
        result = head(source)

        def project(hidden: Floats) -> Floats:
            program.fit(len(hidden))
            source.values(len(hidden))[:] = hidden
            program.run()
            return result.values(len(hidden))

        return project

    def _floats(self, tensor: Tensor | None) -> int:
        return 0 if tensor is None else self.arena.add(tensor.float())


def _float_rows(table: Tensor) -> Callable[[list[int]], Floats]:
    """numpy has no bfloat16, and a look-up through torch takes several times as long."""
    if table.dtype != torch.bfloat16:
        return table.numpy().copy().__getitem__
    halves = table.view(torch.uint16).numpy().copy()
    return lambda tokens: (halves[tokens].astype(np.uint32) << 16).view(np.float32)
