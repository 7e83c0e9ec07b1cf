"""Settings of the whole process, which only a server may change."""

import asyncio
import ctypes
import platform
import sys

TRIM_SECONDS = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
OWN_MAPPING_BYTES = 4 << 20  # smaller arrays come and go in every step, and mapping each would be slow
SWITCH_SECONDS = 0.0005


def tune_process() -> None:
    """Set how often threads switch, and how the allocator behaves. Call it before any thread is started."""
    # The engine needs the GIL several times in a step. By default, a thread that tokenises keeps it for 5 ms each time.
    sys.setswitchinterval(SWITCH_SECONDS)
    if glibc := _glibc():
        # By default each thread keeps a heap of its own, and arrays of up to 32 MiB stay in it after they are freed.
        glibc.mallopt(M_ARENA_MAX, 2)
        glibc.mallopt(M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
        glibc.mallopt(M_TRIM_THRESHOLD, 4 * OWN_MAPPING_BYTES)  # or the heap's end would be freed in every step


async def keep_heap_small() -> None:
    """Give the heap's free pages back to the system, which glibc does by itself only for those at its end."""
    glibc = _glibc()
    while glibc:
        await asyncio.sleep(TRIM_SECONDS)
        await asyncio.to_thread(glibc.malloc_trim, 0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
