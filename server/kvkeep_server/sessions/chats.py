"""Keeps /v1 chats in memory, and loads others from the store.

A chat has one session, which holds its newest exchange. Its tree has the earlier exchanges and the other branches.
"""

import contextlib
import logging
from weakref import WeakKeyDictionary

from kvkeep.errors import InputError
from kvkeep.session.state import Change
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import Exchange
from kvkeep_server.residents.resident import Resident
from kvkeep_server.resources import Resources
from kvkeep_server.sessions import chat_ids
from kvkeep_server.sessions.directory import Directory
from kvkeep_server.store.base import Key, StoreError

MOST_CHATS = 1024  # whose logs stay in memory. `SessionLogs` bounds their size.
MOST_CANDIDATES = 4  # stored chats that are loaded to see whether one of them matches
logger = logging.getLogger("kvkeep")


class Chats:
    """The chats that were used most recently, whose logs stay in memory so that histories can be matched with them."""

    def __init__(self, resources: Resources, directory: Directory) -> None:
        self.resources, self.directory = resources, directory
        self._archive, self._memory = resources.archive, resources.memory
        self._chats = WeakKeyDictionary[Resident, None]()  # least recently used first. `Memory` keeps them alive.

    def of(self, owner: str) -> list[Resident]:
        """Return the owner's chats that are in memory, most recently used first."""
        return [chat for chat in self._chats if chat.is_remembered and chat.key and chat.key.owner == owner][::-1]

    async def load(self, owner: str, prefixes: list[str], but: Key | None = None) -> bool:
        """Load the stored chats whose key or digest begins with one of `prefixes`. Returns whether any were found."""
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

    def remember(self, resident: Resident) -> None:
        """Mark a chat as recently used, and drop the oldest chats from memory if there are too many."""
        self._chats.pop(resident, None)
        resident.is_remembered, self._chats[resident] = True, None
        count = 0
        for chat in reversed(list(self._chats)):
            count += chat.is_remembered
            if not chat.busy and (not chat.is_remembered or count > MOST_CHATS):
                del self._chats[chat]
                chat.is_remembered = False
                self._memory.settle(chat)

    async def look_up(self, key: Key) -> Resident | None:
        """Return the chat that an id belongs to, as it was after its last finished turn, or None if there is none."""
        if not (chat_key := chat_ids.chat_of(key)):
            return None
        if not (resident := await self.directory.running(chat_key)):
            async with self.directory.hold(chat_key) as resident:
                if resident.exists and resident.is_chat:
                    self.remember(resident)
        return resident if resident.exists and resident.is_chat else None

    async def find_response(self, key: Key, param: str = "response_id") -> tuple[Resident, Exchange]:
        chat = await self.look_up(key)
        if not chat or not (exchange := chat.tree.exchanges.get(key.session_id)) or not exchange.receipt:
            problem = f"there is no response {key.session_id!r:.80}; it was deleted, has expired, or was never stored"
            if param == "previous_response_id":  # at this code of OpenAI's, a client sends its whole history instead
                raise ApiError(400, "previous_response_not_found", problem, param)
            raise ApiError(404, "unknown_response", problem, param)
        return chat, exchange

    async def relatives(self, chat: Key) -> set[Key]:
        """Return the keys of the other chats in this chat's family (see `chat_ids`), in memory and in the store."""
        family, store = chat_ids.family_of(chat), self._archive.store
        ids = [each.key.session_id for each in self.of(chat.owner) if each.key]
        after = family
        while after.startswith(family) and (page := await self._archive.call(store.page, chat.owner, after, 16, True)):
            ids += [id for id, _ in page]
            after = ids[-1]
        return {Key(chat.owner, id) for id in ids if id.startswith(family)} - {chat}

    async def commit_exchanges(self, chat: Resident) -> None:
        state = chat.session.state
        await self._archive.commit(chat, state, Change(state.log.size, len(state.transcript)))
