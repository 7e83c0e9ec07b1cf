"""Finds the evicted text that matches a query, and frames it for the model to read again."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.meaning import BACKLOG, Embedder
from kvkeep.recall.quotations import find_quotation
from kvkeep.recall.ranking import Ranking, rank
from kvkeep.recall.selection import Selector
from kvkeep.recall.terms import asks
from kvkeep.spans import Span
from kvkeep.text.vocabulary import Vocabulary

# Frames for recalled text: (prefix, separator after each span, suffix). A small model answers more often when the
# context and the question are labelled.
PLAIN, FOR_A_QUESTION = ("", "\n", "\n"), ("Context:", "\n", "\nQuestion: ")

Held = Callable[[int], list[Span]]  # the spans that the cache will hold, if so many tokens are recalled


class Query(NamedTuple):
    """What to search for, and the position before which the found text is read."""

    text: str
    at: int
    # Only for a question that stands before `at`: its positions, and its tokens, which are read again after the text.
    span: Span = (0, 0)
    repeated: Sequence[int] = ()
    is_in_chat: bool = True


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The result of a search."""

    index: Index  # brought up to date
    ranking: Ranking
    unembedded: int  # the passages that could be compared only by their words

    @property
    def warnings(self) -> list[str]:
        problem = f"the oldest {self.unembedded} passages were searched only by their words"
        return [f"{problem}, since a turn embeds {BACKLOG} at most; later turns embed the rest"] * bool(self.unembedded)


class Recaller:
    """Searches sessions' text. It holds no state of any session, and is thread-safe."""

    def __init__(self, vocabulary: Vocabulary, embedder: Embedder | None = None) -> None:
        self._vocabulary, self.embedder = vocabulary, embedder
        self._plain, self._for_a_question = (
            list(map(vocabulary.tokenizer.encode, frame)) for frame in (PLAIN, FOR_A_QUESTION)
        )
        self.least_room = sum(map(len, self._plain)) + 1  # the fewest tokens in which anything can be recalled

    def updated(self, index: Index, corpus: Corpus) -> Index:
        """Return an index of the corpus that reuses what it can of `index`, with the new passages embedded."""
        own = index.following(self._vocabulary, corpus)
        if not self.embedder or not own.segments:
            return own
        return self.embedder.catch_up(own, corpus, self._vocabulary.tokenizer, index.lent_vectors)

    def look_up(self, index: Index, corpus: Corpus, query: str, barred: Sequence[Span] = ()) -> Lookup:
        """Update `index` for the corpus, and rank the passages for the query, except those in `barred`.

        `index` may be any earlier index, or an empty one.
        """
        tokenizer, index = self._vocabulary.tokenizer, self.updated(index, corpus)
        unembedded = int(np.count_nonzero(index.column("scales") == 0)) if self.embedder and index.segments else 0
        ranking = rank(index, query, tokenizer, self.embedder, list(map(index.passages_in, barred)))
        return Lookup(index, ranking, unembedded)

    def choose(
        self, found: Lookup, corpus: Corpus, query: Query, barred: Sequence[Span], room: int, held: Held
    ) -> tuple[list[Span], list[int]]:
        """Choose the spans to recall within `room` tokens.

        Returns the spans, and their tokens with a frame around them.
        """
        opening, separator, closing = self._frame(query, room)
        room -= len(opening) + len(closing)
        index, ranges = found.index, list(map(found.index.passages_in, barred))
        quotation = find_quotation(self._vocabulary, corpus, index, query.text, query.is_in_chat, found.ranking, ranges)
        matches = found.ranking.matches if found.ranking.verdict == "good_match" else []
        selector = Selector(
            self._vocabulary, corpus, index, query.text, matches, set().union(*ranges), room, len(separator), quotation
        )
        spans = selector.select(held(0))
        # The recalled text itself pushes the window's oldest entries out, and the best match may be among them.
        revised = selector.select(held(selector.cost(spans))) if spans else spans
        if revised != spans and revised == selector.select(held(selector.cost(revised))):
            spans = revised
        framed = ([*selector.label(start), *corpus.tokens[start:stop], *separator] for start, stop in spans)
        return spans, [*opening, *(token for tokens in framed for token in tokens), *closing]

    def _frame(self, query: Query, room: int) -> Sequence[list[int]]:
        """Return the tokens that go before the recalled text, after each of its spans, and after all of it."""
        is_labelled = query.is_in_chat and asks(query.text) and room >= 4 * sum(map(len, self._for_a_question))
        opening, separator, closing = self._for_a_question if is_labelled else self._plain
        if not query.repeated:
            return opening, separator, closing
        return (
            2 * separator + opening,
            separator,
            [*closing, *query.repeated] if 2 * len(query.repeated) <= room else [],
        )
