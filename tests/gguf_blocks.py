"""Random blocks in GGUF's quantised types."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
SCALES_AT = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q2_K": [80, 82]}


def random_blocks(kind, rows, inputs, seed=0):
    """Every bit is random but for those of the float16 scales. The package cannot make K-quants from floats."""
    random, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (rows, inputs // weights, size), np.uint8)
    for at in SCALES_AT.get(kind, [0]):
        scales = random.uniform(-1e-4, 1e-4, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)
