"""Finds the session of a /v1 chat by its history, and decides when to store it.

A request that only adds to a chat takes that chat's session, and so does any change to a chat that its client has
named. Any other gets a branch, and the chat stays as it is: the server cannot tell an edit from another user's chat
that began in the same way.
"""

import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

from kvkeep.conversation.history import History, search_key
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.resending import keeps_policy
from kvkeep.conversation.skimming import skim_size
from kvkeep.conversation.state import Change
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.trimming import has_let_go
from kvkeep.errors import InputError
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.sessions.matching import Match, best_match, match, recent_in_common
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
    name: str | None = None  # a digest of the name that the client gave its chat


class Chats:
    def __init__(self, toolkit: Toolkit, archive: Archive, memory: Memory, directory: Directory) -> None:
        self._toolkit, self._archive, self._memory, self._directory = toolkit, archive, memory, directory
        self._chats: dict[Record, None] = {}  # least recently used first

    def unstored(self, owner: str) -> list[Record]:
        return [chat for chat in self._of(owner) if not chat.head]

    @contextlib.asynccontextmanager
    async def hold(
        self, target: ChatTarget, request: Generate, holder: Holder
    ) -> AsyncIterator[tuple[Record, Generate]]:
        """Hold the chat that the request's history continues, or else a new one that branches from the most alike.

        The request comes back with any messages that its client has trimmed from that chat.
        """
        history = request.history
        assert history
        found = self._best(target, request)
        if not (found and self._takes_over(found, request)) and await self._load_candidates(target, history):
            found = self._best(target, request)
        if found and self._takes_over(found, request):
            async with contextlib.AsyncExitStack() as stack:
                if record := await self._try_to_hold(stack, found.chat, holder):
                    with contextlib.suppress(StoreError):
                        await self._directory.refresh(record)
                    found = found if record.conversation.state is found.state else match(record, history, target.name)
                    if record.exists and self._takes_over(found, request):
                        record.may_store &= target.may_store
                        yield record, replace(request, history=found.history)
                        return
        key = Key(target.owner, f"chat-{secrets.token_hex(12)}")
        async with self._directory.hold(key, holder, refresh=False) as record:
            record.is_chat, record.may_store, record.name = True, target.may_store, target.name
            if found:
                history = self._branch(found, record, history)
            yield record, replace(request, history=history)

    def _best(self, target: ChatTarget, request: Generate) -> Match | None:
        assert request.history
        chats = self._of(target.owner)
        return best_match(
            chats,
            request.history,
            target.name,
            lambda chat: keeps_policy(self._toolkit, chat.conversation.state, request),
        )

    def _takes_over(self, found: Match, request: Generate) -> bool:
        if found.is_named_chat:
            return True
        state = found.chat.conversation.state
        if not found.continues or not state.cache or not keeps_policy(self._toolkit, state, request):
            return False
        if not found.history.trimmed:
            return True
        may_skim = skim_size(self._toolkit, request, state.cache.policy, state.cache.pins)
        return bool(may_skim) and has_let_go(state, found.history, found.chat.session.reader)

    async def _try_to_hold(self, stack: contextlib.AsyncExitStack, chat: Record, holder: Holder) -> Record | None:
        """None if another request has taken it."""
        try:
            return await stack.enter_async_context(self._directory.hold(chat.key, holder, refresh=False))
        except ApiError:
            return None

    def _branch(self, found: Match, record: Record, history: History) -> History:
        source = found.chat
        is_current = source.conversation.state is found.state
        record.conversation = source.conversation.branch()
        theirs = source.conversation.state.transcript.fingerprints
        has_moved_on = len(theirs) > 0 and theirs[-1] in history.fingerprints[-8:]
        if found.shared > 1 or has_moved_on or recent_in_common(source, history) > 1:
            record.may_store &= source.may_store
            self._toolkit.recaller.hand_over(source.session, record.session)
        if has_moved_on and source in self._chats:
            # A client that changes its history in every turn leaves a chat behind each time. Those should go first.
            self._chats = {source: None} | self._chats
            self._memory.demote(source)
        return found.history if is_current else history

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

    async def _load_candidates(self, target: ChatTarget, history: History) -> bool:
        """Bring into memory the stored chats that have the request's name, or end where its last reply does.

        True if there are any.
        """
        if not (known := history.up_to_last_reply()):
            return False
        whole = search_key(known)
        keys: list[Key] = []
        try:
            for prefix in [f"{target.name}:"] if target.name else [whole, whole.partition("/")[0]]:
                store = self._archive.store
                keys = keys or await self._archive.call(store.find_chats, target.owner, prefix, MOST_CANDIDATES)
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
