"""Finds the session of a /v1 chat by its history, and decides when to store it.

A request that only adds to a chat takes that chat's session, and so does any change to a chat that its client has
named. Any other gets a branch, and the chat stays as it is: the server cannot tell an edit from another user's chat
that began in the same way.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

from kvkeep.conversation.history import History, search_key
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.resending import keeps_policy
from kvkeep.conversation.skimming import skim_size
from kvkeep.conversation.state import Change, ConversationState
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
# How a session's id begins. Those that have receipts are kept apart, since their clients do not resend their history.
CHAT, WITH_RECEIPTS = "chat-", "resp_"
logger = logging.getLogger("kvkeep")


class ChatTarget(NamedTuple):
    """Tells a job to find its session by the request's history."""

    owner: str
    may_store: bool
    name: str | None = None  # a digest of the name that the client gave its chat
    parent: Key | None = None  # the session that the history was taken from, if the request points to one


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
        is_settled = target.parent or (found and self._takes_over(found, request))
        if not is_settled and await self._load_candidates(target, history):
            found = self._best(target, request)
        if found and self._takes_over(found, request):
            async with contextlib.AsyncExitStack() as stack:
                if record := await self._try_to_hold(stack, found.chat, holder):
                    with contextlib.suppress(StoreError):
                        await self._directory.refresh(record)
                    found = found if record.conversation.state is found.state else match(record, history, target.name)
                    if record.exists and self._takes_over(found, request):
                        record.may_store &= target.may_store
                        yield record, _for_session(record, request, found.history)
                        return
        key = Key(target.owner, _kind(request) + secrets.token_hex(12))
        async with self._directory.hold(key, holder, refresh=False) as record:
            record.is_chat, record.may_store, record.name = True, target.may_store, target.name
            if found:
                history = self._branch(found, record, history)
            yield record, _for_session(record, request, history)

    async def look_up(self, key: Key) -> ConversationState:
        """A chat as it was after its last finished turn, even if another is running. Empty if there is none."""
        if running := await self._directory.running(key):
            return running.conversation.state
        async with self._directory.hold(key) as record:
            if record.exists and record.is_chat:
                self._remember(record)
            return record.conversation.state

    def _best(self, target: ChatTarget, request: Generate) -> Match | None:
        assert request.history
        kind = _kind(request)
        chats = [
            chat
            for chat in self._of(target.owner)
            if chat.key and chat.key.session_id.startswith(kind) and target.parent in (None, chat.key)
        ]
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
        if request.receipt:  # starting its stream anew would lose the receipts of the trimmed messages
            return False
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
        if has_moved_on and source in self._chats:
            # A client that changes its history in every turn leaves a chat behind each time. Those should go first.
            self._chats = {source: None} | self._chats
            self._memory.demote(source)
        return found.history if is_current else history

    async def save(self, record: Record, change: Change, is_continuation: bool) -> None:
        """After a chat's turn. It is stored once it has a receipt, or has been continued and has outgrown its cache."""
        assert record.key
        self._remember(record)
        cache = record.conversation.state.cache
        if not record.may_store:
            if record.head:
                await self._archive.call(self._archive.store.delete, record.key)
                record.head = None
            return
        has_receipts = record.key.session_id.startswith(WITH_RECEIPTS)
        is_due = has_receipts or (is_continuation and cache and cache.evicted)
        if not has_receipts and (record.head or is_due) and await self._archive.is_full():
            raise StoreError("logs fill --store-size")
        if record.head or (is_due and await self._directory.make_room_in_store(record)):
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


def _kind(request: Generate) -> str:
    return WITH_RECEIPTS if request.receipt else CHAT


def _for_session(record: Record, request: Generate, history: History) -> Generate:
    """A receipt's id begins with its session's, so that it can be found again."""
    assert record.key
    receipt = request.receipt and request.receipt._replace(id=f"{record.key.session_id}_{request.receipt.id}")
    return replace(request, history=history, receipt=receipt)


def session_of_receipt(owner: str, receipt_id: str) -> Key:
    """An id that is malformed gives a session that cannot exist."""
    found = re.fullmatch(f"({WITH_RECEIPTS}[0-9a-f]{{24}})_[0-9a-f]+", receipt_id)
    return Key(owner, found[1] if found else "_")
