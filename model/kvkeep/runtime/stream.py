"""A turn that a library call has handed to the engine's thread, and the stream of its tokens."""

import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Self

from kvkeep.engine.thread import EngineThread
from kvkeep.engine.turn import Turn
from kvkeep.errors import KvkeepError
from kvkeep.models.memory import default_cache_memory
from kvkeep.session.events import Event, Generated, Whole
from kvkeep.session.live import LiveSession
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import ReplyPlan
from kvkeep.session.results import Delta, Reply
from kvkeep.session.state import State


class RunningTurn:
    """Submits a turn, and gives the session its next state once the turn has ended."""

    def __init__(
        self,
        engine: EngineThread,
        session: LiveSession,
        turn: Turn,
        state_after: Callable[[], State | None],
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        self._engine = engine  # its thread would end if nothing held it
        self._session, self.turn, self._state_after = session, turn, state_after
        self.ended, self._finishing = threading.Event(), threading.Lock()
        self.after: State | None = None
        ended = self.ended

        def on_leave() -> None:
            ended.set()
            on_end()

        turn.on_leave = on_leave
        session.lend_to(turn)
        session.hand_over()
        if wanted := turn.wanted_for_states():
            turn.room_for_states = min(wanted, default_cache_memory(turn.model) // 2)
        try:
            engine.submit(turn)
        except KvkeepError:
            session.take_back(turn, None)
            raise

    def stop(self) -> None:
        """End the turn now. The session keeps what was read and generated so far."""
        self.turn.cancelled = True
        self.ended.wait()
        with self._finishing:
            if self._session.running is self.turn:
                self.after = self._state_after()
                self._session.take_back(self.turn, self.after)

    def wait(self) -> None:
        """Wait for the turn's end, and raise its error if it failed. Ctrl-C stops it."""
        try:
            self.ended.wait()
        finally:
            self.stop()
        if self.turn.error:
            raise self.turn.error
        if self.turn.outcome == "aborted":
            raise KvkeepError("the turn was stopped, by another call on its session or by closing the runtime")


class Stream:
    """An iterator over a turn's tokens. Once it is exhausted, `reply` has the whole turn.

    Closing or dropping it stops the turn. The session keeps what was generated, which may be a little more than was
    yielded.
    """

    def __init__(self, engine: EngineThread, session: LiveSession, plan: ReplyPlan, arrived_at: float) -> None:
        self.reply: Reply | None = None
        self._session, self._arrived_at, self._logprobs = session, arrived_at, plan.turn.generation.logprobs
        self._events, self._is_open = list[Event](), True
        self._queue = batches = queue.SimpleQueue[Sequence[Event]]()  # an empty batch says that the turn has ended
        self._stream = stream = ReplyStream(plan, batches.put)
        self._running = RunningTurn(engine, session, stream.turn, stream.state_after, lambda: batches.put(()))
        weakref.finalize(self, setattr, stream.turn, "cancelled", True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._is_open:
            raise StopIteration
        try:
            self._events += (batch := self._queue.get())
        except BaseException:
            self.close()
            raise
        if batch and isinstance(last := batch[-1], Generated):
            return last.delta(self._logprobs)
        self._is_open = False
        self._running.wait()
        self._stream.finish(self._running.after or self._session.state, self._arrived_at)
        self.reply = Whole.of([*self._events, *self._queue.get()]).reply(self._logprobs)
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_open = False
        self._running.stop()
