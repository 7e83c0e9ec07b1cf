"""Runs a program on several threads, in one native call that does not hold the GIL.

Each operation is split into tasks. A thread does its own share first, and then steals tasks from the other threads. So
if the OS preempts a thread, say to run the HTTP server, the step waits for one of its tasks at most.
"""

import threading
import weakref
from typing import Any

import numba
import numpy as np

from kvkeep.backends.cpu import records
from kvkeep.backends.cpu.attention import attend_task, attention_tasks
from kvkeep.backends.cpu.elementwise import gate_task, normalise_task
from kvkeep.backends.cpu.entries import prepare_task
from kvkeep.backends.cpu.experts import choose_task, combine_task, sort_task
from kvkeep.backends.cpu.linear import BAND, band_count, linear_task
from kvkeep.backends.cpu.memory import atomic_add, atomic_get, get_int, kernel, prefetch, set_int, yield_cpu, zero_bytes
from kvkeep.backends.cpu.records import LINEAR, choice_row, matrix_at, op_at, step_at, tables_at, token_at, token_count
from kvkeep.backends.cpu.recurrent import convolution_tasks, convolve_task, delta_rule_task
from kvkeep.backends.cpu.sources import SOURCES_HASH
from kvkeep.backends.cpu.tiles import PANEL, STRIP

LINE = 64  # each counter has a cache line to itself
# Offsets into the board, the memory through which threads coordinate. PHASE is a counter that is odd while a step runs,
# INSIDE counts the threads that are working on that step, and CURRENT holds the step's address.
PHASE, INSIDE, CURRENT = 0, LINE, 2 * LINE
SPINS = 2000  # polls of a counter before a waiting thread starts to yield its core
AHEAD_BYTES = 256 << 10  # the most to prefetch, which must fit in the L2 cache
IDLE_YIELDS = 3000  # before a helper sleeps: 1 to 2 ms, longer than the Python code between two steps takes


@kernel
def task_count(op: Any, step: Any) -> int:
    if op.code == LINEAR:
        return op.panels * band_count(op, step)
    if op.code == records.PREPARE:
        return token_count(op, step) * tables_at(op.tables, 0).kv_heads
    if op.code == records.ATTEND:
        return attention_tasks(op, tables_at(op.tables, 0))
    if op.code == records.CONVOLVE:
        return step.chunk_count * convolution_tasks(op)
    if op.code == records.DELTA_RULE:
        return step.chunk_count * op.heads
    if op.code == records.GATE:
        return token_count(op, step) * op.choices
    return 1 if op.code == records.SORT else token_count(op, step)


@kernel
def run_task(op: Any, step: Any, task: int, scratch: int) -> None:
    """Run one task of any operation but a product."""
    if op.code == records.PREPARE:
        kv_head, token = divmod(task, token_count(op, step))
        prepare_task(op, tables_at(op.tables, 0), token_at(op, step, token), kv_head, scratch)
    elif op.code == records.ATTEND:
        attend_task(op, tables_at(op.tables, 0), task, scratch)
    elif op.code == records.NORMALISE:
        normalise_task(op, token_at(op, step, task), scratch)
    elif op.code == records.GATE:
        gate_task(op, choice_row(op, step, task))
    elif op.code == records.CONVOLVE:
        convolve_task(op, step, task)
    elif op.code == records.DELTA_RULE:
        delta_rule_task(op, step, task, scratch)
    elif op.code == records.CHOOSE:
        choose_task(op, step, token_at(op, step, task), scratch)
    elif op.code == records.SORT:
        sort_task(op, step, scratch)
    else:
        combine_task(op, step, token_at(op, step, task))


@kernel
def wait_for(counter: int, value: int) -> None:
    polls = 0
    while atomic_get(counter) != value:
        polls += 1
        if polls > SPINS:
            yield_cpu()


