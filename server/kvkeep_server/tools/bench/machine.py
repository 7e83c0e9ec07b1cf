"""The limits of the CPU: how fast its threads can read memory, and multiply and add in float32 and in int8."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from kvkeep.backends.cpu.dots import DOTS, Integers
from kvkeep.backends.cpu.integer_tiles import INTEGER_ROWS
from kvkeep.backends.cpu.memory import F32, FLOAT, I32, INT, VOID, pointer, prefetch, primitive
from kvkeep.backends.cpu.products import INSTRUCTIONS
from kvkeep.backends.cpu.rounding import ROUNDED_BYTES, Inputs
from kvkeep.backends.cpu.tiles import SQUARE
from kvkeep.backends.cpu.vectors import emit_fma, emit_splat, lane_sum, load, splat
from kvkeep.backends.formats import INPUT_GROUP
from kvkeep.backends.host import allocate
from kvkeep_server.tools.bench.contestant import Trial

CHAINS = 12  # independent sums, enough to hide the latency of an addition
BYTES = 1 << 30  # far more than any cache holds
STREAMS = 4  # for each thread: one alone does not reach the limit
AHEAD_BYTES = 2048
ROUNDS = 30_000_000


@primitive(FLOAT, INT, FLOAT)
def _chains(b: Any, rounds: Any, value: Any) -> Any:
    factor, result = emit_splat(b, value, SQUARE), F32(0)
    starts = np.arange(CHAINS * SQUARE, dtype=float).reshape(CHAINS, SQUARE).tolist()
    sums = [cgutils.alloca_once_value(b, ir.VectorType(F32, SQUARE)(start)) for start in starts]
    with cgutils.for_range(b, rounds):
        for total in sums:
            b.store(emit_fma(b, b.load(total), factor, factor), total)
    for total, lane in itertools.product(sums, range(SQUARE)):
        result = b.fadd(result, b.extract_element(b.load(total), ir.IntType(32)(lane)))
    return result


@numba.njit("float32(int64, float32)", nogil=True)
def _multiply(rounds: int, value: float) -> float:
    return _chains(rounds, value)


@primitive(VOID, INT, INT)
def _dots(b: Any, rounds: Any, address: Any) -> None:
    """The kernels' own dot products on 4-bit weights, their quickest, with no unpacking and no scaling."""
    dots = DOTS[INSTRUCTIONS]
    words, size = ir.VectorType(I32, dots.columns), 4 * dots.columns
    with cgutils.for_range(b, rounds):
        quads = [lambda at=at: b.load(pointer(b, address, words, size * at), align=1) for at in range(8)]
        tokens = [Inputs(b, address, ROUNDED_BYTES * row) for row in range(INTEGER_ROWS)]
        for row, total in enumerate(dots.sums(b, Integers(quads, 4, columns=dots.columns), tokens)):
            b.store(total, pointer(b, address, total.type, size * (8 + row)), align=1)
        b.fence("seq_cst", "singlethread")  # or the compiler would see that every round is the same


@numba.njit("float32(int64, int64)", nogil=True)
def _multiply_integers(rounds: int, address: int) -> float:
    _dots(rounds, address)
    return 0


@numba.njit("float32(int64, int64)", nogil=True)
def _read(address: int, size: int) -> float:
    total = splat(0.0)
    for first in range(address, address + size // STREAMS, 64):
        for stream in range(STREAMS):
            line = first + stream * (size // STREAMS)
            prefetch(line + AHEAD_BYTES)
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
    data = np.ones((threads, (BYTES // threads // 4096 * 64 + STREAMS) * 16), np.float32)
    return _rate(threads, lambda thread: _read(data[thread].ctypes.data, data[thread].nbytes), data[0].nbytes)


def arithmetic(threads: int) -> Trial:
    """GFLOP a second."""
    return _rate(threads, lambda _: _multiply(ROUNDS, 0.5), 2 * CHAINS * SQUARE * ROUNDS)


def integer_arithmetic(threads: int) -> Trial:
    """Billions of operations a second."""
    data, rounds = allocate(threads * 4096).reshape(threads, -1), ROUNDS // 8  # aligned, or each load would be two
    operations = 2 * INPUT_GROUP * DOTS[INSTRUCTIONS].columns * INTEGER_ROWS * rounds
    return _rate(threads, lambda thread: _multiply_integers(rounds, data[thread].ctypes.data), operations)


def limits(threads: int) -> dict[str, Trial]:
    return {
        "gb_per_second": bandwidth(threads),
        "gflops": arithmetic(threads),
        "int8_gops": integer_arithmetic(threads),
    }
