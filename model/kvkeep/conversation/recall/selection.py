"""Chooses which matching passages to read again, within a limit on tokens."""

import re
from bisect import bisect_left
from itertools import accumulate

from kvkeep.conversation.recall.index import Index
from kvkeep.conversation.recall.terms import terms
from kvkeep.engine.spans import Span, merged
from kvkeep.text.vocabulary import Vocabulary

NEAR_BEST = 0.6  # matches below this share of the best score are dropped, since near misses mislead a small model
MOST_MATCHES = 3
# Words that, at the start of a sentence, refer back to the sentence before.
LEANING = re.compile(r"(It|Its|He|His|She|Her|They|Their|That|This|These|Those|No|Actually|Sorry)\b")


class Selector:
    def __init__(self, vocabulary: Vocabulary, index: Index, query: str, room: int, joint: int, barred: Span) -> None:
        """`room` is the limit on tokens. Each span costs its own length, plus `joint` tokens for its separator.

        Nothing is chosen from `barred`.
        """
        self._vocabulary, self._index, self._query = vocabulary, index, query
        self._room, self._joint = room, joint
        self._barred = index.passages_in(barred)
        self._matches = index.search(query, self._barred)

    def select(self, held: list[Span]) -> list[Span]:
        """Return the spans to recall, skipping matches that lie within `held`.

        The spans are in stream order, so that a correction comes after what it corrects.
        """
        matches = [match for match in self._matches if not _within(self._span(match.passage), held)]
        # Compare with the best match even if it is still held: when the cache has the answer, little else is needed.
        matches = [match for match in matches if match.score >= NEAR_BEST * self._matches[0].score][:MOST_MATCHES]
        if not matches:
            return []
        spans = [self._trimmed(self._span(matches[0].passage))]
        for match in matches[1:]:
            spans = self._adding(spans, self._span(match.passage))
        for passage in [match.passage for match in matches if self._span(match.passage) in spans]:
            # A fact often runs over two sentences, of which only one shares words with the question.
            if self._leans(passage + 1) or set(terms(self._text(passage))) <= set(terms(self._query)):
                spans = self._adding_pair(spans, passage, held)
            if self._leans(passage):
                spans = self._adding_pair(spans, passage - 1, held)
        return merged(spans)

    def cost(self, spans: list[Span]) -> int:
        return sum(stop - start + self._joint for start, stop in merged(spans))

    def _span(self, passage: int) -> Span:
        return self._index.starts[passage], self._index.stops[passage]

    def _adding(self, spans: list[Span], span: Span) -> list[Span]:
        """Return the spans with `span` added, or unchanged if it does not fit."""
        return [*spans, span] if self.cost([*spans, span]) <= self._room else spans

    def _text(self, passage: int) -> str:
        return self._vocabulary.tokenizer.decode(self._index.tokens[slice(*self._span(passage))]).strip()

    def _leans(self, passage: int) -> bool:
        """Whether the passage may depend on the one before it: it starts with no capital, or with a word in LEANING.

        In a script without capitals, this is true of every passage.
        """
        text = self._text(passage) if passage < len(self._index.starts) else ""
        return bool(text) and (not text[0].isupper() or LEANING.match(text) is not None)

    def _adding_pair(self, spans: list[Span], passage: int, held: list[Span]) -> list[Span]:
        """Add one span covering this passage and the next, if they are in the same paragraph and neither is held."""
        if not 0 <= passage < len(self._index.starts) - 1 or passage in self._barred or passage + 1 in self._barred:
            return spans
        first, second = self._span(passage), self._span(passage + 1)
        gap = self._index.tokens[first[1] : second[0]]
        if (
            len(gap) > 1
            or not self._vocabulary.special.isdisjoint(gap)
            or _within(first, held)
            or _within(second, held)
        ):
            return spans
        return self._adding(spans, (first[0], second[1]))

    def _trimmed(self, span: Span) -> Span:
        """Shorten a passage that does not fit to the part that has the most query terms.

        Ties go to the latest start, which keeps the most text after those terms.
        """
        (start, stop), size = span, self._room - self._joint
        if stop - start <= size:
            return span
        pieces = self._vocabulary.pieces(self._index.tokens[start:stop])
        text, offsets = "".join(pieces).lower(), [0, *accumulate(map(len, pieces))]
        found = [at for term in set(terms(self._query)) if (at := text.find(term[:5])) >= 0]
        # Cut only between characters. When a character spans several tokens, all but the last have empty pieces.
        edges = [at for at in range(len(offsets)) if at == 0 or pieces[at - 1]]
        firsts = edges[: bisect_left(edges, len(pieces) - size) + 1]
        first = max(
            reversed(firsts),
            key=lambda at: sum(offsets[at] <= each < offsets[min(at + size, len(pieces))] for each in found),
        )
        return start + first, start + max(edge for edge in edges if edge <= first + size)


def _within(span: Span, held: list[Span]) -> bool:
    return any(start <= span[0] and span[1] <= stop for start, stop in held)
