"""The index of one stream's passages. It is immutable: new text gives a new index, which shares the old segments."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.outline import Outline
from kvkeep.recall.passages import Passage, cut, reach, settled_before
from kvkeep.recall.segment import Segment, Vector, ends_segment
from kvkeep.spans import Span
from kvkeep.text.vocabulary import Vocabulary

OPENING_TOKENS = 16  # a segment is looked for by its first tokens


@dataclass(frozen=True, eq=False)
class Index:
    segments: tuple[Segment, ...] = ()
    lent_vectors: Mapping[int, Vector] = field(
        default_factory=dict
    )  # by digest, for the next look-up. See `borrowing`.

    def __len__(self) -> int:
        return self._first_passages[-1]

    @cached_property
    def _first_passages(self) -> list[int]:
        return [0, *accumulate(map(len, self.segments))]

    @cached_property
    def starts(self) -> list[int]:
        """The position at which each segment begins, and then the one at which the last ends."""
        return [0, *accumulate(segment.length for segment in self.segments)]

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.column("levels"), self.column("traits"))

    @cached_property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    def column(self, name: str) -> NDArray[Any]:
        """Return the segments' array `name`, concatenated over all passages."""
        return np.concatenate([getattr(segment, name) for segment in self.segments])

    def span(self, passage: int) -> Span:
        number = bisect_right(self._first_passages, passage) - 1
        start, stop = self.segments[number].spans[passage - self._first_passages[number]].tolist()
        return self.starts[number] + start, self.starts[number] + stop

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
        for segment, first_passage in zip(self.segments, self._first_passages, strict=False):
            firsts = segment.keys.searchsorted(wanted)
            counts = segment.keys.searchsorted(wanted, "right") - firsts
            which.append(own := np.arange(len(keys), dtype=np.uint16).repeat(counts))
            rows = np.arange(len(own)) + (firsts - counts.cumsum() + counts).repeat(counts)
            passages.append(segment.owners[rows] + np.int64(first_passage))
        every = np.concatenate(which)
        in_order = np.concatenate(passages)[np.argsort(every, kind="stable")]
        return np.split(in_order, np.bincount(every, minlength=len(keys)).cumsum()[:-1])

    def with_vectors(self, found: Mapping[int, Vector]) -> "Index":
        """Return an index with more vectors. `found` has them by passage."""
        by_segment: list[dict[int, Vector]] = [{} for _ in self.segments]
        for passage, vector in found.items():
            number = bisect_right(self._first_passages, passage) - 1
            by_segment[number][passage - self._first_passages[number]] = vector
        return Index(tuple(map(Segment.with_vectors, self.segments, by_segment)))

    def passages_shared_with(self, corpus: Corpus) -> int:
        """Count the passages that end before this index's text first differs from the corpus."""
        for segment, start, first_passage in zip(self.segments, self.starts, self._first_passages, strict=False):
            same = segment.excerpt.same_in(corpus, start) if segment.excerpt else 0
            if same < segment.length:
                return first_passage + int(segment.spans[:, 1].searchsorted(same, "right"))
        return len(self)

    def borrowing(self, other: "Index", count: int) -> "Index":
        """Return what `following` should start from, in order to reuse the first `count` passages of `other` too."""
        lent = [
            (each, count - first)
            for each, first in zip(other.segments, other._first_passages, strict=False)
            if first < count
        ]
        vectors = {digest: vector for each, own in lent for digest, vector in each.known_vectors(own).items()}
        return Index((*self.segments, *(each.without_vectors() for each, _ in lent)), vectors)

    def following(self, vocabulary: Vocabulary, corpus: Corpus) -> "Index":
        """Return an index of `corpus`, reusing this index's segments and vectors wherever their text now stands."""
        by_opening: dict[bytes, list[Segment]] = {}
        for old in self.segments:
            if old.excerpt:
                opening = old.excerpt.tokens[old.excerpt.behind :][:OPENING_TOKENS]
                by_opening.setdefault(opening.tobytes(), []).append(old)
        segments, start = list[Segment](), 0
        while not segments or segments[-1].is_closed:
            alike = by_opening.get(corpus.tokens[start : start + OPENING_TOKENS].tobytes(), [])
            if not (segment := _segment_at(vocabulary, corpus, start, alike)):
                break
            if segment in alike:  # in a text that repeats, each old segment serves in its turn
                alike.append(alike.pop(alike.index(segment)))
            segments.append(segment)
            start += segment.length
        kept = set(segments)
        return Index(tuple(_with_known_vectors(segments, [old for old in self.segments if old not in kept])))


def _segment_at(vocabulary: Vocabulary, corpus: Corpus, start: int, alike: Sequence[Segment]) -> Segment | None:
    """Return the segment that begins at `start`, or None if no passage is left. `alike` are old ones that may fit."""
    best, most = None, 0
    for old in alike:
        assert old.excerpt
        same = old.excerpt.same_in(corpus, start)
        if old.is_closed and same == old.excerpt.size == reach(corpus, start + old.length) - start:
            return old
        if same > most:
            best, most = old, same
    kept, resume = 0, start
    if best:
        settled = max(0, settled_before(vocabulary, corpus, start + most) - start)
        kept = min(len(best) - 1, int(best.spans[:, 1].searchsorted(settled, "right")))
        resume += int(best.spans[kept - 1, 1]) if kept else 0
    passages: list[Passage] = []
    for passage in cut(vocabulary, corpus, resume):
        passages.append(passage)
        if ends_segment(kept + len(passages), passage.digest):
            break
    if not passages:  # the text now ends with the last kept passage, which `after` needs to be cut anew
        return _segment_at(vocabulary, corpus, start, ()) if kept else None
    segment = Segment.of(passages, corpus, start)
    return segment.after(best, kept) if best and kept else segment


def _with_known_vectors(segments: Sequence[Segment], earlier: Sequence[Segment]) -> Iterator[Segment]:
    known = {digest: vector for segment in earlier for digest, vector in segment.known_vectors().items()}
    for segment in segments:
        missing = np.flatnonzero(segment.scales == 0) if known else np.zeros(0, np.int64)
        digests = zip(missing.tolist(), segment.digests[missing].tolist(), strict=True)
        yield segment.with_vectors({row: known[digest] for row, digest in digests if digest in known})
