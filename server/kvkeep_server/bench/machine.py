"""The two limits of the CPU: how fast its threads can read memory, and multiply and add in float32."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.memory import F32, FLOAT, INT, prefetch, primitive
from kvkeep.backends.cpu.tiles import SQUARE
from kvkeep.backends.cpu.vectors import emit_fma, emit_splat, lane_sum, load, splat
from kvkeep_server.bench.contestant import Trial

CHAINS = 12 * SQUARE  # independent sums, enough to hide the latency of an addition
BYTES = 1 << 30  # far more than any cache holds
ROUNDS = 30_000_000


@primitive(FLOAT, INT, FLOAT)
def _chains(b: Any, rounds: Any, value: Any) -> Any:
    factor = emit_splat(b, value, CHAINS)
    sums = cgutils.alloca_once_value(b, ir.VectorType(F32, CHAINS)([float(lane) for lane in range(CHAINS)]))
    with cgutils.for_range(b, rounds):
        b.store(emit_fma(b, b.load(sums), factor, factor), sums)
    total, result = b.load(sums), F32(0)
    for lane in range(CHAINS):
        result = b.fadd(result, b.extract_element(total, ir.IntType(32)(lane)))
    return result


@numba.njit("float32(int64, float32)", nogil=True)
def _multiply(rounds: int, value: float) -> float:
    return _chains(rounds, value)


@numba.njit("float32(int64, int64)", nogil=True)
def _read(address: int, size: int) -> float:
    total = splat(0.0)
    for line in range(address, address + size, 64):
        prefetch(line + 4096)
        total = total + load(line, 0)
    return lane_sum(total)


def _rate(threads: int, work: Callable[[int], float], each: float) -> Trial:
    def trial() -> float:
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            list(pool.map(work, range(threads)))
            return threads * each / 1e9 / (time.perf_counter() - began)

    return trial


def bandwidth(threads: int) -> Trial:
    """GB a second."""
    data = np.ones((threads, BYTES // threads // 64 * 16), np.float32)
    return _rate(threads, lambda thread: _read(data[thread].ctypes.data, data[thread].nbytes), data[0].nbytes)


def arithmetic(threads: int) -> Trial:
    """GFLOP a second."""
    return _rate(threads, lambda _: _multiply(ROUNDS, 0.5), 2 * CHAINS * ROUNDS)
