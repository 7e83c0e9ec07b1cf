"""Moves a system message's changing stamps, such as the time, to a note near the end of the history.

All K/V depends on the system message, so a stamp there has the whole chat read again. In a note it costs only itself
and the last exchange. The model gets the request's own stamps, and never an earlier request's.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvkeep.chat.history import History, fingerprints
from kvkeep.chat.messages import Message, opening_length
from kvkeep.chat.rendering.renderer import EARLIER_MESSAGES

BREAK = re.compile(r"(\n|(?<=[.!?]) )")  # between sentences
# A time of day, or a long id. A date alone changes too seldom to be worth a note in every turn.
CLOCK = re.compile(r"\d:\d\d|\b(?=[a-f]{0,7}\d)[0-9a-f]{8}")
DIGIT, WORD = re.compile(r"\d"), re.compile(r"\w+(?:[.,]\d+)*")
MOST_STAMPS, STAMP_CHARACTERS = 4, 200
OPENING_CHARACTERS = 1 << 18  # longer system messages are not searched, since that would hold up other requests


@dataclass(frozen=True)
class MovedStamps:
    """A record of how `move_stamps` rearranged a history, so that the client can be shown the history as it sent it."""

    opening: Sequence[Message]  # the system messages, with their stamps
    note_at: int  # the note's index

    def as_sent(self, history: History) -> History:
        """Return the history with the stamps put back and the note removed. It may have gained its reply meanwhile."""
        start, at, hashes = len(self.opening), self.note_at, history.fingerprints
        messages = [*self.opening, *history.messages[start:at], *history.messages[at + 1 :]]
        return History(messages, np.concatenate((fingerprints(self.opening), hashes[start:at], hashes[at + 1 :])))

    def sent_indexes(self, indexes: Sequence[int]) -> list[int]:
        return [index - (index > self.note_at) for index in indexes if index != self.note_at]


def move_stamps(history: History, known: Sequence[Message], changed_before: bool) -> tuple[History, MovedStamps] | None:
    """Return the history with its stamps moved to a note, and a record of that, or None if none are to be moved.

    They are moved if its system messages differ only in stamps from those in `known`, the chat's messages. A sentence
    with a clock or an id is a stamp as soon as it changes. A sentence with any other number may have been edited by
    hand, so it is a stamp only if the last request changed the system messages too (`changed_before`), or if it has
    been moved before.
    """
    count = opening_length(history.messages)
    opening, known_opening = history.messages[:count], known[: opening_length(known)]
    is_searched = sum(len(each.content) for each in (*opening, *known_opening)) <= 2 * OPENING_CHARACTERS
    if opening == known_opening or len(known_opening) != count or count == len(history.messages) or not is_searched:
        return None
    notes = [each for each in known[max(count, len(known) - EARLIER_MESSAGES) :] if each.role == "system"]
    changing = [*notes[-2:], *(known_opening if changed_before else ())]  # the client may have a note of its own
    sentences = (sentence for each in changing for sentence in BREAK.split(each.content[:OPENING_CHARACTERS]))
    patterns = {_pattern(sentence) for sentence in sentences if DIGIT.search(sentence)}
    plain, stamps = _without_stamps(opening, known_opening, patterns)
    if not 0 < len(stamps) <= MOST_STAMPS or plain != _without_stamps(known_opening, opening, patterns)[0]:
        return None
    at, note, hashes = _note_place(history.messages), [Message("system", "\n".join(stamps))], history.fingerprints
    messages = [*plain, *history.messages[count:at], *note, *history.messages[at:]]
    hashes = np.concatenate((fingerprints(plain), hashes[count:at], fingerprints(note), hashes[at:]))
    return (History(messages, hashes, is_named=history.is_named), MovedStamps(opening, at)) if at > count else None


def _note_place(messages: Sequence[Message]) -> int:
    """The index of the newest question, or of the call whose results end the history.

    A small model would answer the note, if that came last.
    """
    at, has_results = len(messages), False
    while at and messages[at - 1].role == "assistant":  # a reply that is to be continued
        at -= 1
    while at and messages[at - 1].role != "assistant":
        at, has_results = at - 1, has_results or messages[at - 1].role == "tool"
    has_call = has_results and at and messages[at - 1].calls
    return at - 1 if has_call else at


def _without_stamps(
    messages: Sequence[Message], others: Sequence[Message], patterns: set[str]
) -> tuple[list[Message], list[str]]:
    """Remove from `messages` the stamps that `others` lack. Returns the remaining messages, and those stamps."""
    plain, stamps = list[Message](), list[str]()
    for message, other in zip(messages, others, strict=True):
        shared, kept = set(BREAK.split(other.content)), list[str]()
        for sentence in BREAK.split(message.content):
            is_stamp = sentence not in shared and _may_be_stamp(sentence, patterns)
            (stamps if is_stamp else kept).append(sentence)
        plain.append(message._replace(content="".join(kept)))
    return plain, stamps


def _may_be_stamp(sentence: str, patterns: set[str]) -> bool:
    if len(sentence) > STAMP_CHARACTERS:
        return False
    pattern = _pattern(sentence)
    return bool(CLOCK.search(sentence)) or (pattern != sentence and pattern in patterns)


def _pattern(sentence: str) -> str:
    """Return the sentence with a `#` in place of each word that has a digit."""
    return WORD.sub(lambda word: "#" if DIGIT.search(word[0]) else word[0], sentence)
