"""Runs an engine on a thread of its own. Any other thread can hand it turns."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvkeep.engine.engine import Engine
from kvkeep.engine.turn import Turn
from kvkeep.errors import KvkeepError
from kvkeep.models.load import Model

T = TypeVar("T")
STOP_SECONDS = 5


class EngineThread:
    """Runs an `Engine` on a background thread, which ends at `stop`, when this object is freed, or at exit."""

    def __init__(self, model: Model, speculate: bool = False) -> None:
        self._loop, self._submitting = _Loop(Engine(model, speculate)), threading.Lock()
        self._stop = weakref.finalize(self, self._loop.stop)

    def submit(self, turn: Turn) -> None:
        engine = self._loop.engine
        with self._submitting:
            if not self._stop.alive:
                raise KvkeepError("the runtime has been closed; load the model again")
            self._loop.inbox.put(lambda: engine.add(turn))

    def call(self, action: Callable[[], T]) -> Future[T]:
        """Run `action` on the engine's thread between two steps, and return a future of its result."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

        self._loop.inbox.put(run)
        return future

    def stalled_seconds(self) -> float:
        """Return the seconds that the current step has taken so far: 0 if idle, and infinity if the thread has died."""
        if not self._loop.thread.is_alive():
            return float("inf")
        since = self._loop.busy_since
        return 0.0 if since is None else time.monotonic() - since

    def stop(self) -> None:
        """Cancel the running turns, and wait briefly for them to end."""
        with self._submitting:
            self._stop()


class _Loop:
    """The engine's thread and its inbox. It is a separate object so that the thread does not keep its owner alive."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.busy_since: float | None = None
        self.thread = threading.Thread(target=self._run, name="kvkeep-engine", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.inbox.put(None)
        if threading.current_thread() is not self.thread:
            self.thread.join(STOP_SECONDS)

    def _run(self) -> None:
        while self._empty_inbox():
            self.busy_since = time.monotonic()
            self.engine.step()
        for turn in self.engine.turns:
            turn.cancelled = True
        self.engine.run([])

    def _empty_inbox(self) -> bool:
        """Run the inbox's actions, and wait for more while no turn is running. Returns False when told to stop."""
        while not self.engine.turns or not self.inbox.empty():
            self.busy_since = None
            action = self.inbox.get()
            self.busy_since = time.monotonic()
            if action is None:
                return False
            action()
            del action  # or it would keep its turn's K/V alive during the next wait
        return True
