"""Finds the chat that a resent history belongs to, and adds the finished turn to it. `matching.py` has the rules."""

import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvkeep.chat.history import History
from kvkeep.session.live import LiveSession
from kvkeep.session.policy_choice import keeps_policy
from kvkeep.session.requests import Generate
from kvkeep.session.stamps import with_stamps_moved
from kvkeep.session.state import Change, State
from kvkeep.session.trimmed import put_back_trimmed
from kvkeep.spans import common_start
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Exchange, Receipt
from kvkeep_server.residents.resident import Holder, Resident, opening_key
from kvkeep_server.residents.snapshots import SLOW_TOKENS
from kvkeep_server.sessions import chat_ids
from kvkeep_server.sessions.chats import Chats
from kvkeep_server.sessions.matching import (
    Link,
    count_recent_in,
    find_lender,
    find_link,
    find_named,
    find_reminded,
    recent_digests,
)
from kvkeep_server.store.base import Key, StoreError

MOST_DIGESTS = 1 << 16  # of exchanges that may be common, remembered even after their chats are gone
logger = logging.getLogger("kvkeep")


class ChatTarget(NamedTuple):
    """A request's target when its session is a chat, which is to be found by the request's history."""

    owner: str
    may_store: bool
    name: str | None = None  # a digest of the name that the client gave its chat
    receipt: Receipt | None = None  # for a response whose id must work later
    previous: str | None = None  # the id of the response that the request continues


class ChatTurn(NamedTuple):
    """A request together with the chat that it was matched to, and its place in that chat's tree."""

    target: ChatTarget
    resident: Resident
    request: Generate  # with its stamps moved, and any messages that its client has trimmed from that chat
    id: str  # of its exchange
    session_id: str
    parent: Exchange | None
    is_proved: bool
    is_continuation: bool
    lender: LiveSession | None = None  # for a new chat: the session that it began as a copy of
    stored_lender: Resident | None = None  # see `Runner`


