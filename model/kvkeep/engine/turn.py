"""One turn in the engine: it adds a prompt to a session's log, waits until that is read, and then samples tokens."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from kvkeep.backends.base import Chunk, Floats
from kvkeep.engine.log import Switch, TurnEnd
from kvkeep.engine.reader import Reader
from kvkeep.engine.request import TurnRequest, check, peak_bytes, session_shares
from kvkeep.engine.sampling import Sampler, likeliest, log_normaliser
from kvkeep.engine.scheduler import Demand
from kvkeep.engine.session import CacheState, Session
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep.text.stream import LOOK_BACK, Detokenizer, StopFilter

OBSERVED_ROWS = 48  # logits are large, so a prompt's are made this many at a time
Outcome = Literal["stop", "length", "aborted", "failed"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # the text that is ready to show; it may be empty, or include text held back from earlier tokens
    entries: int
    evicted: int  # by this turn so far
    time: float
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class Turn:
    """One request on a session, as the engine runs it.

    The constructor only validates the request; the session is not changed until `begin`. The callbacks `on_token` and
    `on_end` run on the engine's thread.
    """

    def __init__(self, model: Model, session: Session, request: TurnRequest) -> None:
        self.model, self.session, self.request = model, session, request
        self.shares = session_shares(model, session, request.rebuild) if request.policy.wants_calibration else None
        first = request.first if session.first is None else session.first
        self.policy = request.policy.resolve(model.shape.context, first, has_shares=bool(self.shares))
        check(model, session, request, self.policy)
        self.on_token: Callable[[Token], None] | None = None
        self.on_end: Callable[[], object] | None = None
        self.tokens: list[Token] = []
        self.outcome: Outcome | None = None
        self.error: Exception | None = None
        self.is_kept = False  # True once the turn has ended and all or part of it stays in the session's log
        self.cancelled = False  # any thread may set it
        self.restarts = 0
        self.reused = 0  # how many of the stream's tokens the cache had already read when the turn began
        self.size_before = session.log.size
        self.start = self.size_before.tokens  # the prompt's first position
        self.created_at = self.began_at = self.ended_at = time.perf_counter()
        self._before = session.first, session.state
        self._evicted_before = session.state.evicted if session.state and not request.rebuild else 0
        self._checkpoint_at = request.checkpoint_at

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def reader(self) -> Reader:
        assert self.session.reader
        return self.session.reader

    @property
    def evicted(self) -> int:
        """The number of entries that this turn evicted. Valid only after the turn has ended."""
        state = self.session.state
        return 0 if state is None or state is self._before[1] else max(0, state.evicted - self._evicted_before)

    def peak_bytes(self) -> int:
        return peak_bytes(self.model, self.session, self.request, self.policy)

    def skip_checkpoint(self) -> None:
        """Before the turn begins, give up its checkpoints to save memory."""
        self.request, self._checkpoint_at = replace(self.request, checkpoint_at=None), None
        self.session.checkpoint = self.session.resume = None

    @property
    def end_position(self) -> int:
        """The position that the reader must reach before the turn can sample its first token, or end."""
        return self.start + len(self.request.prompt) - self.request.unread

    def begin(self) -> None:
        self.began_at = time.perf_counter()
        session, request, log = self.session, self.request, self.session.log
        if session.first is None:
            session.first = request.first
        has_other_shares = self.shares is not None and self.shares != log.shares
        if request.rebuild or self.policy != log.policy or has_other_shares:
            log.events.append(Switch(self.start, self.policy, request.rebuild or not log.events, self.shares))
        if request.recall:
            log.events.append(request.recall)
        log.tokens.extend(request.prompt)
        log.roles.extend(request.roles)
        self._stop_at = max(self.end_position, log.events[-1].at) if request.unread else None
        self._sampler, self._stops = Sampler(request.sampling), StopFilter(request.stop)
        self._detokenizer = Detokenizer(self.model.tokenizer.decode, log.tokens[-LOOK_BACK:])
        self.reused = session.open(self.model.backend, len(log.tokens) + request.max_tokens).position

    def demand(self) -> Demand:
        """Say how much the turn could read in the next step. A room of 0 means that it has read everything."""
        reader = self.reader
        room = 0 if self._checkpoint_at is None else reader.prepare(self._checkpoint_at, before_events=True)
        if not room:
            if reader.position == self._checkpoint_at:
                self.session.checkpoint = None  # first, so that two are never in memory at once
                self.session.checkpoint = reader.snapshot()
            self._checkpoint_at, room = None, reader.prepare(self._stop_at)
        return Demand(room, reader.backlog, reader.cache.entries, is_generating=bool(self.tokens) and room == 1)

    def stage(self, count: int) -> Chunk:
        reader = self.reader
        restarts, chunk = reader.restarts, reader.take(count)
        # Restarts while replaying earlier turns are not this turn's.
        if reader.position >= self.start - 1 or self.request.rebuild:
            self.restarts += reader.restarts - restarts
        return chunk

    def accept(self, chunk: Chunk, hidden: Floats) -> None:
        """Add the chunk to the cache. If the request has an observer, as for scoring, pass it the prompt's logits."""
        first, previous, request = self.reader.position, self.reader.hidden, self.request
        self.reader.accept(chunk, hidden)
        if request.observer is None:
            return
        if not request.observe_after and first <= self.start < self.reader.position:
            # The token that predicts the prompt's first may have been read by an earlier turn.
            row = previous if first == self.start else hidden[self.start - 1 - first]
            assert row is not None
            request.observer(self.start, self.model.decoder.logits(row[None]))
        stop = min(self.reader.position, self.start + len(request.prompt) - 1)
        for position in range(max(first, self.start + max(0, request.observe_after - 1)), stop, OBSERVED_ROWS):
            rows = hidden[position - first : min(position + OBSERVED_ROWS, stop) - first]
            request.observer(position + 1, self.model.decoder.logits(rows))

    def caught_up(self) -> bool:
        reader = self.reader
        if self._checkpoint_at is not None or not reader.at_rest or reader.applied < len(reader.log.events):
            return False
        return reader.backlog <= self.request.unread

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
        log = self.session.log
        end = TurnEnd(len(log.tokens), len(log.events), self.reader.backlog)
        if log.turn_ends[-1:] != [end]:
            log.turn_ends.append(end)
        self.session.state, self.is_kept = CacheState.of(self.reader), True
        self._end(outcome)

    def abort(self) -> None:
        """End a cancelled turn, keeping the tokens read so far. If it has read and generated none, undo it entirely.

        Tokens can be kept only while `reader.at_rest`. Until then this does nothing, and the next step calls it again.
        """
        reader, log = self.reader, self.session.log
        if not self.tokens and reader.position <= self.start:
            self.undo()
            self._end("aborted")
        elif reader.at_rest:
            if not self.tokens:
                log.truncate(log.size_at(reader.position)._replace(events=reader.applied))
            self.finish("aborted")

    def fail(self, error: Exception) -> None:
        self.error = error
        self.undo()
        self._end("failed")

    def undo(self) -> None:
        """Put the session back as it was. If its cache has read any of this turn, the next turn replays the log."""
        session = self.session
        session.log.truncate(self.size_before)
        session.go_back(session.log)
        (session.first, session.state), self.is_kept = self._before, False

    def _end(self, outcome: Outcome) -> None:
        self.outcome, self.ended_at = outcome, time.perf_counter()
        on_end, self.on_end, self.on_token = self.on_end, None, None
        if on_end:
            on_end()
