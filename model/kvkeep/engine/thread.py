"""An engine on a thread of its own, which other threads hand work to."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvkeep.engine.engine import Engine
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model

T = TypeVar("T")


class EngineThread:
    def __init__(self, model: Model) -> None:
        self._engine = Engine(model)
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._serve, name="kvkeep-engine", daemon=True)
        self._thread.start()

    def submit(self, turn: Turn) -> None:
        self._inbox.put(lambda: self._engine.add(turn))

    def call(self, action: Callable[[], T]) -> Future[T]:
        """Run `action` between two steps, where it may read any idle session's cache."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(action())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(run)
        return future

    def stalled_seconds(self) -> float:
        """How long the present step has taken so far."""
        if not self._thread.is_alive():
            return float("inf")
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def stop(self, timeout: float = 5.0) -> None:
        self._inbox.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while True:
            while not self._engine.turns or not self._inbox.empty():
                self._busy_since = None
                if not self._do(self._inbox.get()):
                    return
            self._busy_since = time.monotonic()
            self._engine.step()

    def _do(self, action: Callable[[], None] | None) -> bool:
        self._busy_since = time.monotonic()
        if action:
            action()
        return action is not None
