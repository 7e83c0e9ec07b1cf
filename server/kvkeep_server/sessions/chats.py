"""Finds the session of a /v1 chat, by its history or by an id, and decides when to store it and what to delete.

A chat has one session, which holds its newest exchange. Its tree has the earlier exchanges and the other branches.
"""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.planned import PlannedTurn
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.resending import keeps_policy
from kvkeep.conversation.state import Change
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.trimming import put_back_trimmed
from kvkeep.conversation.unread import unread_state, without_trimmed
from kvkeep.engine.prefix import common_start
from kvkeep.errors import InputError
from kvkeep_server.errors import ApiError
from kvkeep_server.sessions import chat_ids
from kvkeep_server.sessions.archive import Archive
from kvkeep_server.sessions.directory import Directory, unknown_session
from kvkeep_server.sessions.exchanges import Exchange, Receipt, Tree
from kvkeep_server.sessions.matching import Link, count_recent_in, find_lender, find_link, find_named, recent_digests
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Holder, Record
from kvkeep_server.sessions.snapshots import SLOW_TOKENS
from kvkeep_server.store.base import Key, StoreError

# The chats whose logs stay in memory, and their tokens in all. The least recently used are forgotten first.
MOST_CHATS, MOST_TOKENS = 1024, 1 << 24
MOST_DIGESTS = 1 << 16  # of exchanges that may be common, remembered even after their chats are gone
MOST_CANDIDATES = 4  # stored chats that are loaded to see whether one of them matches
logger = logging.getLogger("kvkeep")


class ChatTarget(NamedTuple):
    """Tells a job to find its session by the request's history."""

    owner: str
    may_store: bool
    name: str | None = None  # a digest of the name that the client gave its chat
    receipt: Receipt | None = None  # for a response whose id must work later
    previous: str | None = None  # the id of the response that the request goes on from


class ChatTurn(NamedTuple):
    """A request's place in its chat."""

    record: Record
    request: Generate  # with any messages that its client has trimmed from that chat
    id: str  # of its exchange
    session_id: str
    parent: Exchange | None
    is_proved: bool
    is_continuation: bool


