"""What Python tells the kernels. Fields that name a buffer hold its address; strides are in bytes."""

from typing import Any

import numpy as np

from kvkeep.backends.cpu.memory import get_int, kernel, record_reader

LINEAR, NORMALISE, GATE, PREPARE, ATTEND, CONVOLVE, DELTA_RULE, CHOOSE, SORT, COMBINE = range(10)
PLAIN, GELU, SOFTCAP, SWIGLU, GEGLU, GLU, BILINEAR, CLAMPED_SWIGLU = range(8)  # those from SWIGLU on are gates


def record(integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float32) for name in floats.split()]
    return np.dtype(fields, align=True)


# One operation of a program. It reads rows of `inputs` columns at `source`, and perhaps rows at `other`, and writes
# rows of `outputs` columns at `target`. A token has one row there, or one for each of its `choices` of an expert.
# An operation `is_final` if no K/V or state depends on it. It then runs only for the step's `wanted` tokens.
OP = record(
    "code source source_stride other other_stride target target_stride inputs outputs choices is_final "
    "norm norm_bias activation accumulate "
    # A product. `matrices` lists a MATRIX for each expert, or just one.
    # If `is_quantised`, `kind` is the address of the format's compiled product.
    "matrices is_quantised kind panels strip_stride panel_stride depth "
    # Experts. `source_choices` is a token's rows in the source, and `band_count` is where SORT leaves that number.
    "source_choices band_count is_sigmoid is_normalised gains "
    # Attention, whose `norm` is the queries'. `rotary` is the index of the layer's table of rotations.
    "tables layer rotary reach has_kv key_norm value_norm sinks growth_period "
    # Convolutions and delta rules. `state` is the offset of the layer's part in a session's recurrent state.
    "state weights bias taps heads key_heads key_head_of key_dim value_dim",
    "eps scale limit growth",
)
MATRIX = record("weights bias")
# One run of a program. `chunk_rows` has a SPAN for each session, and `states` a STATES for each token.
STEP = record(
    "program ops threads counters scratch scratch_bytes row_count wanted wanted_count "
    "chunk_rows chunk_count states choices sorted_choices bands"
)
# The addresses of a session's recurrent state before and after a token, which are the same unless it has drafts.
STATES = record("before after")
# One expert of one token, and its share in their sum.
CHOICE = record("expert", "share")
# Up to BAND rows that all meet one matrix. For experts, they are those that `sorted_choices` lists from `first` on.
ROW_BAND = record("matrix first rows")
# What the growing layers, or the sliding ones, attend to in a step. `splits` tasks divide each head's segments.
TABLES = record(
    "row_count rotations rotary_bytes rows chunks spans span_count final_spans final_span_count span_rows "
    "queries plain_queries fresh heads kv_heads head_dim kv_kind row_bytes books "
    "partials_offset partial_bytes splits shared_partials shared_stride finished_counts"
)
# One session's part of a step, and one token of it: see `Chunk`. An array that is absent has the address 0.
CHUNK = record(
    "slab first_row head_starts held order position_offset positions biases tallies tally_starts tally_size", "decay"
)
ROW = record("chunk window_start pin_end tally_count")
# Some rows of one session.
SPAN = record("begin end")

op_at, matrix_at, step_at, states_at = map(record_reader, (OP, MATRIX, STEP, STATES))
choice_at, band_at = map(record_reader, (CHOICE, ROW_BAND))
tables_at, chunk_at, row_at, span_at = map(record_reader, (TABLES, CHUNK, ROW, SPAN))


@kernel
def token_count(op: Any, step: Any) -> int:
    """The number of tokens that an operation runs for."""
    return step.wanted_count if op.is_final else step.row_count


@kernel
def token_at(op: Any, step: Any, index: int) -> int:
    """The row in the step of one of those tokens."""
    return get_int(step.wanted, index) if op.is_final else index


@kernel
def choice_row(op: Any, step: Any, index: int) -> int:
    """The same, where each token has `op.choices` rows."""
    return token_at(op, step, index // op.choices) * op.choices + index % op.choices


class Fields:
    """One record of integers, which Python sets more quickly than it could through numpy."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._record, self._indexes = np.zeros(1, dtype), {name: at for at, name in enumerate(dtype.names or ())}
        self._values, self.address = self._record.view(np.int64).data, self._record.ctypes.data

    def set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._values[self._indexes[name]] = value
