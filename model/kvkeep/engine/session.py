"""A session as the engine sees it: its log and, while it is in memory, the cache that has been read from it."""

import itertools
from dataclasses import dataclass, field
from typing import Self

from kvkeep.backends.base import Backend, Integers
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.engine.log import Log
from kvkeep.engine.read_order import ReadOrder
from kvkeep.engine.reader import Reader, Snapshot, follow_events
from kvkeep.policies.base import Policy
from kvkeep.spans import Span, clipped


@dataclass(frozen=True)
class CacheState:
    """A session's cache statistics after a turn. They remain valid after its K/V has been freed."""

    policy: Policy
    position: int
    entries: int
    evicted: int
    bytes: int
    kept: list[Span]  # the positions that every head holds
    context_used: int  # the tokens of the model's context in use, counting those that are not read yet
    pins: tuple[Span, ...] = ()
    question: tuple[Span, ...] = ()

    @classmethod
    def of(cls, reader: Reader) -> Self:
        cache = reader.cache
        return cls._make(reader.backend, cache.policy, cache, reader.order, cache.held(), reader.log, reader.backlog)

    @classmethod
    def of_snapshot(cls, snapshot: Snapshot, log: Log, backend: Backend) -> Self:
        """Compute the statistics from a snapshot, which must have read the whole log."""
        (switch, order), contents = follow_events(log, snapshot.applied), snapshot.contents
        return cls._make(backend, switch.policy, contents, order, contents.in_every_head(), log, 0)

    @classmethod
    def _make(
        cls,
        backend: Backend,
        policy: Policy,
        cache: Cache | Contents,
        order: ReadOrder,
        held: Integers,
        log: Log,
        unread: int,
    ) -> Self:
        switch = log.switch
        assert switch
        return cls(
            policy=policy,
            position=len(log.tokens),
            entries=cache.entries,
            evicted=cache.tokens_read - cache.entries,
            bytes=cache.entries * backend.entry_bytes,
            kept=order.spans(held),
            context_used=(cache.table_row if backend.shape.learned_positions else cache.entries) + unread,
            pins=clipped(switch.all_pins if switch.lists_question else switch.pins, len(log.tokens)),
            question=clipped(switch.question, len(log.tokens)),
        )


@dataclass(eq=False)
class Session:
    """A log, and whatever K/V of it is in memory.

    While one of its turns is in the engine, only the engine's thread may read or change it.
    """

    log: Log = field(default_factory=Log)
    first: int | None = None  # what `first: auto` means, fixed by the first turn
    state: CacheState | None = None
    reader: Reader | None = None
    resume: Snapshot | None = None  # without a reader, the next turn replays the log from here
    checkpoint: Snapshot | None = None  # the cache before the newest message, so that undoing it needs no replay

    @property
    def allocated_bytes(self) -> int:
        snapshots = [self.checkpoint] if self.resume is self.checkpoint else [self.checkpoint, self.resume]
        held = sum(snapshot.contents.nbytes for snapshot in snapshots if snapshot)
        return held + (self.reader.allocated_bytes if self.reader else 0)

    def unload(self) -> None:
        """Free all K/V. The next turn replays the log."""
        self.reader = self.resume = self.checkpoint = None

    def open(self, backend: Backend) -> Reader:
        """Return the session's reader. It may have to catch up with the log first."""
        for start in (self.reader, self.resume):
            if start and self.log.last_rebuild(start.applied) is not None:
                self.reader = self.resume = None
        self.reader = self.reader or Reader(backend, self.log, self.resume)
        self.resume = None
        return self.reader

    def copy(self) -> "Session":
        resume = self.reader.snapshot() if self.reader else self.resume
        return Session(self.log.copy(), self.first, self.state, resume=resume)

    def go_back(self, log: Log, read_limit: int | None = None) -> None:
        """Replace the log with `log`, and drop any reader or snapshot that reading `log` would not give.

        The two must have the same tokens as far as those have read. With `read_limit`, also drop those that have read
        past that position.
        """
        limit, same = len(log.tokens) if read_limit is None else read_limit, len(log.events)
        if log is not self.log:
            pairs = zip(self.log.events, log.events, strict=False)
            same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))

        def is_usable(start: Reader | Snapshot | None) -> bool:
            if start is None or start.position > limit or start.applied > same:
                return False
            return all(start.position <= event.at for event in log.events[start.applied : start.applied + 1])

        self.log = log
        self.checkpoint = self.checkpoint if is_usable(self.checkpoint) else None
        if self.reader and is_usable(self.reader) and self.reader.at_rest:
            self.reader.log = log
        else:
            self.reader, self.resume = None, self.resume if is_usable(self.resume) else self.checkpoint