class Chats:
    def __init__(self, toolkit: Toolkit, archive: Archive, memory: Memory, directory: Directory) -> None:
        self._toolkit, self._archive, self._memory, self._directory = toolkit, archive, memory, directory
        self._chats = OrderedDict[Record, None]()  # least recently used first
        self._digests = OrderedDict[tuple[str, str], None]()  # with their owners, oldest first

    def unstored(self, owner: str) -> list[Record]:
        return [chat for chat in self._of(owner) if not chat.head]

    @contextlib.asynccontextmanager
    async def hold(self, target: ChatTarget, request: Generate, holder: Holder) -> AsyncIterator[ChatTurn]:
        """Hold the chat that the request's history belongs to, or else a new one that borrows from the most alike."""
        history, kind = request.history, chat_ids.RESPONSES if target.receipt else chat_ids.CHAT
        assert history
        link = await self._link(target, kind, request)
        async with contextlib.AsyncExitStack() as stack:
            if link and (record := await self._try_to_hold(stack, link, holder)):
                record.may_store &= target.may_store
                yield self._go_on(record, link, target, request)
                return
        relative = link.chat if link and link.is_proved else None
        key = chat_ids.new_chat(target.owner, kind, relative.key if relative else None)
        async with self._directory.hold(key, holder, refresh=False) as record:
            record.is_chat, record.name = True, target.name
            record.may_store = target.may_store and (not relative or relative.may_store)
            lender = relative or find_lender(
                self._of(target.owner),
                history,
                lambda chat: keeps_policy(self._toolkit, chat.conversation.state, request),
            )
            if lender:
                record.conversation = lender.conversation.branch()
                record.may_store &= lender.may_store or not count_recent_in(lender, history)
            is_continuation = any(each.role == "assistant" for each in history.messages[-3:]) and lender is not None
            yield ChatTurn(
                record, request, chat_ids.new_exchange(key), key.session_id, None, bool(relative), is_continuation
            )

    async def _link(self, target: ChatTarget, kind: str, request: Generate) -> Link | None:
        history = request.history
        assert history
        if target.previous:
            chat, previous = await self.find_response(Key(target.owner, target.previous), "previous_response_id")
            return Link(chat, previous, is_proved=True)
        digests = recent_digests(history)

        def find() -> Link | None:
            chats = [chat for chat in self._of(target.owner) if chat.key and chat.key.session_id.startswith(kind)]
            return find_named(chats, history, target.name) if target.name else find_link(chats, history, digests)

        link = find()
        is_settled = link and (not link.parent or link.parent.digest == digests[0])
        if (
            digests
            and not is_settled
            and await self._load(target.owner, [f"{target.name}:"] if target.name else digests)
        ):
            link = find()
        if not link or link.is_proved or not link.parent:
            return link
        # The chat may be another user's, so the request must not drop its cache, nor take it off the disk.
        takes_off_disk = link.parent.is_common and link.chat.may_store != target.may_store
        return (
            link if keeps_policy(self._toolkit, link.chat.conversation.state, request) and not takes_off_disk else None
        )

    async def _try_to_hold(self, stack: contextlib.AsyncExitStack, link: Link, holder: Holder) -> Record | None:
        """None if another request has taken the chat, or has changed it so that the link no longer holds."""
        try:
            record = await stack.enter_async_context(self._directory.hold(link.chat.key, holder, refresh=False))
        except ApiError:
            return None
        with contextlib.suppress(StoreError):
            await self._directory.refresh(record)
        if not link.parent:
            return record if record.exists else None
        newest = record.tree.newest
        is_there = link.parent.id in record.tree.exchanges if link.is_proved else newest and newest.id == link.parent.id
        return record if is_there else None

    def _go_on(self, record: Record, link: Link, target: ChatTarget, request: Generate) -> ChatTurn:
        assert record.key and request.history
        state, history, parent = record.conversation.state, request.history, link.parent
        shared = common_start(state.transcript.fingerprints, history.fingerprints)
        if link.is_proved and shared < len(state.transcript) and (whole := put_back_trimmed(state, history)):
            longer = common_start(state.transcript.fingerprints, whole.fingerprints)
            history = whole if longer - len(whole.trimmed) > shared or shared <= whole.trimmed.start else history
        id = session_id = chat_ids.new_exchange(record.key)
        if not parent:
            session_id = record.key.session_id
        elif target.previous and (last := record.tree.shown_by(parent.session_id)) and last.id == parent.id:
            only_adds = (
                common_start(record.tree.history(parent).fingerprints, request.history.fingerprints) == parent.length
            )
            session_id = parent.session_id if only_adds else id
        return ChatTurn(record, replace(request, history=history), id, session_id, parent, link.is_proved, True)

    async def save(self, turn: ChatTurn, planned: PlannedTurn, receipt: Receipt | None, may_store: bool) -> None:
        """Add a finished turn to its chat, and store the chat if it is a response or would be slow to read again."""
        record, state, change = turn.record, turn.record.conversation.state, planned.change
        assert record.key
        if not record.name:
            history = state.transcript.as_history(state.trimmed)
            exchange = record.tree.add(
                turn.id, turn.session_id, history, turn.parent, is_proved=turn.is_proved, receipt=receipt
            )
            await self._note_if_common(record, exchange)
            # The tree keeps the branch that was left, so the log need not be written anew to erase it.
            change = replace(change, erased=change.erased and not change.size.tokens)
        self._remember(record)
        if not record.may_store:
            if not may_store and (record.head or turn.is_proved):
                await self._take_off_disk(record)
            return
        # Most first turns are never continued. Their system messages are kept as prefixes, and so do not count.
        slow_tokens = state.size.tokens - (0 if turn.is_continuation else state.first or 0)
        is_due = receipt or slow_tokens >= SLOW_TOKENS or (turn.is_continuation and state.has_lost_text)
        if not receipt and (record.head or is_due) and await self._archive.is_full():
            raise StoreError("logs fill --store-size")
        if record.head or (is_due and await self._directory.make_room_in_store(record)):
            await self._archive.commit(record, change)

    async def _note_if_common(self, record: Record, exchange: Exchange) -> None:
        """Mark an exchange that another request has had too, and that one. Neither then proves whose a history is."""
        assert record.key
        owner, digest = record.key.owner, exchange.digest
        if exchange.is_proved:
            return
        was_seen = (owner, digest) in self._digests
        self._digests[owner, digest] = None
        if len(self._digests) > MOST_DIGESTS:
            self._digests.popitem(last=False)
        if not was_seen:
            await self._load(owner, [digest], but=record.key)
        others = [chat for chat in self._of(owner) if chat is not record and digest in chat.tree.by_digest]
        if was_seen or others:
            record.tree.update(exchange, is_common=True)
        for chat in others:
            if not (theirs := chat.tree.exchanges[chat.tree.by_digest[digest]]).is_common:
                chat.tree.update(theirs, is_common=True)
                if chat.head and not chat.busy:  # otherwise its turn stores the mark
                    with contextlib.suppress(StoreError):
                        async with self._directory.hold(chat.key, refresh=False):
                            await self._commit_exchanges(chat)

    async def _take_off_disk(self, record: Record) -> None:
        assert record.key
        for key in [record.key, *await self._relatives(record.key)]:
            await self._archive.call(self._archive.store.delete, key)
            if chat := self._memory.named.get(key):
                chat.head, chat.may_store = None, False

    async def _commit_exchanges(self, chat: Record) -> None:
        state = chat.conversation.state
        await self._archive.commit(chat, Change(state.size, len(state.transcript)))

    # ---- By id ----

    async def look_up(self, key: Key) -> Record | None:
        """The chat that an id would belong to, as it was after its last finished turn."""
        if not (chat_key := chat_ids.chat_of(key)):
            return None
        if not (record := await self._directory.running(chat_key)):
            async with self._directory.hold(chat_key) as record:
                if record.exists and record.is_chat:
                    self._remember(record)
        return record if record.exists and record.is_chat else None

    async def find_response(self, key: Key, param: str = "response_id") -> tuple[Record, Exchange]:
        chat = await self.look_up(key)
        if not chat or not (exchange := chat.tree.exchanges.get(key.session_id)) or not exchange.receipt:
            problem = f"there is no response {key.session_id!r:.80}; it was deleted, has expired, or was never stored"
            raise ApiError(404, "unknown_response", problem, param)
        return chat, exchange

    async def resolve(self, key: Key) -> Key | Record:
        """The key of the session that an id stands for.

        If the chat has gone on since that id, or holds text that the id's holder did not send, the result is a
        temporary session that has just the id's own messages.
        """
        if not (chat := await self.look_up(key)) or not chat.key:
            return key
        if self._is_whole(chat, key):
            return chat.key
        if not (exchange := chat.tree.shown_by(key.session_id)):
            raise unknown_session(key)
        if exchange is chat.tree.newest:
            state = await asyncio.to_thread(without_trimmed, self._toolkit, chat.conversation.state)
        else:
            state = await asyncio.to_thread(unread_state, self._toolkit, chat.tree.history(exchange).messages)
        return Record(Conversation(self._toolkit, state))

    @contextlib.asynccontextmanager
    async def hold_id(self, key: Key, holder: Holder | None = None, will_change: bool = False) -> AsyncIterator[Record]:
        """Hold the session that an id stands for, whether that is a named session or a chat."""
        while isinstance(found := await self.resolve(key), Key):
            async with self._directory.hold(found, holder) as record:
                if not record.is_chat or self._is_whole(record, key):  # or else a turn came in between
                    yield record
                    return
        if will_change:
            problem = f"the chat has gone on since {key.session_id!r}, or its history was trimmed, so it cannot change"
            raise ApiError(409, "session_changed", f"{problem}; use its newest id, or fork this one", "session_id")
        try:
            yield found
        finally:
            self._memory.drop(found)

    def _is_whole(self, chat: Record, key: Key) -> bool:
        """Whether the chat's session is just what the holder of this id sent and got."""
        if not (newest := chat.tree.newest):
            return key == chat.key
        return newest.session_id == key.session_id and (key == chat.key or not chat.conversation.state.trimmed)

    async def save_change(self, record: Record, change: Change) -> None:
        """Store what a /sessions route or /generate has done to a chat. What a rewind took back leaves the tree too."""
        assert record.key
        tree, history = record.tree, record.conversation.state.transcript.as_history()
        if (newest := tree.newest) and tree.history(newest).messages != history.messages:
            line = list(tree.ancestry(newest))
            if change.erased:
                too_long = {each.id for each in tree.exchanges.values() if each.length > change.messages}
                record.tree = tree = tree.without(tree.own_part(newest) - ({each.id for each in line} - too_long))
            parent = next((tree.exchanges[each.id] for each in line if each.id in tree.exchanges), None)
            is_proved = newest.is_proved or not change.erased
            tree.add(chat_ids.new_exchange(record.key), newest.session_id, history, parent, is_proved=is_proved)
        if record.head:
            await self._archive.commit(record, change, drops_exchanges=change.erased)

    async def delete(self, key: Key) -> None:
        """Delete a named session, or a chat with all its branches. Exchanges that may be another user's stay."""
        chat = await self.look_up(key)
        if not chat or not chat.key or not chat.tree.newest:
            return await self._directory.delete(key)
        if not (exchange := chat.tree.shown_by(key.session_id)):
            raise unknown_session(key)
        own = chat.tree.own_part(exchange)
        has_proved_links = any(chat.tree.exchanges[id].is_proved for id in own) or own == chat.tree.exchanges.keys()
        for each in await self._relatives(chat.key) if has_proved_links else ():
            with contextlib.suppress(ApiError):  # another request has just deleted it
                await self._directory.delete(each)
        if own == chat.tree.exchanges.keys():
            return await self._directory.delete(chat.key)
        async with self._directory.hold(chat.key) as chat:
            await self._keep_only(chat, chat.tree.without(own))

    async def _keep_only(self, chat: Record, tree: Tree) -> None:
        newest, earlier = tree.newest, chat.tree.newest
        if newest and earlier and newest.id != earlier.id:
            state = await asyncio.to_thread(unread_state, self._toolkit, tree.history(newest).messages)
            self._memory.drop(chat)
            chat.conversation = Conversation(self._toolkit, state)
        chat.tree = tree
        if chat.head:
            await self._archive.commit(chat, Change(erased=True), drops_exchanges=True)

    async def delete_response(self, key: Key) -> None:
        """Make a response's id unusable. Its chat is deleted together with the last response in it."""
        chat, _ = await self.find_response(key)
        async with self._directory.hold(chat.key) as chat:
            if exchange := chat.tree.exchanges.get(key.session_id):
                chat.tree.update(exchange, receipt=None)
            if has_others := any(each.receipt for each in chat.tree.exchanges.values()):
                await self._commit_exchanges(chat) if chat.head else None
        if not has_others and chat.key:
            with contextlib.suppress(ApiError):  # another request has just deleted it
                await self._directory.delete(chat.key)

    async def _relatives(self, chat: Key) -> set[Key]:
        """The other chats of the same family, in memory and in the store."""
        family, store = chat_ids.family_of(chat), self._archive.store
        ids = [each.key.session_id for each in self._of(chat.owner) if each.key]
        after = family
        while after.startswith(family) and (page := await self._archive.call(store.page, chat.owner, after, 16, True)):
            ids += [id for id, _ in page]
            after = ids[-1]
        return {Key(chat.owner, id) for id in ids if id.startswith(family)} - {chat}

    # ---- The chats in memory ----

    def _of(self, owner: str) -> list[Record]:
        """Most recently used first."""
        return [chat for chat in reversed(self._chats) if chat.is_remembered and chat.key and chat.key.owner == owner]

    async def _load(self, owner: str, prefixes: list[str], but: Key | None = None) -> bool:
        """Bring into memory the stored chats that have one of these names or digests. True if there are any."""
        try:
            keys = await self._archive.call(self._archive.store.find_chats, owner, prefixes, MOST_CANDIDATES)
        except StoreError as error:
            logger.warning("stored chats could not be searched, so this one is read anew: %s", error)
            return False
        for key in keys:
            if key != but and not ((known := self._memory.named.get(key)) and known.busy):
                with contextlib.suppress(ApiError, InputError, StoreError):  # this server cannot read it
                    await self.look_up(key)
        return bool(keys)

    def _remember(self, record: Record) -> None:
        record.is_remembered, self._chats[record] = True, None
        self._chats.move_to_end(record)
        count = tokens = 0
        for chat in reversed(list(self._chats)):
            count, tokens = count + chat.is_remembered, tokens + chat.conversation.state.size.tokens
            if not chat.busy and (not chat.is_remembered or count > MOST_CHATS or tokens > MOST_TOKENS):
                del self._chats[chat]
                chat.is_remembered = False
                self._memory.settle(chat)
