"""The past of a /v1 chat, as a tree of exchanges.

An exchange is one request's history together with its reply. Its messages never change, so its id shows only what the
client with that id sent and received. A regenerate or an edit adds a branch. Each exchange stores only the messages
that its parent lacks, so the tree grows only with the new text.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pydantic import TypeAdapter

from kvkeep.chat.history import History, reply_digest
from kvkeep.chat.messages import Message, Setup, text_bytes
from kvkeep.chat.stamps import MovedStamps
from kvkeep.session.state import State
from kvkeep.spans import common_start
from kvkeep_server.store.base import ExchangeRow

EXCHANGE_BYTES, PIECE_BYTES = 1024, 128
LONGEST_COPY = 4096  # messages compared at a time, so that many short pieces cost no more than one long one


class Copied(NamedTuple):
    """A piece of an exchange that repeats its parent's messages from `start` to `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class Reworded:
    """A piece of an exchange that is its parent's first message with the middle replaced, as by a new time stamp."""

    same_start: int  # characters
    middle: str
    same_end: int


@dataclass(frozen=True)
class Added:
    message: Message


Piece = Copied | Reworded | Added


class Receipt(NamedTuple):
    """What /v1/responses stores, besides the messages, in order to return a response again."""

    request: str  # JSON: the request's fields that a response repeats
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    outcome: str = ""


class StoredResponse(NamedTuple):
    """An exchange that has a receipt, as /v1/responses gets it."""

    messages: list[Message]
    tools: str  # see `Setup`
    receipt: Receipt


@dataclass(frozen=True)
class Exchange:
    """One request's history with its reply, stored as the difference from its parent."""

    id: str
    # The id that the /sessions routes take. A request that names its parent by id keeps its parent's.
    session_id: str
    number: int  # its place in the order of the chat's exchanges
    digest: str  # of its last two messages, by which a later history finds it
    pieces: tuple[Piece, ...]
    parent: str | None = None
    setup: Setup | None = None  # None if it is its parent's
    is_proved: bool = False  # its request has shown that it came from the same user as its parent's
    is_common: bool = False  # another request, perhaps another user's, had the same question and the same reply
    receipt: Receipt | None = None

    @property
    def length(self) -> int:
        """The number of its messages."""
        return sum(piece.stop - piece.start if isinstance(piece, Copied) else 1 for piece in self.pieces)

    @cached_property
    def nbytes(self) -> int:
        """About the memory that it takes, with its entries in a tree."""
        texts = [*(self.setup or ()), self.receipt.request if self.receipt else ""]
        texts += [piece.middle for piece in self.pieces if isinstance(piece, Reworded)]
        added = sum(piece.message.nbytes for piece in self.pieces if isinstance(piece, Added))
        return EXCHANGE_BYTES + PIECE_BYTES * len(self.pieces) + added + sum(map(text_bytes, texts))


_CODEC = TypeAdapter(Exchange)


