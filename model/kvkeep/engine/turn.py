"""One turn in the engine: it reads the unread part of a plan's log, and then samples tokens."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from kvkeep.backends.base import Chunk, Floats
from kvkeep.cache.sizing import allocated_bytes, fixed_state_bytes
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.drafts import Drafter
from kvkeep.engine.log import Log, Recall, Skim, Switch, TurnEnd
from kvkeep.engine.plan import Generation, TurnPlan, plan_turn
from kvkeep.engine.reader import Reader, copy_of
from kvkeep.engine.scheduler import Demand
from kvkeep.engine.scorer import Scorer
from kvkeep.engine.snapshot import Loaded, Snapshot, Start, best_start
from kvkeep.engine.state_checkpoints import CheckpointRule
from kvkeep.engine.writer import Token, Writer
from kvkeep.models.load import Model
from kvkeep.policies.base import LARGEST, Policy

OBSERVED_ROWS = 48  # logits are large, so a prompt's are made this many at a time
Outcome = Literal["stop", "length", "aborted", "failed"]
# Receives a position, and the logits [rows, vocabulary] that predict the tokens from there on. It must copy what it
# keeps.
Observer = Callable[[int, Floats], None]


class Turn:
    """One request as the engine runs it. It works on its own log and cache, so a failure leaves nothing to undo.

    The caller configures it through the attributes from `start` to `on_leave`, before adding it to the engine. The
    callbacks run on the engine's thread.

    A turn pauses, and leaves the engine, once its reply has `granted_tokens`. The caller then finds more memory, raises
    that number and adds the turn again. If its reader was dropped meanwhile, it replays its log from `start`.
    """

    def __init__(self, model: Model, plan: TurnPlan) -> None:
        self.model, self.plan, self.log = model, plan, plan.log.copy()
        self.start: Start = best_start(self.log, 0, ())
        self.takes_cache = False  # see `Reader`
        self.relative: Turn | None = None  # a running turn, whose cache it copies if that is the better start
        self.is_relative_shared = False  # that turn may be another user's: see `Snapshot.shared`
        self.granted_tokens = plan.generation.max_tokens
        self.is_background = False  # it runs only while no other turn does
        self.scorer = None if plan.observe_from is None else Scorer(plan.log.tokens, plan.generation.top_logprobs)
        self.observer: Observer | None = self.scorer
        self._plain_end = self.log.plain_end()
        # A cache that can be cut back is its own checkpoint, so a copy is needed only from where that ends.
        self.checkpoint_at = max(plan.checkpoint_at, self._plain_end) if plan.checkpoint_at else None
        self.checkpoint: Snapshot | None = None  # an earlier turn's, until this turn takes a new one
        self.room_for_states = 0  # the bytes that its state checkpoints may take. See `wanted_for_states`.
        self.copies_at: set[int] = set()  # positions at which `on_copy` gets a copy of the cache
        self.on_copy: Callable[[Snapshot], None] | None = None
        self.on_token: Callable[[Token], None] | None = None
        self.on_leave: Callable[[], object] | None = None  # when it pauses or ends
        self.cancelled = False  # any thread may set it

        self.reader: Reader | None = None
        self.tokens: list[Token] = []
        self.reply_recalls: list[Recall] = []
        self.outcome: Outcome | None = None
        self.error: Exception | None = None
        self.state: CacheState | None = None  # at its last pause or its end. None if it failed or added nothing.
        self.reused = 0  # how many of the stream's tokens the cache had already read when the turn began
        self.skims: list[tuple[int, int]] = []  # the spans skimmed after its start, by earlier turns too
        self.restarts = self.drafted = self.drafts_kept = 0
        self.has_drafts = False  # in the chunk that it has staged
        self.created_at = self.began_at = self.ended_at = time.perf_counter()
        self._observed = plan.observe_from or 0
        self._rule = CheckpointRule(self.log, plan.checkpoint_at) if model.backend.state_bytes else None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def recalls(self) -> list[Recall]:
        """The turn's recalls: that for its prompt, and then those in its reply."""
        return [self.plan.recall, *self.reply_recalls] if self.plan.recall else self.reply_recalls

    @property
    def _reader(self) -> Reader:
        assert self.reader
        return self.reader

    def snapshot(self) -> Snapshot | None:
        """Return a snapshot of the turn's cache, or None if that is empty or not at rest.

        While the turn runs, only the engine's thread may call this.
        """
        reader = self.reader
        return reader.snapshot() if reader and reader.at_rest and reader.position else None

    def release(self) -> None:
        """Drop the turn's references to K/V, so that the memory can be freed. Call it once the turn has ended."""
        self.reader = self.checkpoint = self.relative = None
        self.start = self.start._replace(snapshot=None)

    def peak_bytes(self, reply_tokens: int | None = None) -> int:
        """Return the most bytes that the turn and its checkpoint take, until the reply has `reply_tokens` tokens.

        The default is `granted_tokens`. State checkpoints are not counted, since a turn can run without them.
        """
        backend, reader, context = self.model.backend, self.reader, self.model.shape.context
        end = len(self.plan.log.tokens) + (self.granted_tokens if reply_tokens is None else reply_tokens)
        start = Start(reader.position, reader.applied, reader.cache.entries) if reader else self.start
        position, applied, entries = start[:3]
        policy = self.log.switch_before(applied).policy
        taken = self.start.snapshot.loaded if self.takes_cache and self.start.snapshot else None
        own = reader or taken
        peak = allocated_bytes(backend, own.cache.policy, own.cache.most_entries) if own else 0
        for event in (*self.log.events[applied:], Switch(end, policy)):
            position, entries = event.at, entries + event.at - position
            if event.at == end and self.plan.new_reply_recall and end > self._plain_end:
                entries += policy.most_recalled_in_reply(end - len(self.plan.log.tokens))
            if isinstance(event, Switch):
                may_restart = backend.shape.learned_positions and position > context
                peak = max(peak, allocated_bytes(backend, policy, entries + may_restart * (context // 2)))
                entries, policy = min(entries, policy.limit or entries), event.policy
            else:
                entries += event.at - event.end if isinstance(event, Skim) else len(event.tokens)
        peak += self._state_bytes(end)
        takes_checkpoint = self.checkpoint_at is not None and self.checkpoint_at < end
        return peak + max(self.checkpoint.nbytes if self.checkpoint else 0, peak * takes_checkpoint)

    def wanted_for_states(self) -> int:
        """Return the most bytes that the turn's state checkpoints would take, until the reply has `granted_tokens`."""
        has_lost_text = not self.reader.can_cut_back if self.reader else self.start.entries != self.start.position
        if not self._rule or not self.plan.is_continued or has_lost_text:
            return 0
        end = len(self.plan.log.tokens) + self.granted_tokens
        return self._rule.most_wanted(end) * self._state_bytes(end)

    def _state_bytes(self, end: int) -> int:
        may_have_recalled = not self._rule or end > self._rule.plain_end
        return fixed_state_bytes(self.model.backend, LARGEST if may_have_recalled else end)

    # ---- The engine calls these. ----

    def begin(self) -> None:
        """Set the turn up to read, as it enters the engine for the first time or resumes after a pause."""
        if not self.reader:
            theirs = self.relative.snapshot() if self.relative else None
            theirs = theirs.shared() if theirs and self.is_relative_shared else theirs
            other = best_start(self.log, self.plan.latest_start, [theirs])
            if other.position > self.start.position:
                self.start, self.takes_cache = other, False
            self.reader = Reader(self.model.backend, self.log, self.start, self.takes_cache)
            self.start, self.relative = self.start._replace(snapshot=None), None  # so that their K/V can be freed
        if self._rule:
            each = self._state_bytes(len(self.plan.log.tokens) + self.granted_tokens)
            self.reader.keep_checkpoints(self._rule, self.room_for_states // each)
        if self.tokens:
            return
        plan, reader, self.began_at = self.plan, self.reader, time.perf_counter()
        self.reused, self.skims = reader.position, self.log.skims(reader.applied)
        self._stop_at = max(plan.read_end, self.log.events[-1].at) if plan.unread else None
        self._writer, self._drafter = Writer(self.model, plan.generation, self.log.tokens, plan.policy.limit), Drafter()
        self._reply_recall = plan.new_reply_recall() if plan.new_reply_recall else None
        wanted = {*self.copies_at, -1 if self.checkpoint_at is None else self.checkpoint_at}
        reached = (at for at in wanted if not any(start < at <= end for start, end in self.skims))
        self._pauses = sorted(at for at in reached if at >= reader.position)

    def demand(self) -> Demand:
        """Return how much the turn could read in the next step. A `room` of 0 means that it has read everything."""
        reader, pauses = self._reader, self._pauses
        room, read_end = 0, len(self.log.tokens) - self.plan.unread
        # A copy is taken only where the reader continues afterwards, since otherwise the cache itself is as good.
        while pauses and pauses[0] < read_end and not (room := reader.prepare(pauses[0], before_events=True)):
            self._copy_at(pauses.pop(0))
        room = room or reader.prepare(self._stop_at)
        return Demand(room, reader.backlog, reader.cache.entries, is_generating=bool(self.tokens) and room == 1)

    def _copy_at(self, position: int) -> None:
        reader = self._reader
        if position != reader.position or not position:
            return
        if position == self.checkpoint_at:
            self.checkpoint = None  # first, so that two are never in memory at once
        copy = copy_of(reader.snapshot())
        if position == self.checkpoint_at:
            self.checkpoint, self.checkpoint_at = copy, None
        if self.on_copy and position in self.copies_at:
            self.on_copy(copy)

    def stage(self, count: int, most_drafts: int) -> Chunk:
        reader, drafts = self._reader, list[int]()
        if most_drafts and self.tokens and reader.backlog == 1 and reader.cache.takes_drafts:
            room = [self.granted_tokens - len(self.tokens) - 1, *(at - len(self.log.tokens) for at in self._pauses[:1])]
            drafts = self._drafter.draft(self.log.tokens, min(most_drafts, *room))
        restarts, chunk = reader.restarts, reader.take(count, drafts)
        self.has_drafts = bool(drafts) and not reader.inserted
        chunk.wants_all_hidden = bool(self.observer or drafts)
        is_replaying = reader.position < (len(self.log.tokens) if self.tokens else self.plan.prompt_start) - 1
        if not is_replaying or (self.plan.is_rebuild and not self.tokens):
            self.restarts += reader.restarts - restarts
        return chunk

    def accept(self, chunk: Chunk, hidden: Floats) -> None:
        """Add the chunk to the cache, and pass the prompt's logits to the observer if there is one."""
        reader = self._reader
        first, previous = reader.position, reader.hidden
        reader.accept(chunk, hidden)
        end = min(reader.position + 1, len(self.plan.log.tokens)) if self.observer and reader.position > first else 0
        while self.observer and self._observed < end:
            rows = hidden[max(0, self._observed - first - 1) : end - first - 1][:OBSERVED_ROWS]
            if self._observed == first:  # an earlier turn read the token that predicts it
                rows = np.array([previous])
            self.observer(self._observed, self.model.decoder.logits(rows))
            self._observed += len(rows)

    def caught_up(self) -> bool:
        reader = self._reader
        return reader.at_rest and reader.applied == len(self.log.events) and reader.backlog <= self.plan.unread

    def sample(self, logits: Floats) -> None:
        self._add([self._write(logits)], self._reader.cache.entries)

    def check_drafts(self, chunk: Chunk, hidden: Floats, logits: Floats) -> None:
        """Verify a chunk's drafts: sample at each of its tokens, until a sample differs from the next draft.

        The cache keeps only the tokens before the first wrong draft, or before a recall.
        """
        written, entries, events = list[Token](), self._reader.cache.entries + 1, len(self.log.events)
        for row, draft in zip(logits, [*chunk.tokens[1:], None], strict=True):
            written.append(self._write(row))
            if written[-1].ending or written[-1].id != draft or len(self.log.events) > events:
                break
        self._reader.accept(chunk, hidden[: len(written)])
        self.drafted, self.drafts_kept = self.drafted + len(chunk.tokens) - 1, self.drafts_kept + len(written) - 1
        if len(chunk.tokens) > 1:
            self._drafter.learn(accepted=len(written) - 1)
        self._add(written, entries)

    def _write(self, logits: Floats) -> Token:
        """Sample a token and append it to the log, together with any recall that is to be read before it."""
        token, log = self._writer.write(logits), self.log
        log.tokens.append(token.id)
        may_recall = not token.ending and len(log.tokens) > self._plain_end
        if may_recall and self._reply_recall and (recall := self._reply_recall(log)):
            log.events.append(recall)
            self.reply_recalls.append(recall)
        return token

    def _add(self, written: list[Token], first_entries: int) -> None:
        """Report sampled tokens. Finish the turn if the last one ends the reply.

        `first_entries` is the cache's entry count when the first was sampled, unless the cache was full.
        """
        reader, now, self.state = self._reader, time.perf_counter(), None
        for index, token in enumerate(written):
            entries = min(reader.cache.entries, first_entries + index)
            evicted_since = len(written) - 1 - index - (reader.cache.entries - entries)
            evicted = max(0, reader.evicted - evicted_since - self.plan.evicted_before)
            self.tokens.append(token._replace(entries=entries, evicted=evicted, time=now))
            if self.on_token:
                self.on_token(self.tokens[-1])
        if ending := written[-1].ending:
            self.finish("length" if ending == "length" else "stop")

    @property
    def must_pause(self) -> bool:
        return not self.outcome and not self.cancelled and 0 < self.granted_tokens <= len(self.tokens)

    def pause(self) -> None:
        self._note_state()
        if self.on_leave:
            self.on_leave()

    def _note_state(self) -> None:
        reader = self._reader
        self.state = self.state or CacheState.of(Loaded(reader.cache, reader.order, None), self.log, reader.backlog)

    def finish(self, outcome: Outcome) -> None:
        end = TurnEnd(len(self.log.tokens), len(self.log.events), 1 if self.tokens else self._reader.backlog)
        if self.log.turn_ends[-1:] != [end]:
            self.log.turn_ends.append(end)
        self._note_state()
        self._end(outcome)

    def abort(self) -> None:
        """End a cancelled turn, keeping the tokens read so far.

        If it has read no new token and generated none, the session stays unchanged. Tokens can be kept only while
        `reader.at_rest`. Until then this does nothing, and the next step calls it again.
        """
        reader, log = self._reader, self.log
        if not self.tokens and reader.position <= max(self.plan.prompt_start, self.reused):
            self._end("aborted")
        elif reader.at_rest:
            if not self.tokens:
                log.truncate(log.size_at(reader.position)._replace(events=reader.applied))
            self.finish("aborted")

    def fail(self, error: Exception) -> None:
        self.error, self.state = error, None
        self._end("failed")

    def _end(self, outcome: Outcome) -> None:
        self.outcome, self.ended_at = outcome, time.perf_counter()
        on_leave, self.on_leave, self.on_token, self.on_copy = self.on_leave, None, None, None
        if on_leave:
            on_leave()


def plain_turn(
    model: Model,
    policy: Policy,
    prompt: Sequence[int],
    generation: Generation | None = None,
    after: Snapshot | None = None,
    observe_from: int | None = None,
) -> Turn:
    """Make a turn that belongs to no session. It reads a prompt into an empty cache, or into a copy of `after`."""
    switch = Switch(0, policy.resolve(model.shape.context, has_shares=bool(model.shares)), shares=model.shares)
    plan = plan_turn(model.shape, after.log if after else Log(), None, switch, prompt, generation)
    turn = Turn(model, replace(plan, observe_from=observe_from))
    turn.start = best_start(turn.log, turn.plan.latest_start, [after])
    return turn
