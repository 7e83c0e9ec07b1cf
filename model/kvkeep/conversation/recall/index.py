"""The index of one stream's passages. It is never changed: following the stream gives a new one with shared chunks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers
from kvkeep.conversation.recall.chunk import Chunk
from kvkeep.conversation.recall.passages import cut, settled_before
from kvkeep.conversation.recall.source import Source
from kvkeep.spans import Span
from kvkeep.text.vocabulary import Vocabulary

CHUNK_PASSAGES = 512  # in every chunk but the last


@dataclass(frozen=True, eq=False)
class Index:
    chunks: tuple[Chunk, ...] = ()

    def __len__(self) -> int:
        return (len(self.chunks) - 1) * CHUNK_PASSAGES + len(self.chunks[-1]) if self.chunks else 0

    @cached_property
    def nbytes(self) -> int:
        return sum(chunk.nbytes for chunk in self.chunks)

    def column(self, name: str) -> NDArray[Any]:
        """One of a chunk's arrays, for all passages."""
        return np.concatenate([getattr(chunk, name) for chunk in self.chunks])

    def span(self, passage: int) -> Span:
        start, stop = self.chunks[passage // CHUNK_PASSAGES].spans[passage % CHUNK_PASSAGES].tolist()
        return start, stop

    def passages_in(self, span: Span) -> range:
        """The passages that have any of the span's tokens."""
        if span[0] >= span[1] or not self.chunks:
            return range(0)
        every = range(len(self))
        first = bisect_right(every, span[0], key=lambda passage: self.span(passage)[1])
        return range(first, bisect_left(every, span[1], key=lambda passage: self.span(passage)[0]))

    def hits(self, keys: Sequence[int]) -> list[Integers]:
        """For each key, the passages that have it."""
        wanted, which, passages = np.array(keys, np.uint32), [], []
        for number, chunk in enumerate(self.chunks):
            firsts = chunk.keys.searchsorted(wanted)
            counts = chunk.keys.searchsorted(wanted, "right") - firsts
            which.append(own := np.arange(len(keys), dtype=np.uint16).repeat(counts))
            rows = np.arange(len(own)) + (firsts - counts.cumsum() + counts).repeat(counts)
            passages.append(chunk.owners[rows] + np.int64(number * CHUNK_PASSAGES))
        every = np.concatenate(which)
        in_order = np.concatenate(passages)[np.argsort(every, kind="stable")]
        return np.split(in_order, np.bincount(every, minlength=len(keys)).cumsum()[:-1])

    def following(self, vocabulary: Vocabulary, source: Source) -> "Index":
        """The index of `source`. What it shares with this one's stream is not cut again, nor embedded again."""
        start = self._restart(vocabulary, source)
        count = self.passages_in((0, start)).stop
        whole, rest = divmod(count, CHUNK_PASSAGES)
        chunks = [*self.chunks[:whole], *([self.chunks[whole].first(rest)] if rest else [])]
        passages = cut(vocabulary, source, start)
        while some := list(islice(passages, CHUNK_PASSAGES - rest)):
            chunk = Chunk.of(some, source, chunks[-1].end if chunks else 0)
            chunks.append(chunks.pop().joined(chunk) if rest else chunk)
            rest = 0
        return Index((*chunks[:whole], *_with_known_vectors(chunks[whole:], self.chunks[whole:])))

    def _restart(self, vocabulary: Vocabulary, source: Source) -> int:
        """The position from which passages may have changed."""
        stream, same = np.frombuffer(source.tokens, np.uint32), 0
        for chunk in self.chunks:
            theirs = stream[same : chunk.end]
            if theirs.tobytes() != chunk.tokens.tobytes():
                same += int(np.append(chunk.tokens[: len(theirs)] != theirs, True).argmax())
                break
            same = chunk.end
        earlier = self.passages_in((0, settled_before(vocabulary, source, same)))
        message = source.index_at(same - 1)  # no passage reaches from one message into the next
        message_start = source.places[message].content_start if message >= 0 else 0
        passage_start = self.span(earlier[-1])[0] if earlier else 0
        holding = self.passages_in((message_start, message_start + 1))
        is_between = not holding or self.span(holding[0])[0] == message_start
        return max(passage_start, message_start if is_between else 0)


def _with_known_vectors(chunks: Sequence[Chunk], earlier: Sequence[Chunk]) -> Iterator[Chunk]:
    known = {
        digest: (chunk, row)
        for chunk in earlier
        for row, digest in zip(
            np.flatnonzero(chunk.scales).tolist(), chunk.digests[chunk.scales > 0].tolist(), strict=True
        )
    }
    for chunk in chunks:
        missing = np.flatnonzero(chunk.scales == 0).tolist() if known else []
        found = {at: place for at in missing if (place := known.get(int(chunk.digests[at])))}
        yield chunk.with_vectors({at: (old.vectors[row], old.scales[row]) for at, (old, row) in found.items()})
