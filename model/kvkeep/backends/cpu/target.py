"""The CPU that the kernels are compiled for."""

from numba.core.registry import cpu_target

TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()


def is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


# Without these instructions LLVM would call a library function that Numba does not provide.
CONVERTS_FLOAT16 = is_arm(TRIPLE) or "+f16c" in FEATURES.split(",")
HAS_AVX512 = "+avx512f" in FEATURES.split(",")
