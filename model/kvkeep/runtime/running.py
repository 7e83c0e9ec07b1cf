"""A turn that a library call has handed to the engine's thread."""

import queue
import threading
import time
import weakref
from typing import Self

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.planned import PlannedTurn
from kvkeep.conversation.requests import Generate, Request
from kvkeep.conversation.results import Delta, Reply
from kvkeep.engine.thread import EngineThread
from kvkeep.engine.turn import Token
from kvkeep.errors import KvkeepError


class RunningTurn:
    def __init__(self, engine: EngineThread, conversation: Conversation, request: Request) -> None:
        self._engine = engine  # its thread would end if nothing held it
        self._conversation, self._arrived_at = conversation, time.perf_counter()
        self._logprobs = isinstance(request, Generate) and request.logprobs
        self._tokens: queue.SimpleQueue[Token | None] = queue.SimpleQueue()
        self._ended, self._finishing, self._finished = threading.Event(), threading.Lock(), False
        self._planned = conversation.plan(request)
        if (turn := self._planned.turn) is None:
            self._on_end()
            return
        turn.on_token, turn.on_end = self._tokens.put, self._on_end
        try:
            engine.submit(turn)
        except KvkeepError:
            conversation.abandon(self._planned)
            raise

    @property
    def is_ending(self) -> bool:
        return self._ended.is_set() or bool(self._planned.turn and self._planned.turn.cancelled)

    def cancel(self) -> None:
        if self._planned.turn:
            self._planned.turn.cancelled = True

    def stop(self) -> None:
        """End the turn now. The session keeps what was read and generated so far."""
        self.cancel()
        self._ended.wait()
        with self._finishing:
            if not self._finished:
                self._finished = True
                self._conversation.finish(self._planned)

    def wait(self) -> PlannedTurn:
        """Wait for the turn's end, and raise its error if it failed. Ctrl-C stops it."""
        try:
            self._ended.wait()
        finally:
            self.stop()
        if turn := self._planned.turn:
            if turn.error:
                raise turn.error
            if turn.outcome == "aborted":
                raise KvkeepError("the turn was stopped, by another call on its session or by closing the runtime")
        return self._planned

    def reply(self) -> Reply:
        return self.wait().reply(self._arrived_at, self._logprobs)

    def next_delta(self) -> Delta | None:
        try:
            token = self._tokens.get()
        except BaseException:
            self.stop()
            raise
        return self._planned.delta(token, self._logprobs) if token else None

    def _on_end(self) -> None:
        self._ended.set()
        self._tokens.put(None)


class Stream:
    """An iterator over a turn's tokens. Once it is exhausted, `reply` has the whole turn.

    Closing or dropping it stops the turn. The session keeps what was generated, which may be a little more than was
    yielded.
    """

    def __init__(self, turn: RunningTurn) -> None:
        self._turn, self._is_open = turn, True
        self.reply: Reply | None = None
        weakref.finalize(self, turn.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._is_open:
            raise StopIteration
        if delta := self._turn.next_delta():
            return delta
        self._is_open = False
        self.reply = self._turn.reply()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_open = False
        self._turn.stop()
