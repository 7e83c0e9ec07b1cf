"""Which of an owner's chats a resent history belongs to, or is most like."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.conversation.history import History
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.trimming import put_back_trimmed
from kvkeep.engine.prefix import common_start
from kvkeep_server.sessions.record import Record

SAMPLES = 16  # the messages that are looked up in each chat, to estimate how much of a history it has
FEW = 4  # if the best chat lacks at most this many messages, no other is looked for to copy tokens from


class Match(NamedTuple):
    chat: Record
    state: ConversationState  # the chat's, when it was matched
    history: History  # with the messages that it has trimmed from this chat's start, if it has
    shared: int  # the messages that both then begin with
    continues: bool  # the history only adds to the chat, or asks to go on with its last reply
    has_checkpoint: bool  # from before the point where they part
    is_named_chat: bool = False  # the request names this chat, so any difference is its client's own edit

    @property
    def rank(self) -> tuple[int, bool, bool, bool]:
        """A larger value is a better fit."""
        trimmed = len(self.history.trimmed)
        return self.shared - trimmed, self.continues, not trimmed, self.has_checkpoint


def match(chat: Record, history: History, name: str | None) -> Match:
    """A request may take over a chat, or its trimmed messages, only if both have the same name or neither has one."""
    state, checkpoint = chat.conversation.state, chat.session.checkpoint
    transcript, sent = state.transcript, history
    shared = common_start(transcript.fingerprints, history.fingerprints)
    if shared < len(transcript) and chat.name == name:
        whole = put_back_trimmed(state, history)
        longer = common_start(transcript.fingerprints, whole.fingerprints) if whole else 0
        if whole and (longer - len(whole.trimmed) > shared or shared <= whole.trimmed.start):
            history, shared = whole, longer
    parting = transcript.places[shared].start if shared < len(transcript) else transcript.end
    continues = bool(transcript) and chat.name == name and transcript.through_last_reply(shared) == len(transcript)
    has_checkpoint = checkpoint is not None and checkpoint.position <= parting
    is_named_chat = (
        bool(name)
        and chat.name == name
        and _count_in(sent.fingerprints, transcript.fingerprints[-SAMPLES:]) > 1
        and recent_in_common(chat, sent) > 1
    )
    return Match(chat, state, history, shared, continues, has_checkpoint, is_named_chat)


def best_match(
    chats: Sequence[Record], history: History, name: str | None, keeps_policy: Callable[[Record], bool]
) -> Match | None:
    """`chats` are in order of use, newest first, and of equal fits the newest wins."""
    named = (chat for chat in chats if name and chat.name == name)
    own = max(named, key=lambda chat: recent_in_common(chat, history), default=None)
    if own and recent_in_common(own, history) > 1:
        return match(own, history, name)
    found = [match(chat, history, name) for chat in chats if _may_match(chat, history)]
    found = [each._replace(continues=each.continues and not each.chat.busy) for each in found if each.shared]
    if _is_in_doubt(found):
        found = [each for each in found if not each.history.trimmed]
    best = max((each for each in found if keeps_policy(each.chat)), key=lambda each: each.rank, default=None)
    if best and len(best.history.messages) - best.shared <= FEW:
        return best
    samples = history.fingerprints[:: max(1, len(history.fingerprints) // SAMPLES)]
    # The most alike chat lends its tokens, so that a long history is not tokenised again.
    alike = max(chats, key=lambda chat: _count_in(_messages_of(chat), samples), default=None)
    if (
        alike
        and _count_in(_messages_of(alike), samples) > (_count_in(_messages_of(best.chat), samples) if best else 0) + 1
    ):
        return _as_lender(alike, history)
    return best


def _may_match(chat: Record, history: History) -> bool:
    """A quick test. A chat with no system message may have lost its first message, and so is known by its end."""
    theirs = chat.conversation.state.transcript.fingerprints
    if not len(theirs) or theirs[0] == history.fingerprints[0]:
        return bool(len(theirs))
    return history.messages[0].role != "system" and _count_in(theirs[-2 * FEW :], history.fingerprints[-2 * FEW :]) > 0


def _as_lender(chat: Record, history: History) -> Match:
    return Match(chat, chat.conversation.state, history, shared=0, continues=False, has_checkpoint=False)


def recent_in_common(chat: Record, history: History) -> int:
    """How many of the history's last messages the chat has.

    A client may give its chat's name to a side request too, as for a title. Unless that shares a recent
    exchange with the chat, it leaves the chat alone.
    """
    recent = range(max(0, len(history.messages) - SAMPLES), len(history.messages))
    spoken = [index for index in recent if history.messages[index].role != "system"]
    return _count_in(_messages_of(chat), history.fingerprints[spoken])


def _count_in(many: Integers, few: Integers) -> int:
    return int((many == few[:, None]).any(1).sum())


def _messages_of(chat: Record) -> Integers:
    return chat.conversation.state.transcript.fingerprints


def _is_in_doubt(found: Sequence[Match]) -> bool:
    """Whether a history that fits a chat once that is trimmed could as well be another chat's.

    That is so if another begins as the history does, or fits as well and has lost other messages.
    """
    best = max((each for each in found if each.history.trimmed), key=lambda each: each.rank, default=None)
    if best is None:
        return False
    replied = min(best.rank[0], len(best.history.up_to_last_reply()) - len(best.history.trimmed))
    return any(
        each.rank[0] >= replied and not np.array_equal(each.history.fingerprints, best.history.fingerprints)
        if each.history.trimmed
        else each.shared > best.history.trimmed.start
        for each in found
    )
