"""Decides which chat a resent history belongs to, and which chat can lend it tokens or K/V.

Many users may share one API key, and a request without a name cannot prove whose it is. So a history is linked to an
earlier exchange only as firmly as the evidence allows. The link decides what is stored and deleted together. It never
decides what an id shows.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.chat.history import History, reply_digest
from kvkeep.chat.messages import Message, opening_length
from kvkeep.session.state import State
from kvkeep.spans import common_start
from kvkeep_server.residents.exchanges import Exchange
from kvkeep_server.residents.resident import Resident

RECENT_REPLIES = 8  # of a history, which are looked for among the exchanges
SAMPLES = 16  # the messages that are looked up in each chat, to estimate how much of a history it has
REMINDED_CHATS = 8  # whose last reply a history has, and which are tried for a reminder that it has dropped
FEW = 4  # if the best chat lacks at most this many messages, no other is looked for to copy tokens from
# Two users may well have had one short exchange in common, such as a greeting. These are taken to be no coincidence:
PROVING_EXCHANGES = 2  # if the history has all that came before them, too
PROVING_CHARACTERS = 200  # of the user's own, which count as one exchange more
PROVING_EXCHANGES_ALONE = 3  # if the history has lost or changed some of what came before


class Link(NamedTuple):
    """A match between a history and a chat: the chat's last exchange that the history contains."""

    chat: Resident
    parent: Exchange | None  # None for a chat that has a name
    is_proved: bool  # the history is from that exchange's user. Otherwise it may be from anyone who began alike.


def recent_digests(history: History) -> list[str]:
    """Return the digests of the history's last exchanges, newest first."""
    return [reply_digest(history.messages[max(0, index - 1) : index + 1]) for index in _recent_replies(history)]


def _recent_replies(history: History) -> list[int]:
    """Return the indexes of the history's last replies, newest first."""
    recent = reversed(range(max(0, len(history.messages) - 64 * RECENT_REPLIES), len(history.messages)))
    return list(islice((index for index in recent if history.messages[index].role == "assistant"), RECENT_REPLIES))


def find_link(chats: Sequence[Resident], history: History, digests: Sequence[str]) -> Link | None:
    """Link the history to a chat that it is proved to belong to, or else to one that it only adds to.

    `chats` are in order of use, newest first, and `digests` are the history's `recent_digests`.
    """
    for digest in digests:
        if not (having := [chat for chat in chats if digest in chat.tree.by_digest]):
            continue
        links = [Link(chat, chat.tree.exchanges[chat.tree.by_digest[digest]], True) for chat in having]
        if proved := next((link for link in links if _is_proved(link, history, digests)), None):
            return proved
        # If another chat has more of the history, a new chat that borrows from that one has less to read.
        shared = [common_start(_messages_of(chat), history.fingerprints) for chat in having]
        nearest = (link for link, count in zip(links, shared, strict=True) if count == max(shared))
        free = (link for link in nearest if link.parent is link.chat.tree.newest and not link.chat.busy)
        return next((link._replace(is_proved=False) for link in free if _may_go_on(link, history)), None)
    return None


def find_reminded(chats: Sequence[Resident], history: History) -> Link | None:
    """Link a history whose client appends a reminder to each request, and removes it from the earlier messages.

    None of the history's digests then matches an exchange. So the chat is found by its last reply, and `find_link`
    judges the history with that chat's reminder put back.
    """
    replies = {int(history.fingerprints[index]): index for index in reversed(_recent_replies(history)) if index}
    ending_alike = (chat for chat in chats if len(_messages_of(chat)) > 1 and int(_messages_of(chat)[-1]) in replies)
    for chat in islice(ending_alike, REMINDED_CHATS):
        if not (newest := chat.tree.newest) or newest.length < 2:
            continue
        at, answered = replies[int(_messages_of(chat)[-1])], chat.tree.history(newest).messages[-2]
        if not (restored := _with_reminder(history, at, answered)):
            continue
        if link := find_link([chat], *restored):
            return link
        # Such a client may send its files as the user's messages, and they change.
        is_newest = newest.digest in restored[1] and not newest.is_common and not chat.busy
        if (
            is_newest
            and answered.role == "user"
            and "assistant" not in _roles_missing(chat.tree.history(newest), history)
        ):
            return Link(chat, newest, is_proved=False)
    return None


def _with_reminder(history: History, at: int, answered: Message) -> tuple[History, list[str]] | None:
    """Return the history and its digests with the reminder restored before the reply at index `at`, or else None.

    `answered` is the message that the reply answered, as the chat has it. The reminder is either a system message, or a
    suffix of that question, with which a later question must now end.
    """
    messages = history.messages
    if answered.role == "system":
        return history, [reply_digest([answered, messages[at]])]
    question = messages[at - 1].content.rstrip()
    reminder = answered.content.removeprefix(question)
    has_moved = any(each.role == "user" and each.content.endswith(reminder) for each in messages[at:])
    if not (messages[at - 1].role == "user" and reminder.strip() and reminder != answered.content and has_moved):
        return None

    def reminded(index: int) -> Message:
        return messages[index]._replace(content=messages[index].content.rstrip() + reminder)

    digests = [reply_digest([reminded(index - 1), messages[index]]) for index in _recent_replies(history) if index]
    return history.with_message(at - 1, reminded(at - 1)), digests


