"""A snapshot as parts of a stored session: a manifest, the K/V in shards, and any fixed state.

A shard holds the entries of a range of read indices. It never changes, so the next snapshot writes only the entries
that are new, and those of shards that have become mostly empty. A state checkpoint is written once too.
docs/store-format.md has the layout.
"""

import secrets
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
import torch

from kvkeep.backends.base import Backend, Integers
from kvkeep.backends.matrices import Bytes
from kvkeep.cache.contents import Contents
from kvkeep.cache.kinds import new_cache
from kvkeep.checksum import is_intact, sealed
from kvkeep.engine.log import Log
from kvkeep.engine.read_order import ReadOrder
from kvkeep.engine.snapshot import Loaded, Snapshot
from kvkeep.engine.state_checkpoints import StateCheckpoint

MANIFEST, SHARD_PREFIX = "snapshot", "snapshot-"
SHARD_BYTES = 4 << 20
STATE_PIECE_BYTES = 4 << 20  # unlike the size of a shard, this is part of the format
EXTRA, CARRIED = "extra.", "carried."


class Shard(NamedTuple):
    id: int
    start: int  # [start, stop) are read indices
    stop: int
    rows: int

    @property
    def name(self) -> str:
        return f"{SHARD_PREFIX}{self.id:x}"


class StoredState(NamedTuple):
    """The fixed state at one position. It is stored in pieces, since it can be too large for one part."""

    id: int
    position: int
    size: int  # in bytes

    @property
    def pieces(self) -> dict[str, slice]:
        """The name of each part that stores this state, with the slice of the state's bytes that the part holds."""
        starts = enumerate(range(0, self.size, STATE_PIECE_BYTES))
        return {f"{SHARD_PREFIX}{self.id:x}-{number}": slice(at, at + STATE_PIECE_BYTES) for number, at in starts}


class Stored(NamedTuple):
    """What the server remembers of the snapshot that is in the store."""

    snapshot: Snapshot  # it is not loaded
    tokens_read: int
    shards: Sequence[Shard]
    states: Sequence[StoredState]  # in the order of `Snapshot.states`

    @classmethod
    def of(cls, snapshot: Snapshot, tokens_read: int, shards: Sequence[Shard], states: Sequence[StoredState]) -> Self:
        unloaded = replace(snapshot, loaded=None, states={each.position: None for each in states})
        return cls(unloaded, tokens_read, shards, states)

    @property
    def part_names(self) -> list[str]:
        """The names of all the snapshot's parts, with the manifest last."""
        pieces = (name for state in self.states for name in state.pieces)
        return [*(shard.name for shard in self.shards), *pieces, MANIFEST]


