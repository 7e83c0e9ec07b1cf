"""Comparing lists of messages quickly, to find the chat that a resent history belongs to."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.conversation.messages import Message


def comparable(message: Message) -> Message:
    """Clients often trim a reply before they send it back, so the space around one does not count."""
    return message._replace(content=message.content.strip()) if message.role == "assistant" else message


def fingerprints(messages: Sequence[Message]) -> Integers:
    """A 64-bit hash of each message. They are salted anew in each process, so they are never stored."""
    return np.fromiter(map(hash, map(comparable, messages)), np.int64, len(messages))


def common_start(one: Sequence[int] | Integers, other: Sequence[int] | Integers) -> int:
    """The length of the longest start that the two have in common."""
    length = min(len(one), len(other))
    differs = np.asarray(one[:length]) != np.asarray(other[:length])
    return int(differs.argmax()) if differs.any() else length


def search_key(messages: Sequence[Message]) -> str:
    """A short text under which a store files the chat that has these messages. Different chats seldom share one."""

    def digest(some: Sequence[Message]) -> str:
        return hashlib.sha256(json.dumps([comparable(each)[:2] for each in some]).encode()).hexdigest()[:24]

    return f"{digest(messages[-2:])}/{digest(messages[:2])}-{len(messages)}"


class History:
    """All the messages of a chat, as a client sends them with each request."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages, self.fingerprints = messages, fingerprints(messages)

    def up_to_last_reply(self) -> list[Message]:
        replies = (index for index in reversed(range(len(self.messages))) if self.messages[index].role == "assistant")
        return self.messages[: next(replies, -1) + 1]
