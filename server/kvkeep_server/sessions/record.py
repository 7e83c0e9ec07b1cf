"""What the server keeps about a session that is in memory or in use."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvkeep.engine.session import Session
from kvkeep_server.store.base import Head, Key


class Holder(Protocol):
    cancelled: bool

    def cancel(self, reason: Exception | None = None) -> None: ...


@dataclass(eq=False)
class Record:
    """A named session has a `key`, and is stored. An unnamed one stays in memory for as long as it has `on_drop`,
    which tells its finder when it has had to go. With neither, it lasts for one turn.
    """

    key: Key | None = None
    on_drop: Callable[[], None] | None = None
    session: Session = field(default_factory=Session)
    head: Head | None = None  # the stored state that `session` equals
    snapshot_revision: int = 0
    snapshot_position: int = 0
    used_at: float = 0.0
    charged: int = 0  # bytes of the cap: what it has allocated or, while its turn runs, the most that it may
    pinned: bool = False  # its K/V is in use, and cannot give way
    holder: Holder | None = None  # the turn that has it, if one has
    free: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.free.set()

    @property
    def busy(self) -> bool:
        return not self.free.is_set()

    @property
    def lasting(self) -> bool:
        return self.key is not None or self.on_drop is not None