class ChatsByHistory:
    """Finds and locks a request's chat for the length of a turn, and decides when the chat is stored."""

    def __init__(self, chats: Chats) -> None:
        self._chats, self._directory = chats, chats.directory
        self._toolkit, self._archive = chats.resources.toolkit, chats.resources.archive
        self._digests = OrderedDict[tuple[str, str], None]()  # with their owners, oldest first

    @contextlib.asynccontextmanager
    async def hold(self, target: ChatTarget, request: Generate, holder: Holder) -> AsyncIterator[ChatTurn]:
        """Lock and yield the chat that the request's history belongs to.

        If there is none, yield a new chat, which borrows tokens or K/V from the most similar existing chat.
        """
        history, kind = request.input, chat_ids.RESPONSES if target.receipt else chat_ids.CHAT
        assert isinstance(history, History)
        link = await self._link(target, kind, request, history)
        async with contextlib.AsyncExitStack() as stack:
            if link and (resident := await self._try_to_hold(stack, link, holder)):
                resident.may_store &= target.may_store
                yield self._go_on(resident, link, target, request, history)
                return
        relative = link.chat if link and link.is_proved else None
        key = chat_ids.new_chat(target.owner, kind, relative.key if relative else None)
        async with self._directory.hold(key, holder, refresh=False) as resident:
            resident.is_chat, resident.name = True, target.name
            resident.may_store = target.may_store and (not relative or relative.may_store)
            has_policy = partial(keeps_policy, self._toolkit, request=request)
            lender = relative or find_lender(self._chats.of(target.owner), history, has_policy)
            if lender:
                resident.session = lender.session.branch()
                if not relative and (checkpoint := resident.session.checkpoint):  # it may be another user's
                    resident.session.checkpoint = checkpoint.shared()
                resident.may_store &= lender.may_store or not count_recent_in(lender, history)
            if relative:
                request = with_stamps_moved(self._toolkit, resident.session.state, request)
            request = replace(request, moves_pins=bool(relative))
            is_continuation = any(each.role == "assistant" for each in history.messages[-3:]) and lender is not None
            ids = chat_ids.new_exchange(key), key.session_id
            lent = (lender.session, lender.as_stored()) if lender else (None, None)
            yield ChatTurn(target, resident, request, *ids, None, bool(relative), is_continuation, *lent)

    async def _link(self, target: ChatTarget, kind: str, request: Generate, history: History) -> Link | None:
        if target.previous:
            chat, previous = await self._chats.find_response(Key(target.owner, target.previous), "previous_response_id")
            return Link(chat, previous, is_proved=True)
        digests = recent_digests(history)

        def find() -> Link | None:
            chats = [chat for chat in self._chats.of(target.owner) if chat.key and chat.key.session_id.startswith(kind)]
            if target.name:
                return find_named(chats, history, target.name)
            return find_link(chats, history, digests) or find_reminded(chats, history)

        link = find()
        is_settled = link and (not link.parent or link.parent.digest == digests[0])
        wanted = [f"{target.name}:"] if target.name else digests
        if digests and not is_settled and await self._chats.load(target.owner, wanted):
            link = find()
        if not link and not target.name and sum(len(each.content) for each in history.messages) >= SLOW_TOKENS:
            await self._chats.load(target.owner, [opening_key(history.messages)])  # one of them may be a lender
        if not link or link.is_proved or not link.parent:
            return link
        # The chat may be another user's, so the request must not drop its cache, nor take it off the disk.
        takes_off_disk = link.parent.is_common and link.chat.may_store != target.may_store
        return link if keeps_policy(self._toolkit, link.chat.session.state, request) and not takes_off_disk else None

    async def _try_to_hold(self, stack: contextlib.AsyncExitStack, link: Link, holder: Holder) -> Resident | None:
        """Lock and return the linked chat, or None if another request holds it or has broken the link."""
        try:
            resident = await stack.enter_async_context(self._directory.hold(link.chat.key, holder, refresh=False))
        except ApiError:
            return None
        with contextlib.suppress(StoreError):
            await self._directory.refresh(resident)
        if not link.parent:
            return resident if resident.exists else None
        if link.is_proved:
            return resident if link.parent.id in resident.tree.exchanges else None
        return resident if (newest := resident.tree.newest) and newest.id == link.parent.id else None

    def _go_on(
        self, resident: Resident, link: Link, target: ChatTarget, request: Generate, history: History
    ) -> ChatTurn:
        assert resident.key
        parent, tree = link.parent, resident.tree
        id = session_id = chat_ids.new_exchange(resident.key)
        if not parent:
            session_id = resident.key.session_id
        elif target.previous and (last := tree.shown_by(parent.session_id)) and last.id == parent.id:
            only_adds = common_start(tree.history(parent).fingerprints, history.fingerprints) == parent.length
            session_id = parent.session_id if only_adds else id
        request = with_stamps_moved(self._toolkit, resident.session.state, request)
        if link.is_proved and isinstance(request.input, History):
            request = replace(request, input=put_back_trimmed(resident.session.state, request.input))
        return ChatTurn(target, resident, request, id, session_id, parent, link.is_proved, True)

    async def save(self, turn: ChatTurn, state: State, change: Change, receipt: Receipt | None) -> None:
        """Add a finished turn to its chat, and store the chat if that is due. If this raises, the chat is unchanged."""
        resident = turn.resident
        resident.updated = time.time()
        try:
            if not resident.name:
                more = {"is_proved": turn.is_proved, "receipt": receipt}
                exchange = resident.tree.add(
                    turn.id, turn.session_id, state, turn.parent, turn.request.moved_stamps, **more
                )
                await self._note_if_common(resident, exchange)
                # The tree keeps the branch that was left, so the log need not be written anew to erase it.
                change = replace(change, erased=change.erased and not change.size.tokens)
            self._chats.remember(resident)
            await self._store_if_due(turn, state, change)
        except StoreError as error:
            if receipt:
                resident.tree = resident.tree.without({turn.id})
                resident.is_remembered = resident.tree.newest is not None
                raise
            resident.has_unsaved_turns = True  # its client sends its whole history each time, so nothing is lost
            logger.warning("a chat's turn was not stored: %s", error)

    async def _store_if_due(self, turn: ChatTurn, state: State, change: Change) -> None:
        """Store the chat if the turn is a response, or if the chat would be slow to read again."""
        resident, target = turn.resident, turn.target
        if not resident.may_store:
            if not target.may_store and (resident.version or turn.is_proved):
                await self._take_off_disk(resident)
            return
        # Most first turns are never continued. Their system messages are kept as prefixes, and so do not count.
        slow_tokens = state.position - (0 if turn.is_continuation else state.first or 0)
        is_due = target.receipt or slow_tokens >= SLOW_TOKENS or (turn.is_continuation and state.has_lost_text)
        if not target.receipt and (resident.version or is_due) and await self._archive.is_full():
            raise StoreError("logs fill --store-size")
        if resident.version or (is_due and await self._directory.make_room_in_store(resident)):
            await self._archive.commit(resident, state, change)

    async def _note_if_common(self, resident: Resident, exchange: Exchange) -> None:
        """Set `is_common` on an exchange and its twins, if another request has had the same question and reply.

        A common exchange no longer proves which user a history is from.
        """
        assert resident.key
        owner, digest = resident.key.owner, exchange.digest
        if exchange.is_proved:
            return
        was_seen = (owner, digest) in self._digests
        self._digests[owner, digest] = None
        if len(self._digests) > MOST_DIGESTS:
            self._digests.popitem(last=False)
        if not was_seen:
            await self._chats.load(owner, [digest], but=resident.key)
        others = [chat for chat in self._chats.of(owner) if chat is not resident and digest in chat.tree.by_digest]
        if was_seen or others:
            resident.tree.update(exchange, is_common=True)
        for chat in others:
            if not (theirs := chat.tree.exchanges[chat.tree.by_digest[digest]]).is_common:
                chat.tree.update(theirs, is_common=True)
                if chat.version and not chat.busy:  # otherwise its turn stores the mark
                    with contextlib.suppress(StoreError):
                        async with self._directory.hold(chat.key, refresh=False):
                            await self._chats.commit_exchanges(chat)

    async def _take_off_disk(self, resident: Resident) -> None:
        assert resident.key
        for key in [resident.key, *await self._chats.relatives(resident.key)]:
            await self._archive.call(self._archive.store.delete, key)
            if chat := self._chats.resources.memory.named.get(key):
                chat.version, chat.may_store = None, False
