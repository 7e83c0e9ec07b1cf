"""One request's life in the engine: it extends a session's log, and waits for the reader to catch up."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from kvkeep.backends.base import Floats
from kvkeep.engine.log import Switch
from kvkeep.engine.reader import Reader
from kvkeep.engine.request import TurnRequest, check, peak_bytes, resolve_policy
from kvkeep.engine.sampling import Sampler, likeliest, log_normaliser
from kvkeep.engine.scheduler import Demand
from kvkeep.engine.session import CacheState, Session
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep.text.stream import LOOK_BACK, Detokenizer, StopFilter

Outcome = Literal["stop", "length", "aborted", "failed"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # what can be shown now: maybe nothing, maybe earlier tokens' text too
    entries: int
    evicted: int  # by this turn so far
    time: float
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class Turn:
    """Making one checks the request and changes nothing. The callbacks run on the engine's thread."""

    def __init__(self, model: Model, session: Session, request: TurnRequest) -> None:
        self.model, self.session, self.request = model, session, request
        self.policy = resolve_policy(model, session, request.policy, request.first)
        check(model, session, request, self.policy)
        self.on_token: Callable[[Token], None] | None = None
        self.on_end: Callable[[], object] | None = None
        self.tokens: list[Token] = []
        self.outcome: Outcome | None = None
        self.error: Exception | None = None
        self.cancelled = False  # any thread may set it
        self.restarts = 0
        self.start = len(session.log.tokens)  # the prompt's first position
        self.start_events = len(session.log.events)
        self.created_at = self.began_at = self.ended_at = time.perf_counter()
        self._before = session.first, session.state
        self._evicted_before = session.state.evicted if session.state and not request.rebuild else 0
        self._pause = request.checkpoint_at

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def reader(self) -> Reader:
        assert self.session.reader
        return self.session.reader

    @property
    def evicted(self) -> int:
        """Of a turn that has ended."""
        state = self.session.state
        return 0 if state is None or state is self._before[1] else max(0, state.evicted - self._evicted_before)

    def peak_bytes(self) -> int:
        return peak_bytes(self.model, self.session, self.request, self.policy)

    def begin(self) -> None:
        self.began_at = time.perf_counter()
        session, request, log = self.session, self.request, self.session.log
        if session.first is None:
            session.first = request.first
        if request.rebuild or self.policy != log.policy:
            log.events.append(Switch(self.start, self.policy, request.rebuild or not log.events))
        if request.recall:
            log.events.append(request.recall)
        log.tokens.extend(request.prompt)
        self._sampler, self._stops = Sampler(request.sampling), StopFilter(request.stop)
        self._detokenizer = Detokenizer(self.model.tokenizer.decode, log.tokens[-LOOK_BACK:])
        session.open(self.model.backend, len(log.tokens) + request.max_tokens)

    def demand(self) -> Demand:
        """No room means that all is read: the turn needs no step to go on."""
        reader = self.reader
        restarts, room = reader.restarts, reader.prepare(self._pause)
        if not room and self._pause is not None:
            if reader.position == self._pause:
                self.session.checkpoint = None
                self.session.checkpoint = reader.snapshot()
            self._pause, room = None, reader.prepare()
        if reader.position >= self.start - 1 or self.request.rebuild:
            self.restarts += reader.restarts - restarts
        return Demand(room, reader.backlog, reader.cache.entries, bool(self.tokens) and room == 1)

    def observed(self, begin: int, end: int) -> range:
        """Of the stream tokens just read, those whose logits the observer wants."""
        if self.request.observer is None:
            return range(0)
        last = self.start + len(self.request.prompt) - 1
        return range(max(begin, self.start + self.request.observe_after - 1), min(end, last))

    def caught_up(self) -> bool:
        reader = self.reader
        return not reader.backlog and reader.applied == len(self.session.log.events) and self._pause is None

    def sample(self, logits: Floats) -> None:
        request, log = self.request, self.session.log
        choices = logits[: self.model.tokenizer.size]
        token = self._sampler.sample(choices, len(log.tokens))
        if not math.isfinite(logits[token]):
            raise ModelError("the model's logits are not finite; its weights may be damaged")
        log.tokens.append(token)
        ends = token in self.model.end_tokens and not request.ignore_eos
        text = "" if ends else self._stops.add(self._detokenizer.add(token))
        stops = ends or self._stops.stopped
        last = stops or len(self.tokens) + 1 == request.max_tokens
        logprob = None
        top: tuple[tuple[int, float], ...] = ()
        if request.logprobs:
            normaliser = log_normaliser(logits)
            logprob = float(logits[token]) - normaliser
            if request.top_logprobs:
                top = tuple(
                    (each, float(logits[each]) - normaliser) for each in likeliest(choices, request.top_logprobs)
                )
        text += self._stops.held if last else ""
        evicted = max(0, self.reader.evicted - self._evicted_before)
        self.tokens.append(Token(token, text, self.reader.cache.entries, evicted, time.perf_counter(), logprob, top))
        if self.on_token:
            self.on_token(self.tokens[-1])
        if last:
            self.finish("stop" if stops else "length")

    def finish(self, outcome: Outcome) -> None:
        self.session.state = CacheState.of(self.reader)
        self._end(outcome)

    def abort(self) -> None:
        """Keep the tokens read so far. A turn that has read none of its own leaves no trace."""
        reader = self.session.reader
        if not self.tokens and (reader is None or reader.position <= self.start or not reader.at_rest):
            self.undo()
            self._end("aborted")
            return
        if reader and not self.tokens:
            self.session.truncate(reader.position, reader.applied)
        self.finish("aborted")

    def fail(self, error: Exception) -> None:
        self.error, self.session.reader = error, None
        self.undo()
        self._end("failed")

    def undo(self) -> None:
        """Put the session back as it was. If its cache has moved on, the next turn replays the log."""
        self.session.truncate(self.start, self.start_events)
        self.session.first, self.session.state = self._before

    def _end(self, outcome: Outcome) -> None:
        self.outcome, self.ended_at = outcome, time.perf_counter()
        on_end, self.on_end, self.on_token = self.on_end, None, None
        if on_end:
            on_end()
