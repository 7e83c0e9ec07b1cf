"""Look-ups in a table of 16 bytes, with each CPU's own byte shuffle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from kvkeep.backends.cpu.dots import as_bytes, joined, split
from kvkeep.backends.cpu.memory import I8, call
from kvkeep.backends.cpu.target import is_arm
from kvkeep.backends.cpu.vectors import emit_shuffle, like


@dataclass(frozen=True)
class Shuffle:
    """Emits look-ups, for CPUs that have an instruction for them."""

    instruction: str
    lanes: int  # words in a register

    def look_up(self, b: Any, table: Sequence[int], indexes: Any) -> Any:
        """Replace each byte of the words `indexes`, which is below 16, with its entry in `table`."""
        return self.look_up_in(b, ir.VectorType(I8, 16)(list(table)), indexes)

    def look_up_in(self, b: Any, table: Any, indexes: Any) -> Any:
        """Do the same with a table that is a vector."""
        # Wider registers are shuffled in parts of 16 bytes, so each part needs the table.
        tables = emit_shuffle(b, table, table, list(range(16)) * (self.lanes // 4))
        parts = [call(b, self.instruction, tables.type, tables, part) for part in split(b, indexes, self.lanes)]
        return b.bitcast(joined(b, parts), indexes.type)


class PlainShuffle(Shuffle):
    """Emits look-ups for any CPU. Each bit of an index rules out half of the remaining entries."""

    def look_up_in(self, b: Any, table: Any, indexes: Any) -> Any:
        each = as_bytes(b, indexes)
        entries = [emit_shuffle(b, table, table, [entry] * each.type.count) for entry in range(16)]
        for bit in (1, 2, 4, 8):
            is_set = b.icmp_unsigned("!=", b.and_(each, like(each, bit)), like(each, 0))
            entries = [b.select(is_set, odd, even) for even, odd in zip(entries[::2], entries[1::2], strict=True)]
        return b.bitcast(entries[0], indexes.type)


# By the CPU feature that each needs, best first.
SHUFFLES = {
    "avx512bw": Shuffle("llvm.x86.avx512.pshuf.b.512", 16),
    "avx2": Shuffle("llvm.x86.avx2.pshuf.b", 8),
    "ssse3": Shuffle("llvm.x86.ssse3.pshuf.b.128", 4),
    "neon": Shuffle("llvm.aarch64.neon.tbl1.v16i8", 4),
    "plain": PlainShuffle("", 4),
}


def best_shuffle(triple: str, features: str) -> str:
    if is_arm(triple):
        return "neon"
    return next((name for name in SHUFFLES if f"+{name}" in features.split(",")), "plain")
