"""The tuned CPU backend. Its layers compute nothing when called: they record themselves into a program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk, Floats, LinearLayer, Slab
from kvkeep.backends.cpu import records, vectors
from kvkeep.backends.cpu.buffers import Arena
from kvkeep.backends.cpu.packing import in_panel_order, pack
from kvkeep.backends.cpu.program import Program, Rows
from kvkeep.backends.cpu.threads import Team
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.host import HostSlab
from kvkeep.backends.layers import Attention, Linear
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape

KINDS = {
    torch.float32: vectors.FLOAT32,
    torch.float16: vectors.FLOAT16,
    torch.bfloat16: vectors.BFLOAT16,
    torch.int8: vectors.INT8,
}
ACTIVATIONS = {None: records.PLAIN, "swiglu": records.SWIGLU, "gelu": records.GELU}
DEFAULT_THREADS = min(torch.get_num_threads(), 16)  # torch's default is the physical cores
UNLIMITED = 1 << 40


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, shape: Shape, precision: Precision, threads: int | None) -> None:
        super().__init__(shape, precision)
        self.team, self.arena = Team(threads or DEFAULT_THREADS), Arena()
        # Torch only scores and moves entries here, and its idle threads would spin against the team.
        torch.set_num_threads(1)

    def slab(self, slots: int) -> Slab:
        return HostSlab(self, slots)

    def embedding(self, tokens: Tensor, position_table: Tensor | None) -> Callable[[Any], Any]:
        # Copies, so that replacing the checkpoint's files cannot change a running model.
        self._position_table = None if position_table is None else position_table.float().numpy().copy()
        # numpy has no bfloat16, and a look-up through torch takes several times as long.
        self._tokens = (tokens.view(torch.uint16) if tokens.dtype == torch.bfloat16 else tokens).numpy().copy()
        return lambda program: program.rows("input", self.shape.width)

    def linear(self, linear: Linear) -> LinearLayer:
        gated, (outputs, inputs) = linear.activation == "swiglu", linear.weight.shape
        packed = pack(linear.weight, gated, self.precision.weights == torch.int8)
        fields = {
            "code": records.LINEAR,
            "weights": self.arena.add(packed),
            "kind": KINDS[packed.dtype],
            "panels": packed.shape[1],
            "strip_bytes": packed[0, 0].nbytes,
            "inputs": inputs,
            "depth": inputs + -inputs % PANEL,
            "bias": self._floats(None if linear.bias is None else in_panel_order(linear.bias[:, None], gated)),
            "activation": ACTIVATIONS[linear.activation],
        }
        norm = linear.norm
        normed = (
            {"norm": self._floats(norm.weight), "norm_bias": self._floats(norm.bias), "eps": norm.eps} if norm else {}
        )

        def record(x: Rows, onto: Rows | None = None) -> Rows:
            target = onto or x.program.rows("linear", outputs // 2 if gated else outputs)
            x.program.record(x, target, {**fields, **normed, "accumulate": onto is not None})
            return target

        return record

    def attention(self, attention: Attention) -> Callable[[Any, Any], Any]:
        fields = {"layer": attention.layer, "scale": attention.scale, "reach": attention.reach or UNLIMITED}
        for name, norm in (("norm", attention.query_norm), ("key_norm", attention.key_norm)):
            if norm:
                fields |= {name: self._floats(norm.weight), "eps": norm.eps}

        def record(qkv: Rows, program: Program) -> Rows:
            target = program.rows("attention", self.shape.heads * self.shape.head_dim)
            for code in (records.PREPARE, records.ATTEND):
                program.record(qkv, target, {"code": code, **fields})
            return target

        return record

    def reader(self, forward: Callable[[Any], Any]) -> Callable[[Sequence[Chunk]], Floats]:
        program, width = self._program(), self.shape.width
        source, result = program.rows("input", width), forward(program)

        def read(chunks: Sequence[Chunk]) -> Floats:
            tokens = [token for chunk in chunks for token in chunk.tokens]
            program.fit(len(tokens))
            x = source.values[: len(tokens), :width]
            found = self._tokens[tokens]
            x[:] = (found.astype(np.uint32) << 16).view(np.float32) if found.dtype == np.uint16 else found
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
