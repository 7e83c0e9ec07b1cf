"""The text that recall searches: a stream's tokens, and the messages among them."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import Place

WRITTEN_NAME = re.compile(r"([A-Z][\w-]{1,20}(?: [A-Z][\w-]{1,20})?): ")


@dataclass(frozen=True)
class Corpus:
    """The text to search."""

    tokens: "array[int]"
    messages: Sequence[Message] = ()  # the last may reach past the tokens' end
    places: Sequence[Place] = ()

    def index_at(self, position: int) -> int:
        """Return the index of the last message whose content begins at or before the position, or else -1."""
        return bisect_right(self.places, position, key=lambda place: place.content_start) - 1

    def speaker_at(self, position: int) -> str:
        """Return who wrote the text at this position: a name, a role such as "User", or "" for plain text."""
        index = self.index_at(position)
        if index < 0 or position >= self.places[index].end:
            return ""
        return name_of(self.messages[index]) or self.messages[index].role.capitalize()


def name_of(message: Message) -> str:
    """Return the speaker's name: the message's `name`, or else a leading `Name: ` in its text, or else nothing."""
    written = WRITTEN_NAME.match(message.content) if message.role in ("user", "assistant") else None
    return message.name or (written[1] if written else "")
