"""What the server keeps about a session that is in memory or in use."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvkeep.chat.history import reply_digest
from kvkeep.chat.messages import Message, opening_length, text_bytes
from kvkeep.engine.snapshot import Snapshot
from kvkeep.session.live import LiveSession
from kvkeep.session.state import State
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Tree
from kvkeep_server.store.base import Key, Version
from kvkeep_server.store.snapshot_format import Stored

RESIDENT_BYTES = 8 << 10  # of an empty one


class Holder(Protocol):
    """A request that holds a session's lock."""

    cancelled: bool

    def cancel(self, reason: ApiError | None = None) -> None: ...


def opening_key(messages: Sequence[Message]) -> str:
    """Return the prefix of the `chat_key` of every unnamed chat that begins like these messages.

    It is a digest of the first message that is not a system message, and of the system message just before that.
    """
    return f"={reply_digest(messages[: opening_length(messages) + 1])}="


@dataclass(eq=False)
class Resident:
    """A session as this server holds it, with its lock, its charge against the memory cap, and its stored version."""

    session: LiveSession = field(default_factory=LiveSession)
    key: Key | None = None  # without one, the session lasts for a single turn
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)

    # A chat is a session that a /v1 route made, with a generated id.
    is_chat: bool = False
    name: str | None = None  # a digest of the name that its client gave it
    tree: Tree = field(default_factory=Tree)  # empty for a chat that has a name, whose session is all of it
    may_store: bool = True
    shown_chat: "Resident | None" = None  # for a temporary session that has what one id shows of a chat
    is_remembered: bool = False  # a chat whose log stays in memory even when its K/V does not

    version: Version | None = None  # the version in the store; None if it is not stored
    has_unsaved_turns: bool = False  # a chat continues when the store fails, and is then ahead of `version`
    stored: Stored | None = None  # the snapshot in the store, if this server has written it or looked it up
    snapshot_tried_at: int = 0  # the stream's length at the last attempt to take one
    saving: asyncio.Task[None] | None = None  # writes its snapshot, and then drops its K/V. No turn starts meanwhile.
    stored_index: tuple[str, list[int]] = ("", [])  # a life, and the ids of the segments that are stored under it

    charged: int = 0  # bytes counted against --cache-memory: its allocation, or its running turn's peak
    in_use: bool = False  # a turn is working on its K/V, which therefore cannot be dropped
    holder: Holder | None = None
    free: asyncio.Event = field(default_factory=asyncio.Event)  # set while no request holds the session

    def __post_init__(self) -> None:
        self.free.set()

    def chat_key(self, state: State) -> str | None:
        """Return the key by which the store finds this chat once it has `state`, or None if this is not a chat.

        It is the digest of the chat's name, or for an unnamed chat `opening_key` and the newest exchange's session id.
        """
        if not self.is_chat:
            return None
        newest = self.tree.newest
        return opening_key(state.transcript.messages) + newest.session_id if newest else f"{self.name}:"

    def as_stored(self) -> "Resident | None":
        """Return a stand-in resident through which another session can load this session's stored snapshot.

        Returns None if this session is not stored, or a turn is running on it.
        """
        if not self.version or self.session.running:
            return None
        return Resident(LiveSession(self.session.state), self.key, version=self.version)

    @property
    def snapshots(self) -> list[Snapshot | None]:
        """The session's snapshots, in memory and in the store."""
        return [*self.session.snapshots, self.stored.snapshot if self.stored else None]

    @property
    def log_bytes(self) -> int:
        """About the memory that it takes without its K/V and its index: its tokens, messages, tools and tree."""
        state = self.session.state
        setup = sum(map(text_bytes, state.setup))
        return RESIDENT_BYTES + state.log.nbytes + state.transcript.nbytes + setup + self.tree.nbytes

    @property
    def busy(self) -> bool:
        return not self.free.is_set()

    @property
    def exists(self) -> bool:
        """Whether the session exists. It does not while its id is only locked, as during its first turn."""
        return self.version is not None or self.is_remembered
