"""The interface of a session store. A store holds bytes and text, and knows nothing of models."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvkeep.errors import KvkeepError

FORMAT = 3


class StoreError(KvkeepError):
    """The store could not be read or written."""


class ConflictError(StoreError):
    def __init__(self) -> None:
        super().__init__("another server changed or deleted this session meanwhile; read it again and retry the turn")


class Key(NamedTuple):
    owner: str  # a digest of the API key; empty without keys
    session_id: str


@dataclass(frozen=True)
class Version:
    """The newest version of a stored session."""

    life: str  # a random id. It changes whenever the log is replaced, as by deleting the name and using it again.
    revision: int  # the number of its records
    summary: str  # JSON
    chat_key: str | None = None  # only a /v1 chat has one: see `Resident.chat_key`
    # In seconds since 1970. The store sets `updated`, and `created` too if it is 0.
    created: float = field(default=0, compare=False)
    updated: float = field(default=0, compare=False)


class ExchangeRow(NamedTuple):
    """One exchange of a /v1 chat."""

    id: str
    digest: str  # see `Store.find_chats`
    data: bytes


class Commit(NamedTuple):
    """Everything that one write to the store changes in a session."""

    version: Version
    record: bytes
    replacing: Version | None = None  # the stored version, if the session's records and parts are to be deleted first
    exchanges: Sequence[ExchangeRow] = ()  # new ones, or new forms of stored ones
    drops_exchanges: bool = False  # the stored ones are deleted first


class Usage(NamedTuple):
    """What a store holds, in bytes."""

    logs: int
    parts: list[tuple[Key, str, int]]  # for each session that has any: its key, life and bytes. The oldest is first.


class Store(Protocol):
    """A database of sessions. Each call is atomic, and any thread may make it.

    A session has records and exchanges, which are the source of truth and are on disk when a call returns. It also has
    parts: named blobs, such as its snapshot's shards. Parts only save time, and may be missing or damaged at any
    moment.
    """

    def version(self, key: Key) -> Version | None: ...

    def load(self, key: Key) -> tuple[Version, list[bytes], list[ExchangeRow]] | None:
        """Return the version, every record in order, and a chat's exchanges."""

    def append(self, key: Key, commit: Commit) -> None:
        """Add a record. Raises ConflictError unless its version directly follows the stored one, or is the first."""

    def save_part(self, key: Key, life: str, name: str, data: bytes) -> None:
        """Store `data` as the session's part called `name`.

        Does nothing if the session was deleted or its log replaced, so that `life` is out of date.
        """

    def load_part(self, key: Key, life: str, name: str) -> bytes | None: ...

    def keep_parts(self, key: Key, life: str, prefix: str, names: Collection[str]) -> bool:
        """Delete the parts whose names begin with `prefix`, except `names`. Returns whether all of `names` exist."""

    def drop_parts(self, key: Key, life: str) -> None: ...

    def usage(self) -> Usage:
        """Measure the store. This looks at every session, and so may be slow."""

    def free_bytes(self) -> int:
        """Return how many more bytes the disk, or Redis's memory, could hold."""

    def delete(self, key: Key) -> bool: ...

    def page(self, owner: str, after: str, limit: int, chats: bool = False) -> list[tuple[str, Version]]:
        """List up to `limit` of the owner's named sessions, or with `chats` the chats, by id from `after` on."""

    def find_chats(self, owner: str, prefixes: Sequence[str], limit: int) -> list[Key]:
        """Find the owner's chats whose `chat_key`, or the digest of one of whose exchanges, begins with a prefix."""

    def count(self) -> int: ...

    def expire(self, idle_seconds: float, spared: set[Key], chats_only: bool = False, most: int = 16) -> list[Key]:
        """Delete up to `most` sessions that have been idle for `idle_seconds`, oldest first, and return their keys."""

    def erase_deleted(self) -> None:
        """Remove what is left of deleted sessions from the store's files. It is called every few seconds."""

    def close(self) -> None: ...


def check_format(found: int, location: str) -> None:
    if found > FORMAT:
        raise StoreError(f"the store {location} has format {found}, from a later kvkeep; upgrade kvkeep", "store")
