"""The copies of its cache that a turn takes while it reads: a checkpoint, and prefixes for other turns."""

from collections.abc import Callable, Sequence

from kvkeep.engine.prefix import Prefix
from kvkeep.engine.reader import Reader, Snapshot
from kvkeep.engine.session import Session

FEWEST_SAVED = 64  # a prefix is taken only if it saves this many tokens more than the last copy does


class Copier:
    def __init__(self, checkpoint_at: int | None, shares_checkpoint: bool) -> None:
        self.checkpoint_at, self._shares_checkpoint = checkpoint_at, shares_checkpoint
        self.shared: Snapshot | None = None
        # If the turn ends before it reaches one of these positions, the copy is taken where it ends.
        self.prefixes_at: Sequence[int] = ()
        self.on_prefix: Callable[[Prefix], None] | None = None
        self.pauses: list[int] = []  # the positions that are still to come, rising

    def begin(self, reader: Reader, prompt_end: int) -> None:
        self._last_copy, skims = reader.position, reader.log.skims(reader.applied)
        wanted = {at for at in self.prefixes_at if reader.position < at <= prompt_end} | {self.checkpoint_at or -1}
        self.pauses = sorted(
            at for at in wanted if at >= reader.position and not any(start < at <= end for start, end in skims)
        )

    def copy_at_pause(self, session: Session, reader: Reader) -> None:
        """Call it when the reader has come to the first of `pauses`."""
        # A prefix that was cut short has no hidden state, and a rewind to here would need one.
        if self.pauses.pop(0) != reader.position or reader.hidden is None:
            return
        is_checkpoint = reader.position == self.checkpoint_at
        if is_checkpoint:
            session.checkpoint = None  # first, so that two are never in memory at once
        snapshot = reader.snapshot()
        if is_checkpoint:
            session.checkpoint, self.shared = snapshot, snapshot if self._shares_checkpoint else None
        if self.on_prefix and reader.position in self.prefixes_at:
            self._last_copy = reader.position
            self.on_prefix(Prefix.of(reader, snapshot))

    def copy_at_end(self, reader: Reader) -> None:
        is_owed = any(at > self._last_copy for at in self.prefixes_at)
        if self.on_prefix and is_owed and reader.position - self._last_copy >= FEWEST_SAVED:
            self.on_prefix(Prefix.of(reader, reader.snapshot()))