def _is_proved(link: Link, history: History, digests: Sequence[str]) -> bool:
    assert link.parent
    tree, parent = link.chat.tree, link.parent
    if parent.is_common:
        return False
    if not _has_all_of(link, history):
        own = Counter(each.digest for each in islice(tree.ancestry(parent), 2 * RECENT_REPLIES) if not each.is_common)
        return (own & Counter(digests)).total() >= PROVING_EXCHANGES_ALONE
    if parent.is_proved or parent.parent:
        return True
    own_text = sum(len(each.content) for each in tree.history(parent).messages if each.role == "user")
    is_regenerate = np.array_equal(_messages_of(link.chat)[:-1], history.fingerprints) and parent is not tree.newest
    return 1 + (own_text >= PROVING_CHARACTERS) + is_regenerate >= PROVING_EXCHANGES


def _may_go_on(link: Link, history: History) -> bool:
    """Whether the history only appends to the chat. Its system messages may differ, unless the exchange is common."""
    assert link.parent
    theirs = _messages_of(link.chat)
    only_adds = common_start(theirs, history.fingerprints) == len(theirs)
    return only_adds or (not link.parent.is_common and _has_all_of(link, history))


def _has_all_of(link: Link, history: History) -> bool:
    """Whether the history has every message of the exchange's, apart from system messages."""
    assert link.parent
    earlier = link.chat.tree.history(link.parent)
    theirs, own = (each.fingerprints[opening_length(each.messages) :] for each in (earlier, history))
    if common_start(theirs, own) == len(theirs):
        return True
    return theirs[0] == own[0] and _roles_missing(earlier, history) <= {"system"}


def _roles_missing(earlier: History, history: History) -> set[str]:
    """Return the roles of the messages that `earlier` has and `history` lacks."""
    missing = np.flatnonzero(~np.isin(earlier.fingerprints, history.fingerprints)).tolist()
    return {earlier.messages[index].role for index in missing}


def find_named(chats: Sequence[Resident], history: History, name: str) -> Link | None:
    """Return a link to the chat that has this name, if it shares a recent exchange with the history.

    A client may send its chat's name with a side request too, such as one for a title. That request gets no link, and
    so does not change the chat.
    """
    named = (chat for chat in chats if chat.name == name)
    own = max(named, key=lambda chat: count_recent_in(chat, history), default=None)
    if not own or count_recent_in(own, history) <= 1:
        return None
    return Link(own, None, True) if _count_in(history.fingerprints, _messages_of(own)[-SAMPLES:]) > 1 else None


def find_lender(chats: Sequence[Resident], history: History, keeps_policy: Callable[[State], bool]) -> Resident | None:
    """Return the chat that is most like the history. A new chat starts from its checkpoint, or copies its tokens."""

    def fit(chat: Resident) -> tuple[int, bool]:
        shared, checkpoint = common_start(_messages_of(chat), history.fingerprints), chat.session.snapshots[1]
        transcript = chat.session.state.transcript
        parting = transcript.places[shared].start if shared < len(transcript) else transcript.end
        return shared, checkpoint is not None and (checkpoint.position <= parting or checkpoint.can_cut_back)

    alike = (chat for chat in chats if history.fingerprints[0] in _messages_of(chat)[:1])
    best = next((chat for chat in sorted(alike, key=fit, reverse=True) if keeps_policy(chat.session.state)), None)
    if best and len(history.messages) - fit(best)[0] <= FEW:
        return best
    samples = history.fingerprints[:: max(1, len(history.fingerprints) // SAMPLES)]
    most = max(chats, key=lambda chat: _count_in(_messages_of(chat), samples), default=None)
    enough = (_count_in(_messages_of(best), samples) if best else 0) + 2
    return most if most and _count_in(_messages_of(most), samples) >= enough else best


def count_recent_in(chat: Resident, history: History) -> int:
    """Return how many of the history's last SAMPLES messages the chat has, not counting system messages."""
    recent = range(max(0, len(history.messages) - SAMPLES), len(history.messages))
    spoken = [index for index in recent if history.messages[index].role != "system"]
    return _count_in(_messages_of(chat), history.fingerprints[spoken])


def _count_in(many: Integers, few: Integers) -> int:
    return int((many == few[:, None]).any(1).sum())


def _messages_of(chat: Resident) -> Integers:
    return chat.session.state.transcript.fingerprints
