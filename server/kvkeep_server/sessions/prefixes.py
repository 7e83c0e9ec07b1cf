"""Keeps copies of caches that were just read, so that a prompt which begins in the same way is not read again."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from kvkeep.cache.sizing import allocated_bytes
from kvkeep.engine.copying import FEWEST_SAVED
from kvkeep.engine.log import Log
from kvkeep.engine.prefix import Prefix, log_bytes, plain_start, read_alike
from kvkeep.engine.turn import Turn

MOST_PREFIXES = 256
KEEP_SECONDS = 600  # after its last use
MEMORY_SHARE = 0.25  # of --cache-memory, at most


@dataclass(eq=False)
class Kept:
    owner: str
    prefix: Prefix
    nbytes: int
    used: float


class Start(NamedTuple):
    """Where a turn can start reading."""

    position: int
    kept: Kept | None = None  # None: from what its own session has
    parting: int = 0  # the furthest that any prefix is like the turn's log, whether or not it can be used from there


class Copies(NamedTuple):
    """The prefixes that a turn is to leave behind."""

    positions: list[int]
    nbytes: int


class Prefixes:
    """Only the event loop uses it."""

    def __init__(self, cache_memory: int, is_on: bool) -> None:
        self.capacity = int(cache_memory * MEMORY_SHARE) if is_on else 0
        self.nbytes = 0
        self._kept: dict[Kept, None] = {}  # least recently used first

    @property
    def oldest_use(self) -> float | None:
        return next(iter(self._kept)).used if self._kept else None

    def find(self, owner: str, log: Log, turn: Turn, own_start: int) -> Start:
        """`log` is what the turn has to read, and its own session's K/V reaches to `own_start`."""
        best, parting = Start(own_start), 0
        limit = turn.end_position - 1  # the last token is read in any case, since its output is needed
        for kept in self._kept:
            if kept.owner == owner and kept.prefix.snapshot.position > own_start and _begin_alike(kept.prefix.log, log):
                alike = read_alike(kept.prefix.log, log)
                parting, position = max(parting, alike.position), kept.prefix.serves(alike, limit)
                if position > max(best.position, own_start + FEWEST_SAVED - 1):
                    best = Start(position, kept)
        if best.kept:
            self._touch(best.kept)
        return best._replace(parting=parting)

    def plan_copies(self, log: Log, turn: Turn, start: Start, is_one_off: bool) -> Copies:
        """Choose the positions from which another turn is likely to go on."""
        end, policy = turn.end_position - 1, turn.policy
        wanted = {max(plain_start(log, policy), turn.request.first), start.parting, end}
        positions, last = [], start.position
        for position in sorted({min(each, end) for each in wanted}):
            # A chat keeps its checkpoint anyway, and so does not need another copy from just after it.
            follows_checkpoint = 0 < position - (turn.request.checkpoint_at or position) < FEWEST_SAVED
            if position - last >= FEWEST_SAVED and not (follows_checkpoint and last):
                positions.append(last := position)
        if is_one_off and turn.request.max_tokens >= FEWEST_SAVED:  # its client may send prompt and reply back
            positions.append(end + min(turn.request.max_tokens, 128))
        backend, most = turn.model.backend, policy.limit or turn.model.shape.context
        sizes = (allocated_bytes(backend, policy, min(at, most)) + log_bytes(log) + 4 * at for at in positions)
        return Copies(positions, sum(sizes))

    def add(self, owner: str, prefix: Prefix) -> None:
        """Keep it in place of any that it makes needless. Of two that are equal, the new one stays."""
        for kept in [each for each in self._kept if each.owner == owner and _begin_alike(each.prefix.log, prefix.log)]:
            position = kept.prefix.snapshot.position
            if prefix.serves(read_alike(kept.prefix.log, prefix.log), position) == position:
                self._drop(kept)
        self._kept[kept := Kept(owner, prefix, prefix.nbytes, time.time())] = None
        self.nbytes += kept.nbytes
        while self.nbytes > self.capacity or len(self._kept) > MOST_PREFIXES:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self._drop(next(iter(self._kept)))

    def expire(self, idle_seconds: float) -> None:
        while (used := self.oldest_use) and time.time() - used > min(KEEP_SECONDS, idle_seconds or KEEP_SECONDS):
            self.drop_oldest()

    def _touch(self, kept: Kept) -> None:
        kept.used, self._kept[kept] = time.time(), self._kept.pop(kept)

    def _drop(self, kept: Kept) -> None:
        del self._kept[kept]
        self.nbytes -= kept.nbytes


def _begin_alike(one: Log, other: Log) -> bool:
    """A quick test, which most prefixes fail."""
    return one.tokens[:FEWEST_SAVED] == other.tokens[:FEWEST_SAVED]
