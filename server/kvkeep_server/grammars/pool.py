"""Starts the child processes of `worker.py` when they are needed, and hands them their work."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading

from kvkeep.chat.replies.compiler import TokenFacts, param_of
from kvkeep.chat.replies.rules import ReplyForm
from kvkeep.errors import InputError

MOST_WORKERS = 4
# A request's CPU time: LEAST_SECONDS, and one more for each BYTES_A_SECOND of its schemas.
LEAST_SECONDS, BYTES_A_SECOND = 1.0, 32 << 10
Worker = subprocess.Popen[bytes]


class GrammarPool:
    """Runs `usable_grammar` in child processes. Any thread may use it."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._slots = threading.Semaphore(MOST_WORKERS)

    def write(self, form: ReplyForm, facts: TokenFacts) -> str:
        """Return the reply's grammar. Raises InputError if it cannot be used, or passes a worker's limits."""
        request = pickle.dumps((form, facts, LEAST_SECONDS + len(repr(form.rules)) / BYTES_A_SECOND))
        with self._slots:
            while (result := self._ask(request, param_of(form))) is None:
                pass
        if isinstance(result, InputError):
            raise result
        return result

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())

    def _ask(self, request: bytes, param: str) -> str | InputError | None:
        """Return a worker's answer, or None if the worker had already ended while it was idle."""
        try:
            worker, was_idle = self._idle.pop(), True
        except IndexError:
            worker, was_idle = _start(), False
        assert worker.stdin and worker.stdout
        had_ended = worker.poll() is not None
        try:
            worker.stdin.write(request)
            worker.stdin.flush()
            result: str | InputError = pickle.load(worker.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = worker.wait()
            _end(worker)
            if was_idle and (had_ended or status == 0):
                return None
            if status >= 0:
                raise ChildProcessError(f"the process that compiles grammars ended with status {status}") from None
            return InputError(f"{param} cannot be honoured (it takes too much time or memory); simplify it", param)
        self._idle.append(worker)
        return result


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
