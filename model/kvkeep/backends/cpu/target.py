"""The CPU that the kernels are compiled for."""

import ctypes

from numba.core import config
from numba.core.registry import cpu_target

AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # Linux's names: the key of an ARM CPU's capabilities, and the dot product's bit


def is_arm(triple: str) -> bool:
    return triple.startswith(("aarch64", "arm64"))


def with_unlisted_features(triple: str, features: str) -> str:
    """Add the dot product to LLVM's list of the host's features. On Linux, LLVM never lists it, so ask the system."""
    if not (is_arm(triple) and "linux" in triple) or config.CPU_FEATURES is not None:  # or the user chose the features
        return features
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return f"{features},+dotprod".lstrip(",") if getauxval(AT_HWCAP) & HWCAP_ASIMDDP else features


TRIPLE, _, _listed = cpu_target.target_context.codegen().magic_tuple()
FEATURES = with_unlisted_features(TRIPLE, _listed)
# Without these instructions LLVM would call a library function that Numba does not provide.
CONVERTS_FLOAT16 = is_arm(TRIPLE) or "+f16c" in FEATURES.split(",")
HAS_AVX512 = "+avx512f" in FEATURES.split(",")
