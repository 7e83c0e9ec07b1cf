"""What a store does. It holds bytes and text, and knows nothing of models."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvkeep.errors import KvkeepError

FORMAT = 1


class StoreError(KvkeepError):
    """The store could not be read or written."""


class ConflictError(StoreError):
    def __init__(self) -> None:
        super().__init__("another server changed or deleted this session meanwhile; read it again and retry the turn")


class Key(NamedTuple):
    owner: str  # a digest of the API key; empty without keys
    session_id: str


@dataclass(frozen=True)
class Head:
    """A session's newest state. `life` tells it from an earlier session of the same name."""

    life: str
    revision: int  # its turns so far
    summary: str  # JSON


class Store(Protocol):
    """Each call is atomic, and has reached the disk when it returns. Calls come from one thread."""

    def head(self, key: Key) -> Head | None: ...

    def load(self, key: Key) -> tuple[Head, list[bytes]] | None:
        """The head, and every turn in order."""

    def append(self, key: Key, head: Head, turn: bytes) -> None:
        """Raises ConflictError unless `head` directly follows the stored one, or is the first and none is stored."""

    def save_snapshot(self, key: Key, head: Head, snapshot: bytes) -> None:
        """Does nothing unless `head` is still the stored one."""

    def load_snapshot(self, key: Key) -> bytes | None: ...

    def delete(self, key: Key) -> bool: ...

    def page(self, owner: str, after: str, limit: int) -> list[tuple[str, Head]]:
        """The owner's sessions, by id."""

    def count(self) -> int: ...

    def expire(self, idle_seconds: float, spared: set[Key]) -> list[Key]:
        """Delete some of the sessions that have had no turn for so long, and give their keys."""

    def close(self) -> None: ...


def check_format(found: int, location: str) -> None:
    if found > FORMAT:
        raise StoreError(f"the store {location} has format {found}, from a later kvkeep; upgrade kvkeep", "store")
