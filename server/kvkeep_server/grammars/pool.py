"""Starts the child processes of `worker.py` when they are needed, and hands them their work."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import cast

from kvkeep.chat.replies.compiler import TokenFacts, param_of
from kvkeep.chat.replies.rules import ReplyForm
from kvkeep.errors import InputError

MOST_WORKERS = 4
PATIENCE_SECONDS = 0.5  # that a request waits for a busy worker, before another one is started
# A request's CPU time: LEAST_SECONDS, and one more for each BYTES_A_SECOND of its schemas.
LEAST_SECONDS, BYTES_A_SECOND = 1.0, 32 << 10
Worker = subprocess.Popen[bytes]


class GrammarPool:
    """Runs `usable_grammar` in child processes. Any thread may use it."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._busy, self._changed = 0, threading.Condition()

    def write(self, form: ReplyForm, facts: TokenFacts) -> str:
        """Return the reply's grammar. Raises InputError if it cannot be used, or passes a worker's limits."""
        request = pickle.dumps((form, facts, LEAST_SECONDS + len(repr(form.rules)) / BYTES_A_SECOND))
        while True:
            with self._worker() as (worker, is_new):
                result = _ask(worker, request)
            if isinstance(result, str):
                return result
            if result:
                raise result
            if worker.returncode == 0 and not is_new:
                continue  # it was just ending by itself
            if worker.returncode >= 0:
                raise ChildProcessError(f"the process that compiles grammars ended with status {worker.returncode}")
            problem = f"{param_of(form)} cannot be honoured (it takes too much time or memory)"
            raise InputError(f"{problem}; simplify it", param_of(form))

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())

    @contextlib.contextmanager
    def _worker(self) -> Iterator[tuple[Worker, bool]]:
        """Yield a worker for one request, and whether it is new."""
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._busy, PATIENCE_SECONDS)
            self._changed.wait_for(lambda: self._busy < MOST_WORKERS)
            for ended in [each for each in self._idle if each.poll() is not None]:
                self._idle.remove(ended)
                _end(ended)
            is_new = not self._idle
            worker = _start() if is_new else self._idle.pop()
            self._busy += 1
        try:
            yield worker, is_new
        finally:
            with self._changed:
                self._idle.append(worker)
                self._busy -= 1
                self._changed.notify()


def _ask(worker: Worker, request: bytes) -> str | InputError | None:
    """Return the worker's answer, or None if the worker has ended."""
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(request)
        worker.stdin.flush()
        return cast(str | InputError, pickle.load(worker.stdout))
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        worker.wait()
        return None


def _start() -> Worker:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "kvkeep_server.grammars.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a crash's message could quote the request
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # so that Ctrl-C leaves it to the turns that are draining
    )


def _end(worker: Worker) -> None:
    worker.kill()
    with contextlib.suppress(BrokenPipeError), worker:  # which closes its pipes, and waits for it
        pass
