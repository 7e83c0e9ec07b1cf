"""Tunes the allocator and thread switching. These affect the whole process, so only the server changes them."""

import asyncio
import gc
import sys
from collections.abc import Callable

from kvkeep.backends.host import GLIBC, trim_heap

TRIM_SECONDS = 1
GARBAGE_BYTES = 1 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
OWN_MAPPING_BYTES = 4 << 20  # smaller arrays come and go in every step, and mapping each would be slow
SWITCH_SECONDS = 0.0005


def tune_process() -> None:
    """Set how often threads switch, and how the allocator behaves. Call it before any thread is started."""
    # The engine needs the GIL several times in a step. By default, a thread that tokenises keeps it for 5 ms each time.
    sys.setswitchinterval(SWITCH_SECONDS)
    if GLIBC:
        # By default each thread keeps a heap of its own, and arrays of up to 32 MiB stay in it after they are freed.
        GLIBC.mallopt(M_ARENA_MAX, 2)
        GLIBC.mallopt(M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
        GLIBC.mallopt(M_TRIM_THRESHOLD, 4 * OWN_MAPPING_BYTES)  # or the heap's end would be freed in every step


def freeze_heap() -> None:
    """Hide all that exists now from the garbage collector, whose full passes hold up every thread."""
    gc.collect()
    gc.freeze()


async def keep_heap_small(received_bytes: Callable[[], int]) -> None:
    """Give free memory back to the system every second. `received_bytes` returns the size of all ended requests.

    A request can leave reference cycles, such as an error with its traceback. Python would collect them only once many
    more objects had been made, so they are collected here after each GARBAGE_BYTES of requests.
    """
    collected_at = 0
    while True:
        await asyncio.sleep(TRIM_SECONDS)
        if received_bytes() - collected_at > GARBAGE_BYTES:
            collected_at = received_bytes()
            gc.collect()
        await asyncio.to_thread(trim_heap)
