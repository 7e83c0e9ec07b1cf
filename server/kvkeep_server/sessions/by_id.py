"""Finds, changes and deletes the session that an id stands for, whether that is a named session or a chat."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from kvkeep.chat.messages import Message
from kvkeep.session.live import LiveSession
from kvkeep.session.state import Change, State
from kvkeep.session.unread import unread_state, without_trimmed
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Exchange, StoredResponse, Tree
from kvkeep_server.residents.resident import Holder, Resident
from kvkeep_server.sessions import chat_ids
from kvkeep_server.sessions.chats import Chats
from kvkeep_server.sessions.directory import unknown_session
from kvkeep_server.store.base import Key, StoreError


class SessionsById:
    """Finds sessions for the routes that take a session id.

    A chat's id gives access only to the messages that the client with that id sent and received.
    """

    def __init__(self, chats: Chats) -> None:
        self._chats, self.directory = chats, chats.directory
        self._toolkit, self._archive = chats.resources.toolkit, chats.resources.archive
        self._prefixes = chats.resources.memory.prefixes

    async def resolve(self, key: Key) -> Key | Resident:
        """Return the key of the session that an id stands for.

        If the chat has had later exchanges, or holds text that the client with this id did not send, the result is
        instead a temporary session with only that client's messages.
        """
        if not (chat := await self._chats.look_up(key)) or not chat.key:
            return key
        if self._is_whole(chat, key):
            return chat.key
        if not (exchange := chat.tree.shown_by(key.session_id)):
            raise unknown_session(key)
        if exchange is chat.tree.newest:
            state = await asyncio.to_thread(without_trimmed, self._toolkit, chat.session.state)
        else:
            state = await self._unread(chat.tree, exchange)
        return Resident(LiveSession(state), shown_chat=chat)

    @contextlib.asynccontextmanager
    async def hold(
        self, key: Key | None, holder: Holder | None = None, will_change: bool = False
    ) -> AsyncIterator[Resident]:
        """Lock and yield the session that an id stands for. An unused id, or None, gives a new, empty session."""
        while not isinstance(found := key and await self.resolve(key), Resident):
            async with self.directory.hold(found, holder) as resident:
                if not key or not resident.is_chat or self._is_whole(resident, key):  # or else a turn came in between
                    yield resident
                    return
        if key and will_change:
            problem = f"the chat has gone on since {key.session_id!r}, or its history was trimmed, so it cannot change"
            raise ApiError(409, "session_changed", f"{problem}; use its newest id, or fork this one", "session_id")
        try:
            yield found
        finally:
            memory, index, chat = self._chats.resources.memory, found.session.index, found.shown_chat
            memory.drop(found)
            if chat and chat.key and chat.exists:
                memory.keep_index(chat.key, index)

    @contextlib.asynccontextmanager
    async def hold_existing(
        self, key: Key | None, holder: Holder | None = None, will_change: bool = False
    ) -> AsyncIterator[Resident]:
        async with self.hold(key, holder, will_change) as resident:
            if resident.key and not resident.exists:
                raise unknown_session(resident.key)
            yield resident

    async def read(self, key: Key) -> State:
        async with self.hold_existing(key) as resident:
            return resident.session.state

    async def fork(self, source: Key, target: Key) -> None:
        # Checked before either is held, so that two forks in opposite directions cannot wait for each other.
        await self.directory.check_free(target)
        async with self.hold_existing(source) as origin:
            await self.directory.create(target, origin.session.state, origin)

    async def _unread(self, tree: Tree, exchange: Exchange) -> State:
        messages = tree.history(exchange).messages
        return await asyncio.to_thread(unread_state, self._toolkit, messages, tree.setup(exchange))

    def _is_whole(self, chat: Resident, key: Key) -> bool:
        """Whether the chat's session holds exactly the messages that the client with this id sent and received."""
        if not (newest := chat.tree.newest):
            return key == chat.key
        return newest.session_id == key.session_id and (key == chat.key or not chat.session.state.trimmed)

    async def save(self, resident: Resident, state: State, change: Change) -> None:
        """Store a session's next state.

        In a chat, the exchanges that a rewind removed are dropped from the tree too.
        """
        resident.updated, tree = time.time(), resident.tree
        if not resident.key:
            return
        if change.erased:
            self._prefixes.drop_from(resident.key)
        if (newest := tree.newest) and tree.history(newest).messages != state.transcript.messages:
            line = list(tree.ancestry(newest))
            if change.erased:
                too_long = {each.id for each in tree.exchanges.values() if each.length > change.messages}
                resident.tree = tree = tree.without(tree.own_part(newest) - ({each.id for each in line} - too_long))
            parent = next((tree.exchanges[each.id] for each in line if each.id in tree.exchanges), None)
            is_proved = newest.is_proved or not change.erased
            whole, id = replace(state, trimmed=range(0)), chat_ids.new_exchange(resident.key)
            tree.add(id, newest.session_id, whole, parent, is_proved=is_proved)
        if resident.version or not resident.is_chat:
            await self._archive.commit(resident, state, change, drops_exchanges=change.erased)

    async def delete(self, key: Key) -> None:
        """Delete a named session, or a chat with all its branches. Exchanges that may be another user's stay."""
        chat = await self._chats.look_up(key)
        if not chat and (forgotten := chat_ids.chat_of(key)):  # it was never stored, and may have left memory
            self._prefixes.drop_from(forgotten)
        if not chat or not chat.key or not chat.tree.newest:
            return await self.directory.delete(key)
        if not (exchange := chat.tree.shown_by(key.session_id)):
            raise unknown_session(key)
        own = chat.tree.own_part(exchange)
        has_proved_links = any(chat.tree.exchanges[id].is_proved for id in own) or own == chat.tree.exchanges.keys()
        for each in await self._chats.relatives(chat.key) if has_proved_links else ():
            with contextlib.suppress(ApiError):  # another request has just deleted it
                await self.directory.delete(each)
        if own == chat.tree.exchanges.keys():
            return await self.directory.delete(chat.key)
        async with self.directory.hold(chat.key) as chat:
            await self._keep_only(chat, chat.tree.without(own))

    async def _keep_only(self, chat: Resident, tree: Tree, erases: bool = True) -> None:
        """Give the chat a tree that has fewer exchanges. If this raises, the chat keeps them all.

        With `erases`, their text is removed from the stored log, the caches and the index too.
        """
        resources, session, earlier = self._chats.resources, chat.session, chat.tree
        assert chat.key and tree.newest and earlier.newest
        if erases and (tree.newest.id != earlier.newest.id or session.state.trimmed):
            state = await self._unread(tree, tree.newest)
            resources.memory.drop(chat)
            chat.session = LiveSession(state)
        state = chat.session.state
        if erases:
            self._prefixes.drop_from(chat.key)
            await resources.indexes.fit(chat, state)
            if session.checkpoint and session.checkpoint.log is not state.log:
                session.checkpoint = None
        chat.tree = tree
        try:
            if chat.version:
                change = Change(state.log.size, len(state.transcript), erases)
                await self._archive.commit(chat, state, change, drops_exchanges=True)
        except StoreError:
            chat.session, chat.tree = session, earlier
            raise

    async def response(self, key: Key, param: str) -> StoredResponse:
        """Find a stored response. `param` names the request's field that has its id."""
        chat, exchange = await self._chats.find_response(key, param)
        assert exchange.receipt
        return StoredResponse(chat.tree.history(exchange).messages, chat.tree.setup(exchange).tools, exchange.receipt)

    async def reply(self, key: Key) -> Message:
        """Find a stored response's reply, without its history."""
        chat, exchange = await self._chats.find_response(key)
        return chat.tree.reply(exchange)

    async def delete_response(self, key: Key) -> None:
        """Delete a response, and the text that no other has in its history. The last one takes its chat along."""
        chat, _ = await self._chats.find_response(key)
        async with self.directory.hold(chat.key) as chat:
            tree = chat.tree
            if not (exchange := tree.exchanges.get(key.session_id)):
                return  # another request has just deleted it
            if has_others := any(each.receipt and each is not exchange for each in tree.exchanges.values()):
                ids = tree.additions_to(exchange)
                erases = len(ids) > 1 or not tree.is_repeated(exchange)
                await self._keep_only(chat, tree.cut_out(exchange, ids), erases)
            else:
                tree.update(exchange, receipt=None)  # so that no request goes on from it
        if not has_others and chat.key:
            with contextlib.suppress(ApiError):  # another request has just deleted it
                await self.directory.delete(chat.key)
