"""A snapshot as parts of a stored session: one manifest, and the K/V in blocks. docs/store-format.md has the layout.

A block holds the entries of a range of read indices. It never changes, so the next snapshot writes only the entries
that are new, and those of blocks that have become mostly empty.
"""

import secrets
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch

from kvkeep.backends.base import Backend, Integers
from kvkeep.backends.host import HostSlab
from kvkeep.cache.contents import Contents
from kvkeep.engine.log import Log
from kvkeep.engine.reader import Snapshot
from kvkeep.sealing import is_intact, sealed

MANIFEST, BLOCK_PREFIX = "snapshot", "snapshot-"
BLOCK_BYTES = 4 << 20
EXTRA, CARRIED = "extra.", "carried."


class Block(NamedTuple):
    id: int
    start: int  # [start, stop) are read indices
    stop: int
    rows: int

    @property
    def name(self) -> str:
        return f"{BLOCK_PREFIX}{self.id:x}"


@dataclass(frozen=True)
class Stored:
    """What the server remembers of the snapshot that is in the store."""

    position: int
    applied: int
    tokens_read: int
    blocks: Sequence[Block]


def plan_blocks(
    contents: Contents, earlier: Sequence[Block], slot_bytes: int
) -> Iterator[tuple[Block, Integers | None]]:
    """Yield the blocks that cover the contents.

    A new one comes with the indexes of its entries, an earlier with None.
    """
    read_indices = contents.all_read_indices()
    order = np.argsort(read_indices, kind="stable")
    rising, done = read_indices[order], 0

    def new_blocks(stop: int) -> Iterator[tuple[Block, Integers]]:
        first = done
        while first < stop:
            last = int(rising[min(first + max(1, BLOCK_BYTES // slot_bytes), stop) - 1])
            end = int(rising.searchsorted(last, "right"))
            yield Block(secrets.randbits(63), int(rising[first]), last + 1, end - first), order[first:end]
            first = end

    for block in earlier:
        first, end = rising.searchsorted((block.start, block.stop)).tolist()
        if 2 * (end - first) >= block.rows:
            yield from new_blocks(first)
            yield block, None
            done = end
    yield from new_blocks(len(rising))


def entry_keys(contents: Contents) -> Integers:
    """A number for each entry that says its head and its read index. They rise."""
    return np.repeat(np.arange(len(contents.counts)) << 40, contents.counts) + contents.all_read_indices()


def encode_block(contents: Contents, keys: Integers, indexes: Integers) -> bytes:
    rows = contents.slab.read(contents.all_slots()[indexes]).cpu().numpy()
    return sealed(keys[indexes].astype("<i8").data, rows.data)


def encode_manifest(snapshot: Snapshot, blocks: Sequence[Block], identity: str, log: Log) -> bytes:
    contents = snapshot.contents
    assert snapshot.hidden is not None
    numbers = snapshot.position, snapshot.applied, contents.tokens_read, contents.table_row, contents.rewritten_at
    tensors = {
        "identity": np.frombuffer(identity.encode(), np.uint8),
        "numbers": np.array([*numbers, _checksum(log, snapshot.position)]),
        "entry_counts": contents.counts,
        "read_indices": contents.read_indices,
        "blocks": np.array(blocks, np.int64).reshape(-1, len(Block._fields)),
        "hidden": snapshot.hidden,
    }
    for prefix, arrays in ((EXTRA, contents.extras), (CARRIED, contents.carried)):
        tensors |= {prefix + name: array for name, array in arrays.items()}
    return sealed(safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))


def with_identity(manifest: bytes, identity: str) -> bytes:
    """The same manifest, for a copy of its session."""
    tensors = safetensors.numpy.load(bytes(_unsealed(manifest)))
    return sealed(safetensors.numpy.save(tensors | {"identity": np.frombuffer(identity.encode(), np.uint8)}))


class Manifest:
    """Its methods raise ValueError, saying why, if the snapshot cannot be used."""

    def __init__(self, data: bytes, identity: str, log: Log) -> None:
        tensors = safetensors.numpy.load(bytes(_unsealed(data)))
        if tensors["identity"].tobytes() != identity.encode():
            raise ValueError("it was made by another model, precision or session")
        self._tensors = tensors = _from_format_1(tensors) if "rows" in tensors else tensors
        position, applied, tokens_read, self._table_row, self._rewritten_at, *checksum = tensors["numbers"].tolist()
        if position > len(log.tokens) or applied > len(log.events) or checksum not in ([], [_checksum(log, position)]):
            raise ValueError("it was made from other tokens than the session now has")
        self.stored = Stored(position, applied, tokens_read, [Block(*row) for row in tensors["blocks"].tolist()])

    def start_loading(self, backend: Backend) -> Snapshot:
        """Return the snapshot. Its K/V is there once `add_block` has had each of `stored.blocks`."""
        tensors, stored = self._tensors, self.stored
        slab = HostSlab(backend, int(tensors["entry_counts"].sum()))
        extras, carried = (
            {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
            for prefix in (EXTRA, CARRIED)
        )
        numbers = stored.tokens_read, self._table_row, self._rewritten_at
        counts, read_indices = tensors["entry_counts"], tensors["read_indices"]
        self._contents = Contents(counts, read_indices, slab, None, *numbers, extras, carried)
        self._keys, self._backend = entry_keys(self._contents), backend
        if "rows" in tensors:
            slab.write(np.arange(len(self._keys)), torch.from_numpy(tensors["rows"]))
        return Snapshot(stored.position, stored.applied, tensors["hidden"], self._contents)

    def add_block(self, block: Block, data: bytes | None) -> None:
        if data is None:
            raise ValueError("a part of it is missing")
        body = _unsealed(data)
        keys = np.frombuffer(body, "<i8", block.rows)
        slots = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        held = self._keys[slots] == keys  # the others were evicted after the block was written
        rows = np.frombuffer(body, np.uint8, offset=keys.nbytes).reshape(block.rows, 2, -1)[held]
        self._contents.slab.write(slots[held], torch.from_numpy(rows).view(self._backend.precision.kv))


def _from_format_1(tensors: dict[str, Any]) -> dict[str, Any]:
    """Such a snapshot is a single part, with its K/V inside as `rows`."""
    layers, kv_heads, entries, *row = tensors["rows"].shape
    position, applied, _, _, tokens_read, table_row = tensors["counts"].tolist()
    total = layers * kv_heads * entries
    converted = {
        "numbers": np.array([position, applied, tokens_read, table_row, 0]),
        "entry_counts": np.full(layers * kv_heads, entries),
        "read_indices": tensors["ticks"].ravel(),
        "blocks": np.empty((0, len(Block._fields)), np.int64),
        "hidden": tensors["hidden"],
        "rows": tensors["rows"].reshape(total, *row),
    }
    if tensors["ticks"].ndim > 1:
        converted[EXTRA + "tallies"] = tensors["tallies"].reshape(len(tensors["tallies"]), total)
    return converted


def _checksum(log: Log, position: int) -> int:
    return zlib.crc32(log.tokens[:position])


def _unsealed(data: bytes) -> memoryview:
    if not is_intact(data):
        raise ValueError("it is damaged")
    return memoryview(data)[:-4]
