"""Describes sessions, one at a time or by the page, without waiting for their turns or loading their logs."""

from pydantic import BaseModel, Field

from kvkeep.session.results import CacheReply, LastTurn
from kvkeep.session.saving.records import encode_summary, read_summary
from kvkeep_server.residents.resident import Resident
from kvkeep_server.sessions.by_id import SessionsById
from kvkeep_server.sessions.chat_ids import chat_of
from kvkeep_server.sessions.chats import Chats
from kvkeep_server.sessions.directory import unknown_session
from kvkeep_server.store.base import Key, Version


class SessionReply(BaseModel):
    session_id: str
    cache: CacheReply
    kept: list[tuple[int, int]] = Field(description="The [start, end) ranges that all heads hold.")
    last_turn: LastTurn | None
    busy: bool = Field(description="A turn is running on this server. The other fields are from before it.")


class ListedSession(SessionReply):
    created: float = Field(description="In seconds since 1970.")
    updated: float = Field(description="The time of its last turn.")
    chat: bool = Field(description="A /v1 route made it.")
    stored: bool = Field(description="It is in the store, and so survives a restart.")


class SessionPage(BaseModel):
    sessions: list[ListedSession]
    next: str | None = Field(description="The `after` of the next page, if there is one.")


class Listing:
    """Describes a stored session from its summary, and any other from memory."""

    def __init__(self, chats: Chats, by_id: SessionsById) -> None:
        self._chats, self._by_id, self._named = chats, by_id, chats.resources.memory.named
        self._toolkit, self._archive = chats.resources.toolkit, chats.resources.archive

    async def page(self, owner: str, after: str, limit: int, with_chats: bool) -> SessionPage:
        found = dict[str, Version | Resident]()
        if with_chats:
            found |= {each.key.session_id: each for each in self._chats.of(owner) if each.key and not each.version}
        for kind in {False, with_chats}:
            found.update(await self._archive.call(self._archive.store.page, owner, after, limit + 1, kind))
        names = sorted(name for name in found if name > after)
        page = [self._listed(Key(owner, name), found[name]) for name in names[:limit]]
        return SessionPage(sessions=page, next=page[-1].session_id if len(names) > limit else None)

    async def describe(self, key: Key) -> SessionReply:
        if isinstance(found := await self._by_id.resolve(key), Resident):
            return self._reply(key, found)
        running, resident = await self._chats.directory.running(found), self._named.get(found)
        if resident and resident.is_remembered and (resident.has_unsaved_turns or not resident.version):
            return self._reply(key, resident)
        if version := await self._archive.call(self._archive.store.version, found):
            return self._reply(key, version)
        if running and running.session.running:
            return self._reply(key, running)
        raise unknown_session(key)

    def _reply(self, key: Key, source: Version | Resident) -> SessionReply:
        resident = self._named.get(key) or self._named.get(chat_of(key) or key)
        text = source.summary if isinstance(source, Version) else encode_summary(self._toolkit, source.session.state)
        summary = read_summary(text)
        if summary.state:
            cache, kept = CacheReply.of(summary.state), summary.state.kept
        else:  # its first turn is running, or it was rewound to its start
            turn = resident.session.running if resident else None
            policy = turn.plan.policy if turn else self._toolkit.resolved_default
            cache, kept = CacheReply(policy=policy.spec(), position=0, entries=0, evicted=0, bytes=0), []
        busy = resident is not None and resident.holder is not None
        return SessionReply(session_id=key.session_id, cache=cache, kept=kept, last_turn=summary.last_turn, busy=busy)

    def _listed(self, key: Key, source: Version | Resident) -> ListedSession:
        chat_key = source.chat_key if isinstance(source, Version) else source.chat_key(source.session.state)
        if chat_key and chat_key.startswith("="):
            key = key._replace(session_id=chat_key.rpartition("=")[2])
        return ListedSession(
            **dict(self._reply(key, source)),
            created=round(source.created, 3),
            updated=round(source.updated, 3),
            chat=chat_key is not None,
            stored=isinstance(source, Version),
        )
