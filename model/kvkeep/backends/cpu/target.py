"""The CPU that the kernels are compiled for."""

import contextlib
import ctypes
from pathlib import Path

from numba.core import config
from numba.core.codegen import get_host_cpu_features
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


def l1_data_bytes(caches: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> int:
    """Return the size of a core's L1 data cache. Only Linux tells, so elsewhere it is the smallest that is common."""
    for cache in caches.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if (level, kind) == ("1", "Data"):
                return int(size.removesuffix("K")) << 10
    return 32 << 10


TRIPLE, _, _listed = cpu_target.target_context.codegen().magic_tuple()
FEATURES = with_unlisted_features(TRIPLE, _listed)
# Without these instructions LLVM would call a library function that Numba does not provide.
CONVERTS_FLOAT16 = is_arm(TRIPLE) or "+f16c" in FEATURES.split(",")
L1_BYTES = l1_data_bytes()
# Zen 5 reads quantised weights fastest as one stream, and Zen 2 and 3 as several. That is a matter of the CPU's age,
# so it is told by the host's own features, whatever instructions the kernels are held to.
READS_ONE_STREAM = "+avx512f" in get_host_cpu_features().split(",")
