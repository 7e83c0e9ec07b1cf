"""Finds the K/V from which a turn starts reading: its session's own, a stored snapshot, or a prefix."""

from kvkeep.engine.copying import FEWEST_SAVED
from kvkeep.engine.turn import Turn
from kvkeep.spans import common, total
from kvkeep_server.sessions.prefixes import Copies, Prefixes, Start
from kvkeep_server.sessions.record import Record
from kvkeep_server.sessions.snapshots import Snapshots


class Starter:
    """It is made before its turn joins the queue, and looks again once the turn is admitted."""

    def __init__(self, prefixes: Prefixes, snapshots: Snapshots, owner: str, record: Record, turn: Turn) -> None:
        self._prefixes, self._snapshots, self._owner, self._record, self._turn = (
            prefixes,
            snapshots,
            owner,
            record,
            turn,
        )
        self._counted_on = self._own_start()
        self._log = turn.log_to_read() if self._may_share() else None
        start = self._best_start()
        to_read = [(start.position, turn.end_position)]
        self.tokens_to_read = total(to_read) - total(common(to_read, turn.request.skims))
        self.copies = prefixes.plan_copies(self._log, turn, start, record.key is None) if self._log else Copies([], 0)

    def copy_bytes(self) -> int:
        """The K/V that the turn will copy into a new cache, and that is in memory beside that cache until then."""
        record, turn = self._record, self._turn
        if record.session.reader:
            return turn.moved_bytes()
        if self._snapshots.usable(record, turn) and (cache := record.conversation.state.cache):
            return cache.bytes
        resume = record.session.resume
        return resume.contents.nbytes if resume and resume is not record.session.checkpoint else 0

    @property
    def has_lost_cache(self) -> bool:
        """Whether the session's K/V was dropped while the turn waited, with no snapshot as good."""
        return self._own_start() < self._counted_on

    async def load(self) -> None:
        """Give the session the K/V that has read furthest."""
        session, start = self._record.session, self._best_start()
        self._log = None
        if start.kept:
            session.reader, session.resume = None, start.kept.prefix.snapshot_at(start.position)
        elif not self._turn.request.rebuild and self._snapshots.usable(self._record, self._turn):
            await self._snapshots.restore(self._record)

    def _best_start(self) -> Start:
        own = self._own_start()
        return self._prefixes.find(self._owner, self._log, self._turn, own) if self._log else Start(own)

    def _own_start(self) -> int:
        """How far the session's own K/V, in memory or in the store, has read."""
        session = self._record.session
        start = session.reader or self._snapshots.usable(self._record, self._turn) or session.resume
        return start.position if start and not self._turn.request.rebuild else 0

    def _may_share(self) -> bool:
        """Later turns under a `session_id` share no prefix with others, and scoring needs every token's logits."""
        turn, record = self._turn, self._record
        worth_keeping = turn.end_position + (0 if record.key else turn.request.max_tokens) - self._counted_on
        is_like_others = (not turn.start or record.is_chat or not record.key) and not turn.request.observer
        return bool(self._prefixes.capacity) and is_like_others and worth_keeping > FEWEST_SAVED