@kernel
def fetch_ahead(step: Any, index: int, thread: int, done: int, total: int, fetched: int) -> int:
    """Prefetch this thread's share of the next linear layer's weights, until the counter `done` reaches `total`.

    This keeps the memory bus busy while other threads finish. `fetched` is how many bytes of each stream have been
    prefetched already. Returns the new count, or 0 if the next operation is the one that uses those weights.
    """
    following = index + 1
    while following < step.ops and op_at(step.program, following).code != LINEAR:
        following += 1
    if following == step.ops or step.row_count > BAND:
        return 0
    op = op_at(step.program, following)
    if op.band_count:  # the experts may not have been chosen yet
        return 0
    first = matrix_at(op.matrices, 0).weights + -(-op.panels * thread // step.threads) * op.panel_stride
    streams = 1 if op.strip_stride < op.panel_stride else PANEL // STRIP
    while (
        fetched < min(op.panels // step.threads * op.panel_stride, AHEAD_BYTES // streams) and atomic_get(done) != total
    ):
        for stream in range(streams):
            prefetch(first + stream * op.strip_stride + fetched)
        fetched += LINE
    return 0 if following == index + 1 else fetched


@kernel
def work(step: Any, thread: int) -> None:
    """Run one thread's part of a step. All threads finish an operation before any starts the next."""
    threads, scratch = step.threads, step.scratch + thread * step.scratch_bytes
    fetched = 0
    for index in range(step.ops):
        op = op_at(step.program, index)
        done = step.counters + index * (threads + 1) * LINE
        total, finished, band = task_count(op, step), 0, -1
        for neighbour in range(threads):
            owner = (thread + neighbour) % threads
            taken, first = done + (owner + 1) * LINE, -(-total * owner // threads)
            share = -(-total * (owner + 1) // threads) - first
            while atomic_get(taken) < share:
                task = first + atomic_add(taken, 1)
                if task >= first + share:
                    break
                if op.code == LINEAR:
                    band = linear_task(op, step, task, scratch, band)
                else:
                    run_task(op, step, task, scratch)
                finished += 1
        if finished:
            atomic_add(done, finished)
        fetched = fetch_ahead(step, index, thread, done, total, fetched)
        wait_for(done, total)


def compile_entry(sources: str) -> Any:
    """Compile the threads' entry point. It captures `sources`, so that a change to any kernel compiles it again."""

    @numba.njit("void(int64, int64, int64)", nogil=True, cache=True)
    def take_part(board: int, thread: int, address: int) -> None:
        """Thread 0 runs the step at `address` and returns. Other threads help with steps until idle for a while."""
        if len(sources) == 0:  # never true; it puts `sources` in the closure
            return
        idle, seen = 0, 0
        while idle < IDLE_YIELDS:
            if thread == 0:
                step = step_at(address, 0)
                zero_bytes(step.counters, step.ops * (step.threads + 1) * LINE)
                set_int(board + CURRENT, 0, address)
                atomic_add(board + PHASE, 1)
            phase = atomic_get(board + PHASE)
            if phase % 2 == 0 or phase == seen:
                idle += 1
                yield_cpu()
                continue
            atomic_add(board + INSIDE, 1)
            if atomic_get(board + PHASE) == phase:
                work(step_at(get_int(board + CURRENT, 0), 0), thread)
            atomic_add(board + INSIDE, -1)
            idle, seen = 0, phase
            if thread == 0:
                atomic_add(board + PHASE, 1)
                wait_for(board + INSIDE, 0)
                return

    return take_part


take_part = compile_entry(SOURCES_HASH)


class Team:
    """A thread pool: the calling thread and `size - 1` helpers.

    The helpers sleep when there is no work, and exit when the team is garbage-collected.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        board, ended = np.zeros(3 * LINE, np.uint8), threading.Event()
        self._board, self._address = board, board.ctypes.data
        self._calls = calls = [threading.Event() for _ in range(1, size)]

        def help_out(thread: int, called: threading.Event) -> None:
            while called.wait():
                called.clear()
                if ended.is_set():
                    return
                take_part(board.ctypes.data, thread, 0)

        def end() -> None:
            for event in (ended, *calls):
                event.set()

        for thread, called in enumerate(calls, 1):
            threading.Thread(target=help_out, args=(thread, called), name=f"kvkeep-cpu-{thread}", daemon=True).start()
        weakref.finalize(self, end)

    def run(self, step: int) -> None:
        for called in self._calls:
            if not called.is_set():
                called.set()
        take_part(self._address, 0, step)
