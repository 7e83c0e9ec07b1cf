"""A forward pass, recorded once as a list of operations and then run natively for each step."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from kvkeep.backends.base import Chunk, Floats
from kvkeep.backends.cpu.buffers import Buffer
from kvkeep.backends.cpu.linear import BAND, SUMS_BYTES
from kvkeep.backends.cpu.records import CHOICE, CONVOLVE, DELTA_RULE, OP, ROW_BAND, STEP, Fields
from kvkeep.backends.cpu.threads import LINE, Team
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.host import allocate


@dataclass(eq=False)
class Activations:
    """One result within a program. Columns past `width` stay zero, as the weights that they meet are."""

    width: int
    choices: int  # rows for each token: 1, or one for each of its experts
    values: Floats = field(init=False)

    @property
    def stride(self) -> int:
        """An odd number of cache lines, so that a column's rows do not all fall in a few of the caches' sets."""
        return 4 * (self.width + -self.width % PANEL) + LINE


@dataclass(frozen=True)
class Rows:
    """Some columns of a result, which is what a layer takes and gives while it is recorded."""

    program: "Program"
    whole: Activations
    first: int
    width: int

    def __getitem__(self, index: tuple[slice, slice]) -> Self:
        start, stop, _ = index[1].indices(self.width)
        return replace(self, first=self.first + start, width=stop - start)

    def values(self, count: int) -> Floats:
        """The first `count` rows. They move when the program grows."""
        return self.whole.values[:count, self.first : self.first + self.width]


class Program:
    def __init__(self, team: Team) -> None:
        self._team, self._step = team, Fields(STEP)
        self._recorded: list[tuple[dict[str, Rows], dict[str, Any]]] = []
        self._capacity = self._scratch_bytes = 0
        self._scratch, self._counters, self._routes, self._draft_states = Buffer(), Buffer(), Buffer(), Buffer()
        self._step.set(threads=team.size)

    def rows(self, width: int, choices: int = 1) -> Rows:
        """Make a new result. If no operation writes it, it is an input."""
        return Rows(self, Activations(width, choices), 0, width)

    def record(self, fields: dict[str, Any], **rows: Rows) -> None:
        """Add an operation. `rows` are its `source`, its `target` and its `other` source, those that it has."""
        sizes = {"inputs": rows["source"].width, "source_choices": rows["source"].whole.choices}
        if "target" in rows:
            sizes |= {"outputs": rows["target"].width, "choices": rows["target"].whole.choices}
        self._recorded.append((rows, sizes | fields))

    def fit(self, count: int) -> None:
        """Make room for `count` tokens. Call it before filling the inputs."""
        self._step.set(row_count=count)
        if count <= self._capacity:
            return
        self._capacity = count + -count % 64
        self._allocate_results()
        self._ops = np.zeros(len(self._recorded), OP)
        for op, (operands, fields) in zip(self._ops, self._recorded, strict=True):
            for name, rows in operands.items():
                op[name], op[f"{name}_stride"] = rows.whole.values.ctypes.data + 4 * rows.first, rows.whole.stride
            for name, value in fields.items():
                op[name] = value
        if len(remembering := np.flatnonzero(self._ops["has_kv"] | np.isin(self._ops["code"], (CONVOLVE, DELTA_RULE)))):
            self._ops["is_final"][remembering[-1] + 1 :] = True
        counters = self._counters.fit(len(self._ops) * (self._team.size + 1) * LINE)
        self._step.set(program=self._ops.ctypes.data, ops=len(self._ops), counters=counters)
        most_choices = self._capacity * int(self._ops["choices"].max())
        choices = self._routes.fit(most_choices * (CHOICE.itemsize + ROW_BAND.itemsize + 8))
        bands = choices + most_choices * CHOICE.itemsize
        self._step.set(choices=choices, bands=bands, sorted_choices=bands + most_choices * ROW_BAND.itemsize)
        self.fit_scratch(SUMS_BYTES + BAND * int(self._ops["source_stride"].max()))

    def _allocate_results(self) -> None:
        """Give each result memory. One that no later operation uses leaves its memory to the next of the same size."""
        last_uses = {rows.whole: at for at, (operands, _) in enumerate(self._recorded) for rows in operands.values()}
        free = defaultdict[tuple[int, int], list[Floats]](list)
        placed = set[Activations]()
        for at, (operands, fields) in enumerate(self._recorded):
            for name, rows in operands.items():
                if (result := rows.whole) in placed:
                    continue
                placed.add(result)
                is_input = name != "target" or fields.get("accumulate")
                if (spare := free[result.width, result.choices]) and not is_input:
                    result.values = spare.pop()
                else:
                    memory = allocate(self._capacity * result.choices * result.stride)
                    result.values = memory.view(np.float32).reshape(-1, result.stride // 4)
            for result in {rows.whole for rows in operands.values() if last_uses[rows.whole] == at}:
                free[result.width, result.choices].append(result.values)

    def list_wanted(self, chunks: Sequence[Chunk]) -> None:
        """List the tokens whose hidden state is wanted. Where late layers share K/V, the others skip all of those."""
        self._wanted, end = array("q"), 0
        for chunk in chunks:
            first, end = end, end + len(chunk.tokens)
            self._wanted.extend(range(first if chunk.wants_all_hidden else end - 1, end))
        self._step.set(wanted=self._wanted.buffer_info()[0], wanted_count=len(self._wanted))

    def describe_states(self, chunks: Sequence[Chunk], floats: int) -> None:
        """Tell the recurrent kernels where each token's state is. Drafts leave a state for each token, in a buffer."""
        draft_rows, size = sum(len(chunk.tokens) for chunk in chunks if chunk.has_drafts), 4 * floats
        spare, used = self._draft_states.fit(draft_rows * size), 0
        spans, states = array("q"), array("q")
        for chunk in chunks:
            assert chunk.recurrent is not None
            own, count = chunk.recurrent.data_ptr(), len(chunk.tokens)
            spans.extend((len(states) // 2, len(states) // 2 + count))
            after = [own] * count
            if chunk.has_drafts:
                after = [spare + used + token * size for token in range(count)]
                memory = self._draft_states.bytes[used : (used := used + count * size)]
                chunk.recurrent_after = torch.from_numpy(memory.view(np.float32).reshape(count, floats))
            for pair in zip([own, *after], after, strict=False):
                states.extend(pair)
        self._state_tables = spans, states
        self._step.set(chunk_rows=spans.buffer_info()[0], chunk_count=len(chunks), states=states.buffer_info()[0])

    def fit_scratch(self, size: int) -> None:
        if size > self._scratch_bytes:
            self._scratch_bytes = size = size + -size % 4096 + 4096
            self._step.set(scratch=self._scratch.fit(self._team.size * size), scratch_bytes=size)

    def run(self) -> None:
        self._team.run(self._step.address)
