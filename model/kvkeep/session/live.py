"""A session in memory: its state, and the K/V and recall index that are derived from that state."""

from collections.abc import Iterable
from dataclasses import replace

from kvkeep.engine.snapshot import Snapshot, best_start, bytes_of
from kvkeep.engine.turn import Turn
from kvkeep.recall.index import Index
from kvkeep.session.state import State


class LiveSession:
    """The one owner of a session's state and caches.

    A turn is planned from `state`, and gets the caches through `lend_to` and `hand_over`. It gives them back in
    `take_back`. The state changes only there, and only if the turn succeeded.
    """

    def __init__(self, state: State | None = None) -> None:
        self.state = state or State()
        self.cache: Snapshot | None = None
        self.checkpoint: Snapshot | None = None  # from before the newest message, so that undoing it needs no replay
        self.index = Index()  # recall's
        self.running: Turn | None = None

    @property
    def snapshots(self) -> list[Snapshot | None]:
        """The caches that a turn could start from. The one that a running turn works on is not among them."""
        return [self.cache, self.running.checkpoint if self.running else self.checkpoint]

    @property
    def nbytes(self) -> int:
        """The bytes of the session's snapshots and its recall index."""
        return bytes_of(filter(None, self.snapshots)) + self.index.nbytes

    @property
    def state_checkpoint_bytes(self) -> int:
        """The part of `nbytes` that its state checkpoints take."""
        snapshots = [each for each in self.snapshots if each]
        return bytes_of(snapshots) - bytes_of(each.within(0) for each in snapshots)

    def unload(self) -> None:
        """Free the caches and the index, which the log can rebuild. A running turn must not be in the engine now."""
        self.cache, self.checkpoint, self.index = None, None, Index()
        if self.running:
            self.running.reader = self.running.checkpoint = None
            self.lend_to(self.running)

    def branch(self) -> "LiveSession":
        """Copy the session as it was after its last turn. The copy shares its checkpoint, and has no cache."""
        copy = LiveSession(self.state)
        copy.checkpoint, copy.index = self.snapshots[1], self.index
        return copy

    def lend_to(self, turn: Turn, others: Iterable[Snapshot | None] = ()) -> None:
        """Start the turn from the best of the session's snapshots and `others`, and lend it the checkpoint.

        Calling this again chooses the start afresh.
        """
        turn.start = best_start(turn.log, turn.plan.latest_start, [*self.snapshots, *others])
        turn.takes_cache = self.cache is not None and turn.start.snapshot is self.cache
        turn.checkpoint, self.checkpoint, self.running = self.snapshots[1], None, turn

    def hand_over(self) -> None:
        """Drop the session's reference to its cache, as the turn enters the engine and may change that cache."""
        self.cache = None

    def take_back(self, turn: Turn, state: State | None) -> None:
        """Take back an ended turn's cache and checkpoint, and adopt `state`. With None, the state is unchanged."""
        self.state, self.running = state or self.state, None
        self.cache, self.checkpoint = self._if_of_use(turn.snapshot() or self.cache), self._if_of_use(turn.checkpoint)
        checkpoint, log = self.checkpoint, self.state.log
        if checkpoint and checkpoint.states and checkpoint.log is not log and self.cache and self.cache.log is log:
            self.checkpoint = None if self.cache.can_cut_back else checkpoint  # its state has read text that is gone
        turn.release()

    def _if_of_use(self, snapshot: Snapshot | None) -> Snapshot | None:
        log = self.state.log
        if not snapshot or snapshot.log is log or not log.events:
            return snapshot if log.events else None
        start = best_start(log, len(log.tokens), [snapshot])
        return snapshot if start.is_cut else replace(snapshot, log=log) if start.snapshot else None
