"""Snapshots, which are caches that have read part of a log, and the choice of the best one to start a turn from.

Every way to avoid reading text again is a `Snapshot`: a session's own cache, its checkpoint, a prefix that other
requests may share, the cache in the store, and the one that the choices of an `n` > 1 request share.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from kvkeep.backends.base import Floats
from kvkeep.cache.base import Cache
from kvkeep.cache.sizing import allocated_bytes
from kvkeep.engine.log import Event, Log, Switch
from kvkeep.engine.read_order import ReadOrder
from kvkeep.engine.state_checkpoints import StateCheckpoint
from kvkeep.spans import common_start

# Another request's cache is reused in whole blocks. The count of reused tokens would otherwise confirm a guess at that
# request's text one token at a time.
SHARED_BLOCK = 64


class Loaded(NamedTuple):
    """The part of a snapshot that exists only while the snapshot is in memory."""

    cache: Cache
    order: ReadOrder
    hidden: Floats | None  # the last token's final state, which predicts the next token


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A cache that has read `log` up to `position`, and has applied the log's first `applied` events."""

    log: Log
    position: int
    applied: int
    entries: int
    # True if it has just the K/V of the stream's tokens, and so can be cut back. A cache that has evicted cannot be.
    can_cut_back: bool
    loaded: Loaded | None = None  # None while it is only in the store
    # If the model has fixed state: that at `position`, and then the earlier checkpoints from the most useful on. Such a
    # snapshot can be cut back only to these positions. The values are None while it is only in the store.
    states: Mapping[int, StateCheckpoint | None] = field(default_factory=dict)
    # Set if another request left it: the positions to which it may be cut back, besides multiples of SHARED_BLOCK.
    shared_cuts: frozenset[int] | None = None

    @property
    def nbytes(self) -> int:
        return bytes_of([self])

    def within(self, size: int) -> "Snapshot":
        """Return the snapshot without its least useful state checkpoints, so that it fits in `size` bytes.

        The fixed state at the snapshot's own position always stays, so the result may still be larger.
        """
        snapshot = self
        while len(snapshot.states) > 1 and snapshot.nbytes > size:
            snapshot = replace(snapshot, states=dict(islice(snapshot.states.items(), len(snapshot.states) - 1)))
        return snapshot

    def shared(self, cuts: Iterable[int] = ()) -> "Snapshot":
        """Return the snapshot as other requests may use it: whole, in whole blocks, or up to one of `cuts`."""
        return replace(self, shared_cuts=frozenset({self.position, *(self.shared_cuts or ()), *cuts}))

    def last_cut(self, same_tokens: int, limit: int) -> int:
        """Return the last position, at most `limit`, to which this snapshot can be cut back for another log.

        `same_tokens` is the length of the prefix that the two logs share.
        """
        if self.states:  # these positions are few, and the other log has no say in them
            return max((at for at in self.states if at <= min(same_tokens, limit)), default=0)
        last = min(same_tokens, limit - 1)  # one token is read again, to get the state that predicts the next
        if self.shared_cuts is None:
            return last
        return max([last - last % SHARED_BLOCK, *(at for at in self.shared_cuts if at <= last)])


def bytes_of(snapshots: Iterable[Snapshot]) -> int:
    """Return the total bytes of these snapshots. A state checkpoint that several of them share counts once."""
    size, states = 0, dict[int, int]()
    for snapshot in snapshots:
        if cache := snapshot.loaded.cache if snapshot.loaded else None:
            size += allocated_bytes(cache.backend, cache.policy, cache.most_entries)
        states |= {id(each): each.state.nbytes for each in snapshot.states.values() if each}
    return size + sum(states.values())


class Start(NamedTuple):
    """Where a turn begins to read its log."""

    position: int
    applied: int
    entries: int = 0
    snapshot: Snapshot | None = None  # None: from an empty cache
    is_cut: bool = False  # only the snapshot's first `position` entries are used, with its state at that position


def best_start(log: Log, limit: int, snapshots: Iterable[Snapshot | None]) -> Start:
    """Return the start from which the least of `log` is left to read. The first snapshot wins a tie.

    The start is never past `limit`. It is at `limit` only if the hidden state that predicts the token there is known.
    """
    best = Start(0, (log.last_rebuild() or 0) + 1)
    for snapshot in snapshots:
        if not snapshot or snapshot.position <= best.position:
            continue
        same_tokens = common_start(snapshot.log.tokens[: snapshot.position], log.tokens)
        # A cache that was cut back, and has read nothing since, lacks the state that predicts its next token.
        furthest = limit - 1 if snapshot.loaded and snapshot.loaded.hidden is None else limit
        if same_tokens == snapshot.position <= furthest and _has_same_events(snapshot, log):
            best = Start(snapshot.position, snapshot.applied, snapshot.entries, snapshot)
        elif snapshot.can_cut_back and _has_same_size(snapshot, log):
            position = snapshot.last_cut(min(same_tokens, log.plain_end()), limit)
            if position > best.position:
                origin = (log.last_rebuild() or 0) + 1
                applied = bisect_left(log.events, position, origin, key=lambda event: event.at)
                best = Start(position, applied, position, snapshot, is_cut=True)
    return best


def _has_same_events(snapshot: Snapshot, log: Log) -> bool:
    """Whether reading `log` up to the snapshot's position would apply the snapshot's events, and no others."""
    own, position, applied = snapshot.log, snapshot.position, snapshot.applied
    if applied > len(log.events) or log.last_rebuild(applied) is not None:
        return False
    if any(event.at < position for event in log.events[applied : applied + 1]):
        return False
    if own.roles_before(position) != log.roles_before(position):  # a policy may look at roles
        return False
    ours, theirs = own.events[:applied], log.events[:applied]
    return ours == theirs or all(_act_alike(*pair, position) for pair in zip(ours, theirs, strict=True))


def _act_alike(one: Event, other: Event, position: int) -> bool:
    """Whether two events have the same effect before `position`. Switches may differ in pins that come later."""
    if not (isinstance(one, Switch) and isinstance(other, Switch)):
        return one == other
    differing_pins = set(one.all_pins) ^ set(other.all_pins)
    is_otherwise_equal = replace(one, pins=other.pins, question=other.question) == other
    return is_otherwise_equal and all(start >= position for start, _ in differing_pins)


def _has_same_size(snapshot: Snapshot, log: Log) -> bool:
    """Whether the snapshot's policy has the same name and size as the policy under which `log` begins.

    Parameters that are derived from the system message may differ.
    """
    first_switch = log.switch_before((log.last_rebuild() or 0) + 1)
    return snapshot.log.switch_before(snapshot.applied).policy.name_and_size == first_switch.policy.name_and_size
