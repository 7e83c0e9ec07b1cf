"""Random blocks in GGUF's quantised types."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
IQ_TYPES = ("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")
# Where the float16 scales lie, in the types that the package cannot make from floats.
SCALES_AT = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q3_K": [108], "Q2_K": [80, 82], "NVFP4": [], "IQ1_M": []}
SCALES_AT |= {name: [0] for name in IQ_TYPES}


def float_scales_at(kind):
    return (SCALES_AT | {"Q5_1": [0, 2], "MXFP4": []}).get(kind, [0])


def random_blocks(kind, rows, inputs, seed=0):
    """Every bit is random but for those of the scales, which are finite and small."""
    random, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (rows, inputs // weights, size), np.uint8)
    for at in float_scales_at(kind):
        scales = random.uniform(-1e-4, 1e-4, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = random.integers(116, 122, blocks.shape[:2])
    if kind == "NVFP4":
        blocks[..., :4] &= 0x07
    if kind == "IQ1_M":  # the top nibble of its float16 scale is that of the last byte
        blocks[..., -1] &= 0x1F
    return blocks.reshape(rows, -1)
