"""Finds the session of a /v1 chat by its history, and decides when to store it.

A request that only adds to a chat takes that chat's session. Any other gets a branch, and the chat stays as it is:
the server cannot tell an edit from another user's chat that began in the same way.
"""

import contextlib
import functools
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from kvkeep.conversation.history import History, common_start, search_key
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.state import Change
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.errors import InputError
from kvkeep.policies.base import Policy
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Holder, Record
from kvkeep_server.store.base import Key, StoreError

# The chats whose logs stay in memory, and their tokens in all. The least recently used are forgotten first.
MOST_CHATS, MOST_TOKENS = 1024, 1 << 24
MOST_CANDIDATES = 4  # stored chats that are loaded to see whether one of them matches
logger = logging.getLogger("kvkeep")


class ChatTarget(NamedTuple):
    """Tells a job to find its session by the request's history."""

    owner: str
    may_store: bool


class Match(NamedTuple):
    """How well a chat fits a history. A larger value is a better fit."""

    shared: int = 0  # the messages that both begin with
    continues: bool = False  # the history only adds to the chat
    has_checkpoint: bool = False  # from before the point where they part


class Chats:
    def __init__(self, toolkit: Toolkit, archive: Archive, memory: Memory, directory: Directory) -> None:
        self._toolkit, self._archive, self._memory, self._directory = toolkit, archive, memory, directory
        self._chats: dict[Record, None] = {}  # least recently used first

    def unstored(self, owner: str) -> list[Record]:
        return [chat for chat in self._of(owner) if not chat.head]

    @contextlib.asynccontextmanager
    async def hold(self, target: ChatTarget, request: Generate, holder: Holder) -> AsyncIterator[Record]:
        """Hold the chat that the request's history continues, or else a new one that branches from the most alike."""
        history, policy_for = request.history, functools.cache(functools.partial(self._policy, request))
        assert history
        source, match = self._best(target.owner, history, policy_for)
        if not match.continues and await self._load_candidates(target.owner, history):
            source, match = self._best(target.owner, history, policy_for)
        if source and match.continues:
            async with self._directory.hold(source.key, holder, refresh=False) as record:
                with contextlib.suppress(StoreError):
                    await self._directory.refresh(record)
                if record.exists and _match(record, history).continues:
                    record.may_store &= target.may_store
                    yield record
                    return
        async with self._directory.hold(
            Key(target.owner, f"chat-{secrets.token_hex(12)}"), holder, refresh=False
        ) as record:
            record.is_chat, record.may_store = True, target.may_store
            if source:
                record.conversation = source.conversation.branch()
                if match.shared > 1:
                    record.may_store &= source.may_store
                    self._toolkit.recaller.hand_over(source.session, record.session)
            yield record

    async def save(self, record: Record, change: Change, is_continuation: bool) -> None:
        """After a chat's turn. It is stored once it has been continued and has outgrown its cache."""
        assert record.key
        self._remember(record)
        cache = record.conversation.state.cache
        if not record.may_store:
            if record.head:
                await self._archive.call(self._archive.store.delete, record.key)
                record.head = None
        elif record.head or (
            is_continuation and cache and cache.evicted and await self._directory.make_room_in_store(record)
        ):
            await self._archive.commit(record, change)

    def _of(self, owner: str) -> list[Record]:
        """Most recently used first."""
        return [chat for chat in reversed(self._chats) if chat.is_remembered and chat.key and chat.key.owner == owner]

    def _policy(self, request: Generate, first: int) -> Policy | None:
        try:
            return self._toolkit.choose_policy(request.policies, first)
        except InputError:
            return None

    def _best(
        self, owner: str, history: History, policy_for: Callable[[int], Policy | None]
    ) -> tuple[Record | None, Match]:
        best, best_match = None, Match()
        for chat in self._of(owner):
            state, match = chat.conversation.state, _match(chat, history)
            match = match._replace(continues=match.continues and not chat.busy)
            if (
                match.shared
                and match > best_match
                and state.cache
                and policy_for(state.first or 0) == state.cache.policy
            ):
                best, best_match = chat, match
        return best, best_match

    async def _load_candidates(self, owner: str, history: History) -> bool:
        """Bring the stored chats that may end where the history's last reply does into memory.

        True if there are any.
        """
        if not (known := history.up_to_last_reply()):
            return False
        try:
            keys = await self._archive.call(self._archive.store.find_chats, owner, search_key(known), MOST_CANDIDATES)
        except StoreError as error:
            logger.warning("stored chats could not be searched, so this one is read anew: %s", error)
            return False
        for key in keys:
            # A chat that is busy, or that this server cannot read, is no match.
            with contextlib.suppress(ApiError, InputError, StoreError):
                async with self._directory.hold(key) as record:
                    if record.exists:
                        self._remember(record)
        return bool(keys)

    def _remember(self, record: Record) -> None:
        record.is_remembered = True
        self._chats.pop(record, None)
        self._chats[record], count, tokens = None, 0, 0
        for chat in reversed(list(self._chats)):
            count, tokens = count + chat.is_remembered, tokens + chat.conversation.state.size.tokens
            if not chat.busy and (not chat.is_remembered or count > MOST_CHATS or tokens > MOST_TOKENS):
                del self._chats[chat]
                chat.is_remembered = False
                self._memory.settle(chat)


def _match(chat: Record, history: History) -> Match:
    transcript, checkpoint = chat.conversation.state.transcript, chat.session.checkpoint
    if not transcript or transcript.fingerprints[0] != history.fingerprints[0]:
        return Match()
    shared = common_start(transcript.fingerprints, history.fingerprints)
    parting = transcript.places[shared].start if shared < len(transcript) else transcript.end
    continues = transcript.through_last_reply(shared) == len(transcript)
    return Match(shared, continues, checkpoint is not None and checkpoint.position <= parting)
