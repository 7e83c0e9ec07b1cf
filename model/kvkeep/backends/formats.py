"""The quantised formats that kvkeep runs as they are. All but the first are GGUF's, under its names."""

from typing import NamedTuple

INPUT_GROUP = 32  # before an integer product, this many of a token's activations are rounded to int8 with one scale


class Format(NamedTuple):
    """A row of a matrix is a run of blocks. A block has 4-byte words, and in most formats one shorter scale."""

    name: str
    weights: int  # in a block
    size: int  # of a block, in bytes
    scale_at: int | None  # the byte at which that scale lies

    @property
    def scale_bytes(self) -> int:
        return self.size % 4


INT8 = Format("int8", 32, 34, 0)  # as Q8_0, but with a bfloat16 scale, which has the range of any weight
Q8_0, Q5_0, Q4_0 = Format("Q8_0", 32, 34, 0), Format("Q5_0", 32, 22, 0), Format("Q4_0", 32, 18, 0)
Q6_K, Q5_K, Q4_K = Format("Q6_K", 256, 210, 208), Format("Q5_K", 256, 176, None), Format("Q4_K", 256, 144, None)
Q5_1, Q3_K = Format("Q5_1", 32, 24, None), Format("Q3_K", 256, 110, 108)
# In these three, a weight is a 4-bit index into a table of values.
IQ4_NL, IQ4_XS, MXFP4 = Format("IQ4_NL", 32, 18, 0), Format("IQ4_XS", 256, 136, None), Format("MXFP4", 32, 17, 0)
FORMATS = (INT8, Q8_0, Q5_1, Q5_0, Q4_0, Q6_K, Q5_K, Q4_K, Q3_K, IQ4_NL, IQ4_XS, MXFP4)
