"""A session's messages, and where each lies in its stream."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.chat.history import History, fingerprints
from kvkeep.chat.messages import Message
from kvkeep.spans import Position, Span
from kvkeep.text.tokenizer import Tokenizer

MessageState = Literal["kept", "partly", "evicted"]
PLACE_BYTES = 224  # a place with its integers, and the entries in a transcript's lists and arrays


class Place(NamedTuple):
    """A message's positions. The template's tokens that close it come after `end`."""

    start: Position  # of its header
    content_start: Position
    end: Position
    is_clean: bool = True  # the stream can be cut at `end`: the message ends there, and at a token's end

    @property
    def content(self) -> range:
        return range(self.content_start, self.end)

    def shifted(self, by: int) -> "Place":
        return Place(self.start + by, self.content_start + by, self.end + by, self.is_clean)


@dataclass(frozen=True)
class Transcript:
    """A session's messages with their places. It is never changed in place."""

    messages: list[Message] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    fingerprints: Integers = field(default_factory=lambda: fingerprints([]))
    sizes: Integers = field(default_factory=lambda: np.zeros(0, np.int64))  # each message's `nbytes`

    def __len__(self) -> int:
        return len(self.messages)

    @property
    def nbytes(self) -> int:
        """About the memory that it takes."""
        return int(self.sizes.sum()) + PLACE_BYTES * len(self)

    @property
    def end(self) -> int:
        return self.places[-1].end if self.places else 0

    def first(self, count: int) -> "Transcript":
        return Transcript(self.messages[:count], self.places[:count], self.fingerprints[:count], self.sizes[:count])

    def extended(self, messages: Sequence[Message], places: Sequence[Place]) -> "Transcript":
        hashes = np.concatenate((self.fingerprints, fingerprints(messages)))
        sizes = np.concatenate((self.sizes, np.array([message.nbytes for message in messages], np.int64)))
        return Transcript([*self.messages, *messages], [*self.places, *places], hashes, sizes)

    def up_to(self, tokens: Sequence[int], tokenizer: Tokenizer) -> "Transcript":
        """Return the transcript of a stream that was cut back to `tokens`.

        A message that spans the cut is shortened.
        """
        whole = bisect_right(self.places, len(tokens), key=lambda place: place.end)
        if whole == len(self) or (place := self.places[whole]).content_start >= len(tokens):
            return self.first(whole)
        content = tokenizer.decode(tokens[place.content_start :])
        message = self.messages[whole]._replace(content=content, name="", calls=())  # the tokens have those
        return self.first(whole).extended([message], [place._replace(end=len(tokens), is_clean=True)])

    def as_history(self, trimmed: range = range(0)) -> History:
        """Return the messages as the history that a client would send after dropping the `trimmed` ones."""
        return History(self.messages, self.fingerprints, trimmed).as_sent()

    def within(self, span: Span) -> range:
        """Return the indexes of the messages that lie wholly in the span."""
        first = bisect_left(self.places, span[0], key=lambda place: place.start)
        return range(first, bisect_right(self.places, span[1], key=lambda place: place.end))

    def through_last_reply(self, count: int, fewest: int = 0) -> int:
        """Reduce `count` until the first `count` messages end in a reply at which the stream can be cut, and return it.

        The count is not reduced below `fewest`.
        """
        while count > fewest and not (self.messages[count - 1].role == "assistant" and self.places[count - 1].is_clean):
            count -= 1
        return count


def state_of(place: Place, held: Sequence[Span]) -> MessageState:
    """Return whether a message is kept, partly kept or evicted.

    `held` are the spans that the cache holds or has yet to read.
    """
    inside = sum(max(0, min(end, place.end) - max(start, place.start)) for start, end in held)
    return "kept" if inside == place.end - place.start else "partly" if inside else "evicted"