class Tree:
    """All the exchanges of one chat. Only the event loop uses it."""

    def __init__(self, exchanges: Iterable[Exchange] = ()) -> None:
        self.exchanges = {each.id: each for each in sorted(exchanges, key=lambda each: each.number)}
        self.by_digest = {each.digest: each.id for each in self.exchanges.values()}  # the newest that has each
        self.unsaved: set[str] = set()  # the ids of those that the store lacks, or has in an earlier form
        self._histories: dict[str, History] = {}  # of the newest exchange and its parent
        self._newest_bytes = self._parent_bytes = 0  # of those two. The newest has the messages of the chat's session.

    @classmethod
    def decode(cls, rows: Iterable[ExchangeRow]) -> "Tree":
        return cls(_CODEC.validate_json(row.data) for row in rows)

    def rows(self, ids: Iterable[str]) -> list[ExchangeRow]:
        return [ExchangeRow(id, (each := self.exchanges[id]).digest, _CODEC.dump_json(each)) for id in ids]

    @property
    def nbytes(self) -> int:
        """The most memory that it takes beside the chat's session. They often share their messages."""
        return self._parent_bytes + sum(each.nbytes for each in self.exchanges.values())

    @property
    def newest(self) -> Exchange | None:
        """The exchange whose messages the chat's session holds."""
        return next(reversed(self.exchanges.values()), None)

    def shown_by(self, session_id: str) -> Exchange | None:
        return next((each for each in reversed(self.exchanges.values()) if each.session_id == session_id), None)

    def ancestry(self, exchange: Exchange) -> Iterator[Exchange]:
        """Yield the exchange, its parent, and so on."""
        yield exchange
        while exchange.parent:
            yield (exchange := self.exchanges[exchange.parent])

    def history(self, exchange: Exchange) -> History:
        """Return the exchange's whole history, which ends with its reply."""
        if known := self._histories.get(exchange.id):
            return known
        messages: list[Message] = []
        for each in reversed(list(self.ancestry(exchange))):
            messages = _put_together(each.pieces, messages)
        return History.of(messages)

    def reply(self, exchange: Exchange) -> Message:
        last = exchange.pieces[-1]
        return last.message if isinstance(last, Added) else self.history(exchange).messages[-1]

    def setup(self, exchange: Exchange) -> Setup:
        return next((each.setup for each in self.ancestry(exchange) if each.setup), Setup())

    def add(
        self,
        id: str,
        session_id: str,
        state: State,
        parent: Exchange | None,
        moved: MovedStamps | None = None,
        **more: object,
    ) -> Exchange:
        """Add the exchange that has led to `state`, with its messages as they were sent. `more` has further fields."""
        history = state.transcript.as_history(state.trimmed)
        history = moved.as_sent(history) if moved else history
        earlier, newest = self.history(parent) if parent else History.of([]), self.newest
        more["setup"] = None if parent and self.setup(parent) == state.setup else state.setup
        digest, pieces = reply_digest(history.messages), tuple(_take_apart(history, earlier))
        number = newest.number + 1 if newest else 0
        exchange = Exchange(id, session_id, number, digest, pieces, parent.id if parent else None)
        self.by_digest[digest] = id
        self._parent_bytes = max(self._newest_bytes, self._parent_bytes * (parent is not newest)) if parent else 0
        self._newest_bytes = int(state.transcript.sizes.sum())
        self._histories = {id: history} | ({parent.id: earlier} if parent else {})
        return self.update(exchange, **more)

    def update(self, exchange: Exchange, **changes: object) -> Exchange:
        self.exchanges[exchange.id] = exchange = replace(exchange, **changes)  # type: ignore[arg-type]
        self.unsaved.add(exchange.id)
        return exchange

    def own_part(self, exchange: Exchange) -> set[str]:
        """Return the ids of the exchanges that belong to the same user as this exchange.

        They are all those joined to it by `is_proved` links. Earlier ancestors count too, up to the first that
        `is_common`: their text is all in this user's history, and nobody else is known to have sent it.
        """
        top = next(each for each in self.ancestry(exchange) if not each.is_proved or not each.parent)
        own = {top.id}
        for each in self.exchanges.values():
            if each.is_proved and each.parent in own:
                own.add(each.id)
        for each in list(self.ancestry(top))[1:]:
            if each.is_common:
                break
            own.add(each.id)
        return own

    def without(self, ids: set[str]) -> "Tree":
        """Return a new tree without these exchanges. An exchange that loses its parent stores its messages in full."""
        tree = Tree(each for each in self.exchanges.values() if each.id not in ids)
        for orphan in [each for each in tree.exchanges.values() if each.parent in ids]:
            pieces = tuple(map(Added, self.history(orphan).messages))
            tree.update(orphan, parent=None, is_proved=False, setup=self.setup(orphan), pieces=pieces)
        tree.unsaved = set(tree.exchanges)
        return tree

    def additions_to(self, exchange: Exchange) -> set[str]:
        """Return the ids of a response's exchange, and of the later ones that the /sessions routes have added to it."""
        ids = {exchange.id}
        for each in self.exchanges.values():
            if each.parent in ids and not each.receipt:
                ids.add(each.id)
        return ids

    def is_repeated(self, exchange: Exchange) -> bool:
        """Whether a response that follows this exchange has all of its messages and tools."""
        messages, setup = self.history(exchange).messages, self.setup(exchange)
        children = (each for each in self.exchanges.values() if each.parent == exchange.id and each.receipt)
        return any(
            self.setup(each) == setup and self.history(each).messages[: len(messages)] == messages for each in children
        )

    def cut_out(self, top: Exchange, ids: set[str]) -> "Tree":
        """Return a new tree without `ids`, which are `top` and some of its descendants. The rest keep their `own_part`.

        The first orphan of `top`'s user takes its place, and becomes the parent of that user's other orphans.
        """
        tree, heir = self.without(ids), None
        above = self.exchanges[top.parent] if top.parent else None
        for orphan in (each for each in self.exchanges.values() if each.parent in ids and each.id not in ids):
            parent, is_proved = above, False
            if orphan.is_proved:
                parent, is_proved, heir = heir or above, bool(heir) or top.is_proved, heir or orphan
            if parent:
                pieces = tuple(_take_apart(self.history(orphan), self.history(parent), is_exact=True))
                tree.update(tree.exchanges[orphan.id], parent=parent.id, is_proved=is_proved, pieces=pieces)
        return tree


def _take_apart(history: History, parent: History, is_exact: bool = False) -> Iterator[Piece]:
    """Yield the pieces of a history. With `is_exact`, a message is copied only if its spaces and thoughts match too."""
    own, theirs = history.fingerprints, parent.fingerprints
    first_places = dict(zip(theirs[::-1].tolist(), range(len(theirs) - 1, -1, -1), strict=True))
    at = following = 0
    while at < len(own):
        goes_on = following < len(theirs) and theirs[following] == own[at]
        start = following if goes_on else first_places.get(int(own[at]))
        # The reply is always stored, since it has call ids and reasoning of its own.
        length = 0 if start is None else common_start(theirs[start : start + LONGEST_COPY], own[at:-1])
        if start is not None and is_exact:
            length = next((n for n in range(length) if history.messages[at + n] != parent.messages[start + n]), length)
        if start is not None and length:
            yield Copied(start, following := start + length)
        else:
            reworded = _reworded(history.messages[0], parent.messages[0]) if at == 0 < len(theirs) else None
            yield reworded or Added(history.messages[at])
        at += length or 1


def _reworded(message: Message, earlier: Message) -> Reworded | None:
    if message._replace(content="") != earlier._replace(content=""):
        return None
    new, old = message.content, earlier.content
    start = len(os.path.commonprefix([new, old]))  # noqa: RUF071
    end = len(os.path.commonprefix([new[start:][::-1], old[start:][::-1]]))  # noqa: RUF071
    return Reworded(start, new[start : len(new) - end], end)


def _put_together(pieces: Sequence[Piece], parent: list[Message]) -> list[Message]:
    messages: list[Message] = []
    for piece in pieces:
        if isinstance(piece, Copied):
            messages += parent[piece.start : piece.stop]
        elif isinstance(piece, Added):
            messages.append(piece.message)
        else:
            old = parent[0].content
            content = old[: piece.same_start] + piece.middle + old[len(old) - piece.same_end :]
            messages.append(parent[0]._replace(content=content))
    return messages
