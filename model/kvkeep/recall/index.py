"""The index of one stream's passages. It is immutable: new text gives a new index, which shares the old segments."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.passages import cut, settled_before
from kvkeep.recall.segment import Segment
from kvkeep.spans import Span
from kvkeep.text.vocabulary import Vocabulary

SEGMENT_PASSAGES = 512  # in every segment but the last


@dataclass(frozen=True, eq=False)
class Index:
    segments: tuple[Segment, ...] = ()

    def __len__(self) -> int:
        return (len(self.segments) - 1) * SEGMENT_PASSAGES + len(self.segments[-1]) if self.segments else 0

    @cached_property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    def column(self, name: str) -> NDArray[Any]:
        """Return the segments' array `name`, concatenated over all passages."""
        return np.concatenate([getattr(segment, name) for segment in self.segments])

    def span(self, passage: int) -> Span:
        start, stop = self.segments[passage // SEGMENT_PASSAGES].spans[passage % SEGMENT_PASSAGES].tolist()
        return start, stop

    def passages_in(self, span: Span) -> range:
        """Return the indexes of the passages that overlap the span."""
        if span[0] >= span[1] or not self.segments:
            return range(0)
        every = range(len(self))
        first = bisect_right(every, span[0], key=lambda passage: self.span(passage)[1])
        return range(first, bisect_left(every, span[1], key=lambda passage: self.span(passage)[0]))

    def hits(self, keys: Sequence[int]) -> list[Integers]:
        """Return, for each key, the passages that have it."""
        wanted, which, passages = np.array(keys, np.uint32), [], []
        for number, segment in enumerate(self.segments):
            firsts = segment.keys.searchsorted(wanted)
            counts = segment.keys.searchsorted(wanted, "right") - firsts
            which.append(own := np.arange(len(keys), dtype=np.uint16).repeat(counts))
            rows = np.arange(len(own)) + (firsts - counts.cumsum() + counts).repeat(counts)
            passages.append(segment.owners[rows] + np.int64(number * SEGMENT_PASSAGES))
        every = np.concatenate(which)
        in_order = np.concatenate(passages)[np.argsort(every, kind="stable")]
        return np.split(in_order, np.bincount(every, minlength=len(keys)).cumsum()[:-1])

    def following(self, vocabulary: Vocabulary, corpus: Corpus) -> "Index":
        """Return an index of `corpus`, reusing this index's passages and vectors wherever the text is unchanged."""
        start = self._restart(vocabulary, corpus)
        count = self.passages_in((0, start)).stop
        whole, rest = divmod(count, SEGMENT_PASSAGES)
        segments = [*self.segments[:whole], *([self.segments[whole].first(rest)] if rest else [])]
        passages = cut(vocabulary, corpus, start)
        while some := list(islice(passages, SEGMENT_PASSAGES - rest)):
            segment = Segment.of(some, corpus, segments[-1].end if segments else 0)
            segments.append(segments.pop().joined(segment) if rest else segment)
            rest = 0
        return Index((*segments[:whole], *_with_known_vectors(segments[whole:], self.segments[whole:])))

    def _restart(self, vocabulary: Vocabulary, corpus: Corpus) -> int:
        """Return the position from which `corpus` must be cut into passages again, because they may have changed."""
        stream, same = np.frombuffer(corpus.tokens, np.uint32), 0
        for segment in self.segments:
            theirs = stream[same : segment.end]
            if theirs.tobytes() != segment.tokens.tobytes():
                same += int(np.append(segment.tokens[: len(theirs)] != theirs, True).argmax())
                break
            same = segment.end
        earlier = self.passages_in((0, settled_before(vocabulary, corpus, same)))
        message = corpus.index_at(same - 1)  # no passage reaches from one message into the next
        message_start = corpus.places[message].content_start if message >= 0 else 0
        passage_start = self.span(earlier[-1])[0] if earlier else 0
        holding = self.passages_in((message_start, message_start + 1))
        is_between = not holding or self.span(holding[0])[0] == message_start
        return max(passage_start, message_start if is_between else 0)


def _with_known_vectors(segments: Sequence[Segment], earlier: Sequence[Segment]) -> Iterator[Segment]:
    known = {
        digest: (segment, row)
        for segment in earlier
        for row, digest in zip(
            np.flatnonzero(segment.scales).tolist(), segment.digests[segment.scales > 0].tolist(), strict=True
        )
    }
    for segment in segments:
        missing = np.flatnonzero(segment.scales == 0).tolist() if known else []
        found = {at: place for at in missing if (place := known.get(int(segment.digests[at])))}
        yield segment.with_vectors({at: (old.vectors[row], old.scales[row]) for at, (old, row) in found.items()})
