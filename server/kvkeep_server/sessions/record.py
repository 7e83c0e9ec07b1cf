"""What the server keeps about a session that is in memory or in use."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Protocol

from kvkeep.conversation.conversation import Conversation
from kvkeep.engine.session import Session
from kvkeep_server.sessions.exchanges import Tree
from kvkeep_server.store.base import Head, Key
from kvkeep_server.store.snapshot_format import Stored


class Holder(Protocol):
    """A turn that has a session to itself."""

    cancelled: bool

    def cancel(self, reason: Exception | None = None) -> None: ...


@dataclass(eq=False)
class Record:
    conversation: Conversation
    key: Key | None = None  # without one, the session lasts for a single turn
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)

    # A chat is a session that a /v1 route made, with a generated id.
    is_chat: bool = False
    name: str | None = None  # a digest of the name that its client gave it
    tree: Tree = field(default_factory=Tree)  # empty for a chat that has a name, whose session is all of it
    may_store: bool = True
    is_remembered: bool = False  # a chat whose log stays in memory even when its K/V does not

    head: Head | None = None  # the version in the store; None if it is not stored
    has_unsaved_turns: bool = False  # a chat goes on when the store fails, and is then ahead of `head`
    snapshot: Stored | None = None  # the one in the store, if this server has written or read it
    snapshot_tried_at: int = 0  # the stream's length at the last attempt to take one
    saving: asyncio.Task[None] | None = None  # writes its snapshot, and then drops its K/V. No turn starts meanwhile.
    stored_index: tuple[str, list[int]] = ("", [])  # a life, and the ids of the chunks that are stored under it

    charged: int = 0  # bytes counted against --cache-memory: its allocation, or its running turn's peak
    in_use: bool = False  # a turn is working on its K/V, which therefore cannot be dropped
    holder: Holder | None = None
    free: asyncio.Event = field(default_factory=asyncio.Event)  # set while no request holds the session

    def __post_init__(self) -> None:
        self.free.set()

    @property
    def session(self) -> Session:
        return self.conversation.session

    @property
    def chat_key(self) -> str | None:
        """For the store's head. It has the digest of the chat's name, or else the id of its newest exchange."""
        newest = self.tree.newest
        return None if not self.is_chat else f"={newest.session_id}" if newest else f"{self.name}:"

    @property
    def busy(self) -> bool:
        return not self.free.is_set()

    @property
    def exists(self) -> bool:
        """False for a name that is only being held, as during a new session's first turn."""
        return self.head is not None or self.is_remembered
