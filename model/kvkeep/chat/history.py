"""A chat's history, which a client resends with each request, and the hashes by which it is compared quickly."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.chat.messages import Call, Message

MOST_VALUES = 1 << 17  # arguments with more are compared as they are, since parsing them would hold the GIL for long
_READER = json.JSONDecoder(parse_float=lambda text: int(value) if (value := float(text)).is_integer() else value)
_WRITER = json.JSONEncoder(sort_keys=True)


def fingerprints(messages: Sequence[Message]) -> Integers:
    """Return a 64-bit hash of each message. The hashes are salted per process, so they must never be stored."""
    return np.fromiter(map(hash, _comparable(messages)), np.int64, len(messages))


def _comparable(messages: Sequence[Message]) -> list[tuple[object, ...]]:
    """Return the parts of each message that are compared.

    A reply's reasoning and outer whitespace are left out, since clients often drop them.
    """
    return [
        (each[0], each[1].strip(), each[2], each[3], each[4] and _comparable_calls(each[4]))
        if each[0] == "assistant"
        else each
        for each in messages
    ]


def _comparable_calls(calls: Sequence[Call]) -> str:
    """Return the calls as canonical text, for comparison.

    Clients send arguments back with different spacing, escapes, number formats and key order.
    """

    def written_one_way(arguments: str) -> str:
        if len(arguments) > MOST_VALUES and sum(map(arguments.count, ",[{")) > MOST_VALUES:
            return arguments
        try:
            return _WRITER.encode(_READER.decode(arguments))
        except (ValueError, RecursionError):
            return arguments

    return "\n".join(f"{call.name} {written_one_way(call.arguments)}" for call in calls)


def reply_digest(messages: Sequence[Message]) -> str:
    """Return a hash of the last two messages: a reply and what it answers. It is the same in every process."""
    texts = [[*each[:2], *filter(None, each[4:5])] for each in _comparable(messages[-2:])]  # role, content and calls
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class History:
    """All the messages of a chat, as a client sends them with each request."""

    messages: list[Message]
    fingerprints: Integers
    # The indexes of messages that the client has trimmed from the start, and that were put back from its session.
    # The model never reads them or attends to them. It may recall them only if the client has named its chat.
    trimmed: range = range(0)
    is_named: bool = False

    @classmethod
    def of(cls, messages: list[Message], is_named: bool = False) -> "History":
        return cls(messages, fingerprints(messages), is_named=is_named)

    def extended(self, messages: Sequence[Message]) -> "History":
        return History([*self.messages, *messages], np.concatenate((self.fingerprints, fingerprints(messages))))

    def with_message(self, at: int, message: Message) -> "History":
        """Return a copy that has this message in place of the one at that index."""
        messages, hashes = self.messages.copy(), self.fingerprints.copy()
        messages[at], hashes[at] = message, fingerprints([message])[0]
        return History(messages, hashes, self.trimmed, self.is_named)

    def with_trimmed(self, at: int, messages: list[Message], hashes: Integers) -> "History":
        whole = np.concatenate((self.fingerprints[:at], hashes, self.fingerprints[at:]))
        trimmed = range(at, at + len(messages))
        return History(self.messages[:at] + messages + self.messages[at:], whole, trimmed, self.is_named)

    def as_sent(self) -> "History":
        start, stop = self.trimmed.start, self.trimmed.stop
        hashes = np.concatenate((self.fingerprints[:start], self.fingerprints[stop:]))
        return History(self.messages[:start] + self.messages[stop:], hashes, is_named=self.is_named)
