"""A copy of the stretch of a stream that a segment was made from. It shows whether the segment fits another stream."""

import zlib
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvkeep.recall.corpus import Corpus
from kvkeep.recall.passages import LOOK_BEHIND
from kvkeep.spans import common_start


@dataclass(frozen=True, eq=False)
class Excerpt:
    """A segment's tokens with those around it that its passages depend on, and the messages among them."""

    tokens: NDArray[np.uint32]
    behind: int  # how many of them come before the segment
    names: tuple[str, ...]  # of the messages. A chat template may leave names out of the tokens.
    content_starts: NDArray[np.int64]  # of the messages, as indexes into `tokens`. The first may be -1, for "earlier".

    @classmethod
    def of(cls, corpus: Corpus, start: int, stop: int) -> Self:
        """Copy what a segment depends on that begins at `start`, as far as the position `stop`."""
        origin = max(0, start - LOOK_BEHIND)
        tokens = np.frombuffer(corpus.tokens[origin:stop], np.uint32)
        messages = _messages_in(corpus, origin, origin + len(tokens))
        starts = np.array([max(-1, place.content_start - origin) for place in corpus.places[messages]], np.int64)
        return cls(tokens, start - origin, _names(corpus, messages), starts)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + 2 * self.content_starts.nbytes

    @property
    def size(self) -> int:
        """The number of its tokens from the segment's start on."""
        return len(self.tokens) - self.behind

    def checksum(self) -> int:
        messages = zlib.crc32(repr((self.behind, self.names)).encode() + self.content_starts.tobytes())
        return zlib.crc32(self.tokens.data, messages)

    def same_in(self, corpus: Corpus, start: int) -> int:
        """Return for how many tokens the corpus agrees with the excerpt, if the segment is put at `start`."""
        if self.behind != min(start, LOOK_BEHIND):
            return 0
        origin = start - self.behind
        same = common_start(self.tokens, np.frombuffer(corpus.tokens[origin : origin + len(self.tokens)], np.uint32))
        messages, count = _messages_in(corpus, origin, origin + same), int(self.content_starts.searchsorted(same))
        if _names(corpus, messages) != self.names[:count]:
            return 0
        if count and max(-1, corpus.places[messages.stop - 1].content_start - origin) != self.content_starts[count - 1]:
            return 0
        return max(0, same - self.behind)


def _messages_in(corpus: Corpus, start: int, stop: int) -> slice:
    """Return the messages whose content begins between two positions, and the last one before them."""
    return slice(max(0, corpus.index_at(start - 1)), corpus.index_at(stop - 1) + 1)


def _names(corpus: Corpus, messages: slice) -> tuple[str, ...]:
    return tuple(map(attrgetter("name"), corpus.messages[messages]))
