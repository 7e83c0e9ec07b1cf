"""A copy of a cache part way through a log. Any session whose log begins in the same way can start from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.reader import Reader, Snapshot
from kvkeep.policies.base import Policy


def common_start(one: Sequence[int] | Integers, other: Sequence[int] | Integers) -> int:
    """The length of the longest start that the two have in common."""
    length = min(len(one), len(other))
    differs = np.asarray(one[:length]) != np.asarray(other[:length])
    return int(differs.argmax()) if differs.any() else length


class Alike(NamedTuple):
    """Reading two logs gives the same bits up to this position, and with this many events applied."""

    position: int
    events: int


def read_alike(one: Log, other: Log) -> Alike:
    position, events = common_start(one.tokens, other.tokens), 0
    for own, theirs in zip(one.events, other.events, strict=False):
        if own is not theirs and own != theirs:
            if not (isinstance(own, Switch) and isinstance(theirs, Switch)):
                break
            if replace(own, pins=theirs.pins, question=theirs.question) != theirs:
                break
            first_other_pin = min(set(own.all_pins) ^ set(theirs.all_pins), default=(position, 0))[0]
            if first_other_pin < own.at:
                break
            position = min(position, first_other_pin)
        events += 1
    for log in (one, other):
        if log.last_rebuild(events) is not None:
            return Alike(0, 0)
        position = min([position, *(event.at for event in log.events[events : events + 1])])
    # A policy may look at roles, and the same tokens have none when they come as a plain prompt.
    shared = next((at for at, pair in enumerate(zip(one.roles, other.roles, strict=False)) if pair[0] != pair[1]), None)
    shared = min(len(one.roles), len(other.roles)) if shared is None else shared
    return Alike(min([position, *(role.at for log in (one, other) for role in log.roles[shared : shared + 1])]), events)


def plain_start(log: Log, policy: Policy) -> int:
    """Up to this position the cache is simply the stream's tokens, so a copy of it also serves every earlier one."""
    return min([len(log.tokens), policy.plain_entries, *(event.at for event in log.events[1:2])])


@dataclass(frozen=True, eq=False)
class Prefix:
    log: Log  # as far as the snapshot has read
    snapshot: Snapshot

    @classmethod
    def of(cls, reader: Reader, snapshot: Snapshot) -> "Prefix":
        return cls(reader.log.copy(reader.log.size_at(reader.position)._replace(events=reader.applied)), snapshot)

    @property
    def nbytes(self) -> int:
        return self.snapshot.contents.nbytes + log_bytes(self.log)

    def serves(self, alike: Alike, limit: int) -> int:
        """The furthest position, up to `limit`, from which it lets a log that is so far alike be read. 0: none."""
        snapshot, reach, policy = self.snapshot, min(alike.position, limit), self.log.policy
        if alike.events < snapshot.applied or policy is None:
            return 0
        if snapshot.position <= reach:
            return snapshot.position
        is_plain = snapshot.applied == 1 and snapshot.contents.table_row == snapshot.contents.entries
        return reach if is_plain and plain_start(self.log, policy) == snapshot.position else 0

    def snapshot_at(self, position: int) -> Snapshot:
        """`position` is one that `serves` gave. No K/V is copied."""
        contents = self.snapshot.contents
        if position == self.snapshot.position:
            return self.snapshot
        kept = contents.only(contents.all_read_indices() < position)
        return Snapshot(position, 1, None, replace(kept, tokens_read=position, table_row=position))


def log_bytes(log: Log) -> int:
    """Roughly the size of a copy of the log, whose lists share their items with it."""
    return 4 * len(log.tokens) + 8 * (len(log.events) + len(log.roles) + len(log.turn_ends))
