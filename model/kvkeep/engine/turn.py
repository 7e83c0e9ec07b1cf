"""One turn in the engine: it adds a prompt to a session's log, waits until that is read, and then samples tokens."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from kvkeep.backends.base import Chunk, Floats
from kvkeep.engine.copying import Copier
from kvkeep.engine.drafts import Drafter
from kvkeep.engine.log import Event, Log, Skim, Switch, TurnEnd
from kvkeep.engine.reader import Reader
from kvkeep.engine.request import TurnRequest, checked, peak_bytes, session_pins, session_shares
from kvkeep.engine.scheduler import Demand
from kvkeep.engine.session import CacheState, Session
from kvkeep.engine.writing import Writer, Written
from kvkeep.models.load import Model
from kvkeep.policies.base import LARGEST, Opening
from kvkeep.spans import Span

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
    own_text: str = ""  # what this token adds to the text, whether or not a stop string holds it back or cuts it off
    is_last: bool = False


class Turn:
    """One request on a session, as the engine runs it.

    The constructor only validates the request; the session is not changed until `begin`. The callbacks run on the
    engine's thread.

    A turn pauses, and leaves the engine, once its reply has `granted_tokens`. Its owner then finds more memory, raises
    that number and adds the turn again. If the session's cache was dropped meanwhile, the turn replays the log.
    """

    def __init__(self, model: Model, session: Session, request: TurnRequest) -> None:
        self.model, self.session = model, session
        self.shares = session_shares(model, session, request.rebuild) if request.policy.wants_calibration else None
        first = request.first if session.first is None else session.first
        self.policy = request.policy.resolve(model.shape.context, Opening(first), has_shares=bool(self.shares))
        self.request = checked(model, session, request, self.policy)
        self.on_token: Callable[[Token], None] | None = None
        self.on_end: Callable[[], object] | None = None
        self.on_pause: Callable[[], object] | None = None
        self.tokens: list[Token] = []
        self.granted_tokens = self.request.max_tokens
        self._state_at_pause: CacheState | None = None  # until it generates again
        self.outcome: Outcome | None = None
        self.error: Exception | None = None
        self.is_kept = False  # True once the turn has ended and all or part of it stays in the session's log
        self.cancelled = False  # any thread may set it
        self.restarts = 0
        self.drafted = self.drafts_kept = 0  # tokens
        self.has_drafts = False  # in the chunk that it has staged
        self.reused = 0  # how many of the stream's tokens the cache had already read when the turn began
        self.skims: list[Span] = []  # what it passes over from there on, while replaying earlier turns too
        self.copier = Copier(request.checkpoint_at, request.shares_checkpoint)
        self._log, self.size_before = session.log, session.log.size
        self.start = self.size_before.tokens  # the prompt's first position
        self.created_at = self.began_at = self.ended_at = time.perf_counter()
        self._before = session.first, session.state
        self._evicted_before = session.state.evicted if session.state and not request.rebuild else 0

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def met_stop_string(self) -> bool:
        return bool(self.tokens) and self._writer.met_stop_string

    @property
    def reader(self) -> Reader:
        assert self.session.reader
        return self.session.reader

    @property
    def evicted(self) -> int:
        """The number of entries that this turn evicted. Valid only after the turn has ended."""
        state = self.session.state
        return 0 if state is None or state is self._before[1] else max(0, state.evicted - self._evicted_before)

    def branch(self) -> Session:
        """A copy of the session from before this turn, which shares the checkpoint. Any thread may call it."""
        return Session(self._log.copy(self.size_before), *self._before, resume=self.copier.shared)

    def peak_bytes(self, reply_tokens: int | None = None) -> int:
        """The most that the session allocates until the reply has so many tokens. Default: those granted."""
        to_come = (self.granted_tokens if reply_tokens is None else reply_tokens) - len(self.tokens)
        request = TurnRequest([], self.policy) if self.tokens else self.request
        return peak_bytes(self.model, self.session, request, self.policy, to_come)

    @property
    def must_pause(self) -> bool:
        return not self.outcome and not self.cancelled and 0 < self.granted_tokens <= len(self.tokens)

    def pause(self) -> None:
        self._state_at_pause = CacheState.of(self.reader)
        assert self.on_pause
        self.on_pause()

    def moved_bytes(self) -> int:
        """The size of the session's cache if the turn will copy it into a new one, to switch policies. Else 0."""
        cache = self.reader.cache
        is_moved = not self.request.rebuild and not self.policy.evicts_like(cache.policy)
        return cache.entries * self.model.backend.entry_bytes if is_moved else 0

    def skip_checkpoint(self) -> None:
        """Before the turn begins, give up its checkpoints to save memory."""
        self.request, self.copier.checkpoint_at = replace(self.request, checkpoint_at=None), None
        self.session.checkpoint = self.session.resume = None

    @property
    def end_position(self) -> int:
        """The position that the reader must reach before the turn can sample its first token, or end."""
        return self.start + len(self.request.prompt) - self.request.unread

    def log_to_read(self) -> Log:
        """Before the turn begins: a copy of the log as it will be with the prompt."""
        return self._add_to(self.session.log.copy())

    def _add_to(self, log: Log) -> Log:
        request, (pins, question), events = self.request, session_pins(self.session, self.request), list[Event]()
        has_other_shares = self.shares is not None and self.shares != log.shares
        has_other_policy = self.policy != log.policy or has_other_shares
        has_other_pins = (pins, question) != (log.pins_before(LARGEST), log.question_before(LARGEST))
        if request.rebuild or has_other_policy or has_other_pins:
            # A change of pins alone leaves the unread tokens unread, since reading them could evict what it pins.
            at = self.start if has_other_policy else min(self.start, self.end_position)
            listed = (
                bool(log.switch and log.switch.lists_question)
                if request.lists_question is None
                else request.lists_question
            )
            events.append(
                Switch(at, self.policy, request.rebuild or not log.events, self.shares, pins, question, listed)
            )
        log.events += [*events, *(Skim(*span) for span in request.skims), *filter(None, [request.recall])]
        log.tokens.extend(request.prompt)
        log.roles.extend(request.roles)
        return log

    def begin(self) -> None:
        """Add the turn to the session's log, or go on after a pause."""
        if self.tokens:
            self.session.open(self.model.backend)
            return
        self.began_at = time.perf_counter()
        session, request = self.session, self.request
        if session.first is None:
            session.first = request.first
        log = self._add_to(session.log)
        self._stop_at = max(self.end_position, log.events[-1].at) if request.unread else None
        self._writer, self._drafter = Writer(self.model, request, log.tokens, self.policy.limit), Drafter()
        reader = session.open(self.model.backend)
        self.reused, self.skims = reader.position, log.skims(reader.applied)
        self.copier.begin(reader, self.end_position)

    def demand(self) -> Demand:
        """Say how much the turn could read in the next step. A room of 0 means that it has read everything."""
        reader, pauses, room = self.reader, self.copier.pauses, 0
        while pauses and not (room := reader.prepare(pauses[0], before_events=True)):
            self.copier.copy_at_pause(self.session, reader)
        room = room or reader.prepare(self._stop_at)
        return Demand(room, reader.backlog, reader.cache.entries, is_generating=bool(self.tokens) and room == 1)

    def stage(self, count: int, most_drafts: int) -> Chunk:
        reader, drafts = self.reader, list[int]()
        if most_drafts and self.tokens and reader.backlog == 1 and reader.cache.takes_drafts:
            drafts = self._drafter.draft(
                reader.log.tokens, min(most_drafts, self.granted_tokens - len(self.tokens) - 1)
            )
        restarts, chunk = reader.restarts, reader.take(count, drafts)
        self.has_drafts = bool(drafts) and not reader.inserted
        # Restarts while replaying earlier turns are not this turn's.
        if (reader.position >= self.start - 1 or self.request.rebuild) and not (self.tokens and reader.backlog > 1):
            self.restarts += reader.restarts - restarts
        return chunk

    def accept(self, chunk: Chunk, hidden: Floats) -> None:
        """Add the chunk to the cache. If the request has an observer, as for scoring, pass it the prompt's logits."""
        first, previous, request = self.reader.position, self.reader.hidden, self.request
        self.reader.accept(chunk, hidden)
        if request.observer is None or self.tokens:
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
        if self.copier.pauses or not reader.at_rest or reader.applied < len(reader.log.events):
            return False
        return reader.backlog <= self.request.unread

    def sample(self, logits: Floats) -> None:
        self._add([self._writer.write(logits)], self.reader.cache.entries)

    def check_drafts(self, chunk: Chunk, hidden: Floats, logits: Floats) -> None:
        """Sample after each of the chunk's tokens, for as long as that gives the next. The cache takes only those."""
        written, entries = list[Written](), self.reader.cache.entries + 1
        for row, draft in zip(logits, [*chunk.tokens[1:], None], strict=True):
            written.append(self._writer.write(row))
            if written[-1].ending or written[-1].id != draft:
                break
        self.reader.accept(chunk, hidden[: len(written)])
        self.drafted, self.drafts_kept = self.drafted + len(chunk.tokens) - 1, self.drafts_kept + len(written) - 1
        if len(chunk.tokens) > 1:
            self._drafter.learn(accepted=len(written) - 1)
        self._add(written, entries)

    def _add(self, written: list[Written], first_entries: int) -> None:
        """Add tokens to the stream. The cache had `first_entries` when the first was sampled, unless it was full."""
        reader, now, self._state_at_pause = self.reader, time.perf_counter(), None
        for index, each in enumerate(written):
            entries = min(reader.cache.entries, first_entries + index)
            evicted_since = len(written) - 1 - index - (reader.cache.entries - entries)
            evicted, is_last = max(0, reader.evicted - evicted_since - self._evicted_before), each.ending is not None
            reader.log.tokens.append(each.id)
            self.tokens.append(
                Token(each.id, each.text, entries, evicted, now, each.logprob, each.top, each.own_text, is_last)
            )
            if self.on_token:
                self.on_token(self.tokens[-1])
        if ending := written[-1].ending:
            self.finish(ending)

    def finish(self, outcome: Outcome) -> None:
        log = self.session.log
        end = TurnEnd(len(log.tokens), len(log.events), 1 if self.tokens else self.reader.backlog)
        if log.turn_ends[-1:] != [end]:
            log.turn_ends.append(end)
        self.copier.copy_at_end(self.reader)
        self.session.state, self.is_kept = self._state_at_pause or CacheState.of(self.reader), True
        self._end(outcome)

    def abort(self) -> None:
        """End a cancelled turn, keeping the tokens read so far. If it has read and generated none, undo it entirely.

        Tokens can be kept only while `reader.at_rest`. Until then this does nothing, and the next step calls it again.
        """
        reader, log = self.reader, self.session.log
        if not self.tokens and reader.position <= max(self.start, self.reused):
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
        self._log.truncate(self.size_before)
        session.go_back(session.log)
        (session.first, session.state), self.is_kept = self._before, False

    def _end(self, outcome: Outcome) -> None:
        self.outcome, self.ended_at = outcome, time.perf_counter()
        on_end, self.on_end = self.on_end, None
        self.on_token = self.on_pause = self.copier.on_prefix = None
        if on_end:
            on_end()
