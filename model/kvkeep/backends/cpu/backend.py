"""The tuned CPU backend. Its layers compute nothing when called: they record themselves into a program."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Floats, LinearLayer, Slab
from kvkeep.backends.cpu import records, vectors
from kvkeep.backends.cpu.buffers import Arena
from kvkeep.backends.cpu.packing import Packed, in_panel_order, pack
from kvkeep.backends.cpu.program import Program, Rows
from kvkeep.backends.cpu.threads import Team
from kvkeep.backends.formats import FORMATS, Format
from kvkeep.backends.host import HostSlab
from kvkeep.backends.layers import Attention, Linear, Norm
from kvkeep.backends.matrices import Part, Quantised, parts_of
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape

KINDS = {
    torch.float32: vectors.FLOAT32,
    torch.float16: vectors.FLOAT16,
    torch.bfloat16: vectors.BFLOAT16,
    torch.int8: vectors.INT8,
}
ACTIVATIONS = {None: records.PLAIN, "swiglu": records.SWIGLU, "geglu": records.GEGLU, "gelu": records.GELU}
DEFAULT_THREADS = min(torch.get_num_threads(), 16)  # torch's default is the physical cores
UNLIMITED = 1 << 40


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, shape: Shape, precision: Precision, threads: int | None) -> None:
        super().__init__(shape, precision)
        self.team, self.arena = Team(threads or DEFAULT_THREADS), Arena()
        self._packed = WeakKeyDictionary[Quantised, Packed]()  # an embedding and an output layer may share one
        # Torch only scores and moves entries here, and its idle threads would spin against the team.
        torch.set_num_threads(1)

    def slab(self, slots: int) -> Slab:
        return HostSlab(self, slots)

    def embedding(self, tokens: Part, position_table: Tensor | None, gain: float) -> Callable[[Any], Any]:
        # Copies, so that replacing the model's files cannot change a running model.
        self._position_table = None if position_table is None else position_table.float().numpy().copy()
        self._look_up = _float_rows(tokens) if isinstance(tokens, Tensor) else self._pack(tokens, gated=False).rows
        self._embedding_gain = gain
        return lambda program: program.rows("input", self.shape.width)

    def linear(self, linear: Linear) -> LinearLayer:
        operations, width = [], 0
        for part in parts_of(linear.weight):
            bias = None if linear.bias is None else linear.bias[width : width + part.shape[0]]
            operations.append((width, self._product(linear, part, bias)))
            width += operations[-1][1]["outputs"]
        last_norm = self._norm(linear.output_norm) | {"code": records.ADD_NORMALISED, "inputs": width}
        has_output_norm = linear.output_norm is not None  # the closure must not keep the weights alive

        def record(x: Rows, onto: Rows | None = None) -> Rows:
            accumulate = onto is not None and not has_output_norm
            target = onto if onto and accumulate else x.program.rows("to normalise" if onto else "linear", width)
            for first_column, fields in operations:
                x.program.record(x, target, fields | {"accumulate": accumulate}, first_column)
            if onto and has_output_norm:
                x.program.record(target, onto, last_norm)
            return onto or target

        return record

    def _product(self, linear: Linear, part: Part, bias: Tensor | None) -> dict[str, Any]:
        packed, gated = self._pack(part, linear.is_gated), linear.is_gated
        return self._norm(linear.norm) | {
            "code": records.LINEAR,
            "weights": packed.strips.ctypes.data,
            "is_quantised": isinstance(packed.kind, Format),
            "kind": FORMATS.index(packed.kind) if isinstance(packed.kind, Format) else KINDS[packed.kind],
            "panels": packed.strips.shape[1],
            "strip_stride": packed.strips.strides[0],
            "panel_stride": packed.strips.strides[1],
            "inputs": packed.inputs,
            "outputs": part.shape[0] // 2 if gated else part.shape[0],
            "depth": packed.depth,
            "bias": self._floats(None if bias is None else in_panel_order(bias, gated)),
            "activation": ACTIVATIONS[linear.activation],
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

    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        fields = {"layer": attention.layer, "scale": attention.scale, "reach": attention.reach or UNLIMITED}
        for name, norm in (("norm", attention.query_norm), ("key_norm", attention.key_norm)):
            if norm:
                fields |= {name: self._floats(norm.weight), "eps": norm.eps}

        rotary = self.shape.rotaries[attention.layer]

        def record(qkv: Rows, program: Program) -> Rows:
            target = program.rows("attention", self.shape.heads * self.shape.head_dim)
            for code in (records.PREPARE, records.ATTEND):
                program.record(
                    qkv, target, {"code": code, "rotary": program.rotations.rotaries.index(rotary), **fields}
                )
            return target

        return record

    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        program, width = self._program(), self.shape.width
        source, result = program.rows("input", width), forward(program)

        def read(chunks: Sequence[Chunk]) -> Floats:
            tokens = [token for chunk in chunks for token in chunk.tokens]
            program.fit(len(tokens))
            x = source.values[: len(tokens), :width]
            x[:] = self._look_up(tokens)
            if self._embedding_gain != 1:
                x *= self._embedding_gain
            if self._position_table is not None:
                x += np.concatenate([self._position_table[chunk.table_row :][: len(chunk.tokens)] for chunk in chunks])
            program.describe(chunks, len(tokens))
            program.run()
            return result.values[: len(tokens), :width]

        return read

    def projector(self, head: LinearLayer) -> Callable[[Floats], Floats]:
        program = self._program()
        source = program.rows("input", self.shape.width)
        result = head(source)

        def project(hidden: Floats) -> Floats:
            program.fit(len(hidden))
            source.values[: len(hidden), : source.width] = hidden
            program.run()
            return result.values[: len(hidden), : result.width]

        return project

    def _program(self) -> Program:
        kv = self.precision.kv
        return Program(self.team, self.shape, kv, KINDS[kv], self.row_length)

    def _floats(self, tensor: Tensor | None) -> int:
        return 0 if tensor is None else self.arena.add(tensor.float())


def _float_rows(table: Tensor) -> Callable[[list[int]], Floats]:
    """numpy has no bfloat16, and a look-up through torch takes several times as long."""
    if table.dtype != torch.bfloat16:
        return table.numpy().copy().__getitem__
    halves = table.view(torch.uint16).numpy().copy()
    return lambda tokens: (halves[tokens].astype(np.uint32) << 16).view(np.float32)
