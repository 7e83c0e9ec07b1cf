"""What Python tells the kernels. Fields that name a buffer hold its address; strides are in bytes."""

from typing import Any

import numpy as np

from kvkeep.backends.cpu.memory import record_reader

LINEAR, PREPARE, ATTEND, ADD_NORMALISED = range(4)
PLAIN, SWIGLU, GEGLU, GELU = range(4)


def record(integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float32) for name in floats.split()]
    return np.dtype(fields, align=True)


# One operation of a program. Attention's two operations share their fields; its `norm` is the queries'.
# If `is_quantised`, `kind` is an index into `FORMATS`. `rotary` is the index of the layer's table of rotations.
OP = record(
    "code source source_stride target target_stride norm "
    "weights is_quantised kind panels strip_stride panel_stride inputs outputs depth bias norm_bias "
    "activation accumulate "
    "layer rotary reach key_norm",
    "eps scale",
)
# One run of a program.
STEP = record(
    "program ops threads counters scratch scratch_bytes row_count rotations rotary_bytes "
    "rows chunks spans span_count span_rows score_stride queries pin_queries plain_queries fresh "
    "layers heads kv_heads head_dim kv_kind row_bytes"
)
# One session's part of a step, and one token of it: see `Chunk`. An array that is absent has the address 0.
CHUNK = record(
    "slab first_row head_starts held order position_offset positions biases tallies tally_starts tally_size", "decay"
)
ROW = record("chunk window_start pin_end tally_count")
# The rows that one task attends for.
SPAN = record("begin end")

op_at, step_at, chunk_at, row_at, span_at = map(record_reader, (OP, STEP, CHUNK, ROW, SPAN))
