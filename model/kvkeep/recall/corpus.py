"""The text that recall searches: a stream's tokens, and the messages among them."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import Place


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
        """Return who sent the message at this position: a name, a role such as "User", or "" for plain text."""
        index = self.index_at(position)
        if index < 0 or position >= self.places[index].end:
            return ""
        return self.messages[index].name or self.messages[index].role.capitalize()