def plan_shards(
    contents: Contents, earlier: Sequence[Shard], slot_bytes: int
) -> Iterator[tuple[Shard, Integers | None]]:
    """Yield (shard, indexes) for the shards that cover the cache's contents.

    A new shard comes with the indexes of the entries to write. An `earlier` shard is reused if at least half of its
    entries remain, and comes with None.
    """
    read_indices = contents.all_read_indices()
    order = np.argsort(read_indices, kind="stable")
    rising, done = read_indices[order], 0

    def new_shards(stop: int) -> Iterator[tuple[Shard, Integers]]:
        first = done
        while first < stop:
            last = int(rising[min(first + max(1, SHARD_BYTES // slot_bytes), stop) - 1])
            end = int(rising.searchsorted(last, "right"))
            yield Shard(secrets.randbits(63), int(rising[first]), last + 1, end - first), order[first:end]
            first = end

    for shard in earlier:
        first, end = rising.searchsorted((shard.start, shard.stop)).tolist()
        if 2 * (end - first) >= shard.rows:
            yield from new_shards(first)
            yield shard, None
            done = end
    yield from new_shards(len(rising))


def plan_states(snapshot: Snapshot, earlier: Sequence[StoredState]) -> Iterator[tuple[StoredState, Bytes | None]]:
    """Yield (state, bytes) for each of the snapshot's fixed states. The bytes are None for one in `earlier`."""
    by_position = {state.position: state for state in earlier}
    for position, checkpoint in snapshot.states.items():
        if position in by_position:
            yield by_position[position], None
        elif checkpoint:
            yield StoredState(secrets.randbits(63), position, checkpoint.state.nbytes), checkpoint.state


def entry_keys(contents: Contents) -> Integers:
    """Return an ascending integer key for each entry, which combines its head and its read index."""
    return np.repeat(np.arange(len(contents.counts)) << 40, contents.counts) + contents.all_read_indices()


def encode_shard(contents: Contents, keys: Integers, indexes: Integers) -> bytes:
    return sealed(keys[indexes].astype("<i8").data, contents.rows(indexes).cpu().numpy().data)


def encode_piece(state: Bytes, piece: slice) -> bytes:
    return sealed(state[piece].data)


def encode_manifest(snapshot: Snapshot, contents: Contents, stored: Stored, identity: str) -> bytes:
    assert snapshot.loaded and snapshot.loaded.hidden is not None
    numbers = snapshot.position, snapshot.applied, contents.tokens_read, contents.table_row, contents.rewritten_at
    tensors = {
        "identity": np.frombuffer(identity.encode(), np.uint8),
        "numbers": np.array([*numbers, _checksum(snapshot.log, snapshot.position)]),
        "entry_counts": contents.counts,
        "read_indices": contents.read_indices,
        "blocks": np.array(stored.shards, np.int64).reshape(-1, len(Shard._fields)),
        "hidden": snapshot.loaded.hidden,
    }
    if stored.states:
        tensors["states"] = np.array(stored.states, np.int64)
        tensors["states_hidden"] = np.array([each.hidden for each in snapshot.states.values() if each])
    for prefix, arrays in ((EXTRA, contents.extras), (CARRIED, contents.carried)):
        tensors |= {prefix + name: array for name, array in arrays.items()}
    return sealed(safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))


def with_identity(manifest: bytes, identity: str) -> bytes:
    """Return the manifest with its identity replaced, so that a fork of its session can use it."""
    tensors = safetensors.numpy.load(bytes(_unsealed(manifest)))
    return sealed(safetensors.numpy.save(tensors | {"identity": np.frombuffer(identity.encode(), np.uint8)}))


class Manifest:
    """A stored snapshot's manifest. Its methods raise ValueError, saying why, if the snapshot cannot be used."""

    def __init__(self, data: bytes, identity: str, log: Log) -> None:
        tensors = safetensors.numpy.load(bytes(_unsealed(data)))
        if tensors["identity"].tobytes() != identity.encode():
            raise ValueError("it was made by another model, precision or session")
        self._tensors = tensors = _from_format_1(tensors) if "rows" in tensors else tensors
        position, applied, tokens_read, self._table_row, self._rewritten_at, *checksum = tensors["numbers"].tolist()
        if position > len(log.tokens) or applied > len(log.events) or checksum not in ([], [_checksum(log, position)]):
            raise ValueError("it was made from other tokens than the session now has")
        entries, self._order = int(tensors["entry_counts"].mean()), ReadOrder.of(log, applied)
        can_cut_back = self._order.is_plain and entries == tokens_read == self._table_row
        snapshot = Snapshot(log, position, applied, entries, can_cut_back)
        shards = [Shard(*row) for row in tensors["blocks"].tolist()]
        states = [StoredState(*row) for row in tensors["states"].tolist()] if "states" in tensors else []
        self.stored = Stored.of(snapshot, tokens_read, shards, states)

    def states_for(self, start: int, room: int) -> list[StoredState]:
        """Return the fixed states to load for a turn that starts at `start`.

        Those at `start` and at the snapshot's end are always loaded, and earlier ones while they fit in `room` bytes.
        """
        chosen = []
        for state in self.stored.states:
            if state.position in (start, self.stored.snapshot.position):
                chosen.append(state)
            elif state.position < start and state.size <= room:
                chosen.append(state)
                room -= state.size
        return chosen

    def start_loading(self, backend: Backend, states: Collection[StoredState]) -> Snapshot:
        """Allocate the snapshot's cache and these states, and return the snapshot with them still unfilled.

        The caller must then call `add_shard` for each of `stored.shards`, and `add_piece` for each piece of the states.
        """
        tensors, snapshot = self._tensors, self.stored.snapshot
        extras, carried = (
            {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
            for prefix in (EXTRA, CARRIED)
        )
        numbers = self.stored.tokens_read, self._table_row, self._rewritten_at
        counts, no_slots = tensors["entry_counts"], np.empty(0, np.int64)
        contents = Contents(counts, tensors["read_indices"], None, no_slots, *numbers, extras, carried)
        policy = snapshot.log.switch_before(snapshot.applied).policy
        self._cache = cache = new_cache(backend, policy, is_scoring="tallies" in extras)
        cache.fill(contents)
        self._keys, self._slots = entry_keys(contents), cache.contents().slots
        if "rows" in tensors:
            cache.slab.write(self._slots, torch.from_numpy(tensors["rows"]))
        self._states = {
            state.position: StateCheckpoint(np.empty(state.size, np.uint8), tensors["states_hidden"][row])
            for row, state in enumerate(self.stored.states)
            if state in states
        }
        return replace(snapshot, loaded=Loaded(cache, self._order, tensors["hidden"]), states=self._states)

    def add_piece(self, state: StoredState, piece: slice, data: bytes | None) -> None:
        self._states[state.position].state[piece] = np.frombuffer(_unsealed(data), np.uint8)

    def add_shard(self, shard: Shard, data: bytes | None) -> None:
        body = _unsealed(data)
        keys = np.frombuffer(body, "<i8", shard.rows)
        indexes = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        held = self._keys[indexes] == keys  # the others were evicted after the shard was written
        rows = np.frombuffer(body, np.uint8, offset=keys.nbytes).reshape(shard.rows, 2, -1)[held]
        kv = torch.from_numpy(rows).view(self._cache.backend.precision.kv)
        self._cache.slab.write(self._slots[indexes[held]], kv)


def _from_format_1(tensors: dict[str, Any]) -> dict[str, Any]:
    """Convert a snapshot of format 1, which is a single part, with its K/V inside as `rows`."""
    layers, kv_heads, entries, *row = tensors["rows"].shape
    position, applied, _, _, tokens_read, table_row = tensors["counts"].tolist()
    total = layers * kv_heads * entries
    converted = {
        "numbers": np.array([position, applied, tokens_read, table_row, 0]),
        "entry_counts": np.full(layers * kv_heads, entries),
        "read_indices": tensors["ticks"].ravel(),
        "blocks": np.empty((0, len(Shard._fields)), np.int64),
        "hidden": tensors["hidden"],
        "rows": tensors["rows"].reshape(total, *row),
    }
    if tensors["ticks"].ndim > 1:
        converted[EXTRA + "tallies"] = tensors["tallies"].reshape(len(tensors["tallies"]), total)
    return converted


def _checksum(log: Log, position: int) -> int:
    return zlib.crc32(log.tokens[:position])


def _unsealed(data: bytes | None) -> memoryview:
    if data is None:
        raise ValueError("a part of it is missing")
    if not is_intact(data):
        raise ValueError("it is damaged")
    return memoryview(data)[:-4]
