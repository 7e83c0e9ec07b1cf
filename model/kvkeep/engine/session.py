"""A session: its log, and while it is in memory the cache that has been read from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from kvkeep.backends.base import Backend
from kvkeep.cache.base import common_ticks
from kvkeep.engine.log import Detours, Log, Recall, Span, spans_of
from kvkeep.engine.reader import Reader, Snapshot
from kvkeep.policies.base import Policy


@dataclass(frozen=True)
class CacheState:
    """A session after a turn. It stays true when the cache leaves memory."""

    policy: Policy
    position: int
    entries: int
    evicted: int
    bytes: int
    kept: list[Span]
    context_used: int  # once the last sampled token has been read

    @classmethod
    def of(cls, reader: Reader) -> Self:
        cache, position = reader.cache, len(reader.log.tokens)
        used = (cache.place if reader.backend.shape.learned_positions else cache.entries) + reader.backlog
        size = cache.entries * reader.backend.entry_bytes
        return cls(cache.policy, position, cache.entries, reader.evicted, size, reader.kept(), used)

    @classmethod
    def at(cls, snapshot: Snapshot, log: Log, backend: Backend) -> Self:
        """Of a log that has not been rebuilt, and that the snapshot has read to its end."""
        detours, contents = Detours(), snapshot.contents
        for event in log.events:
            if isinstance(event, Recall):
                detours.add(event)
        positions, entries = detours.positions(common_ticks(contents.ticks)), len(contents.ordinals)
        used = contents.place if backend.shape.learned_positions else entries
        assert log.policy
        size, kept = entries * backend.entry_bytes, spans_of(positions[positions >= 0])
        return cls(log.policy, snapshot.position, entries, contents.ticks_read - entries, size, kept, used)


@dataclass(eq=False)
class Session:
    """A value that its caller owns, except while one of its turns is in the engine."""

    log: Log = field(default_factory=Log)
    first: int | None = None  # what `first: auto` means, fixed by the first turn
    state: CacheState | None = None
    reader: Reader | None = None
    resume: Snapshot | None = None  # without a reader, where the next turn starts to replay
    checkpoint: Snapshot | None = None  # see `TurnRequest.checkpoint_at`
    reused: int = 0  # the stream tokens that the latest turn found read already

    @property
    def allocated_bytes(self) -> int:
        snapshots = [self.checkpoint] if self.resume is self.checkpoint else [self.checkpoint, self.resume]
        held = sum(snapshot.contents.nbytes for snapshot in snapshots if snapshot)
        return held + (self.reader.allocated_bytes if self.reader else 0)

    def unload(self) -> None:
        """Free all K/V. The next turn replays the log."""
        self.reader = self.resume = self.checkpoint = None

    def open(self, backend: Backend, horizon: int) -> Reader:
        """A reader with room to read up to position `horizon`, which will catch up with the log."""
        for start in (self.reader, self.resume):
            if start and self.log.last_rebuild(start.applied) is not None:
                self.reader = self.resume = None
        if self.reader:
            self.reader.reserve(horizon)
        else:
            self.reader = Reader(backend, self.log, self.resume, horizon)
        self.resume, self.reused = None, self.reader.position
        return self.reader

    def copy(self) -> "Session":
        """Call it on the engine's thread, between this session's turns."""
        resume = self.reader.snapshot() if self.reader and self.reader.at_rest else self.resume
        return Session(self.log.copy(), self.first, self.state, resume=resume)

    def branch_from(self, source: "Session", position: int, following: Sequence[int], backend: Backend) -> None:
        """Make this new session the first `position` tokens of another, which keeps one policy and may be in use.

        It resumes from the other's checkpoint if that lies among those tokens, or among the `following` ones that the
        caller is about to add; it then has those up to the checkpoint too. Otherwise it will replay them all.
        """
        checkpoint, log = source.checkpoint, source.log
        if checkpoint and checkpoint.position > position:
            if log.tokens[position : checkpoint.position].tolist() == list(following[: checkpoint.position - position]):
                position = checkpoint.position
            else:
                checkpoint = None
        if not position:
            return
        self.log = Log(log.tokens[:position], [event for event in log.events[:] if event.at < position])
        self.first, self.resume = source.first, checkpoint
        if checkpoint and checkpoint.position == position:
            self.state = CacheState.at(checkpoint, self.log, backend)

    def truncate(self, tokens: int, events: int) -> None:
        """Forget the log's end, and any K/V that has read into it."""
        self.log.truncate(tokens, events)

        def is_good(start: Reader | Snapshot | None) -> bool:
            return start is not None and start.position <= tokens and start.applied <= events

        self.reader = self.reader if is_good(self.reader) else None
        self.checkpoint = self.checkpoint if is_good(self.checkpoint) else None
        self.resume = None if self.reader else self.resume if is_good(self.resume) else self.checkpoint
