"""A full-text index of one stream, in SQLite's FTS5."""

import functools
import math
import sqlite3
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeep.conversation.recall.passages import Passage, cut
from kvkeep.conversation.recall.terms import asks, last_question, terms
from kvkeep.engine.spans import Span
from kvkeep.text.vocabulary import Vocabulary

MOST_TERMS = 32  # only the last this many terms of a query are used
MOST_HITS = 2000  # only a term's newest hits are used, which bounds a search's work however long the stream is
MOST_MATCHES = 64
# A good match scores at least GOOD_SHARE of the query's total weight. That total is capped at the weight of
# MOST_WEIGHT unseen words.
GOOD_SHARE, MOST_WEIGHT = 0.4, 4
# TELLING_SHARE is enough if the match shares a word that is rare in the language too, since that is seldom a
# coincidence. A word that is one token with an id below COMMON_TOKENS is common.
TELLING_SHARE, COMMON_TOKENS = 0.22, 12_000
QUESTION_WEIGHT = 0.7  # demotes earlier questions, which share more words with a query than their answers do

Scores = NDArray[np.float64]


class Match(NamedTuple):
    passage: int
    score: float


class Index:
    """A full-text index of a stream's passages. Not thread-safe.

    It keeps its own copy of the tokens, so it can tell what changed when a stream is truncated.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = array("I")
        self.starts, self.stops = array("I"), array("I")  # each passage's span in the stream
        self._asks = array("B")
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(terms, detail=none, columnsize=0, "
            "tokenize=\"porter unicode61 remove_diacritics 2 categories 'L* N* M*'\")"
        )

    def __del__(self) -> None:
        self._database.close()

    def follow(self, tokens: "array[int]") -> None:
        """Update the index to match `tokens`: add new passages, and remove those that are gone.

        The index takes ownership of the array.
        """
        shared = min(len(tokens), len(self.tokens))
        differ = np.frombuffer(tokens, np.uint32, shared) != np.frombuffer(self.tokens, np.uint32, shared)
        shared = int(differ.argmax()) if differ.any() else shared
        if shared == len(tokens) == len(self.tokens):
            return
        # Where a passage ends depends on the text that comes after it, so the last few are cut again.
        keep = bisect_left(self.starts, shared)
        start = self.starts[keep - 1] if keep else 0
        keep = max(0, bisect_right(self.starts, start - 256) - 1)
        start = self.starts[keep] if keep else 0
        del self.starts[keep:], self.stops[keep:], self._asks[keep:]
        self.tokens = tokens
        with self._database as database:
            database.execute("DELETE FROM passages WHERE rowid >= ?", (keep,))
            rows = map(self._add, cut(self._vocabulary, tokens, start))
            database.executemany("INSERT INTO passages(rowid, terms) VALUES (?, ?)", rows)

    def _add(self, passage: Passage) -> tuple[int, str]:
        self.starts.append(passage.start)
        self.stops.append(passage.stop)
        self._asks.append(asks(passage.text))
        return len(self.starts) - 1, " ".join(terms(passage.text))

    def passages_in(self, span: Span) -> range:
        """The passages that have any of the span's tokens."""
        return (
            range(bisect_right(self.stops, span[0]), bisect_left(self.starts, span[1]))
            if span[0] < span[1]
            else range(0)
        )

    def search(self, query: str, barred: range = range(0)) -> list[Match]:
        """Return the good matches among the passages that are not `barred`, best first, and newest first among ties.

        A passage's score is the summed inverse document frequency (IDF) of the terms that it shares with the query.
        FTS5's own BM25 is not used: it would visit every passage that has a common word, and its scores have no scale
        on which to call a match good.
        """
        hits, count = functools.cache(self._hits), len(self.starts)
        scores, found = np.zeros(count), np.zeros(count, bool)
        # The query's last question is also scored alone, since the words around it could push a match below the
        # threshold. Its terms therefore count twice.
        for words in dict.fromkeys(_last_terms(text) for text in (query, last_question(query))):
            shared, threshold = self._weigh(words, hits)
            scores += shared
            found |= (shared >= threshold) & (shared > 0)
        found[barred.start : barred.stop] = False
        good = np.flatnonzero(found)[::-1]
        ranks = scores[good] * np.where(np.frombuffer(self._asks, np.uint8)[good], QUESTION_WEIGHT, 1)
        return [Match(int(good[at]), float(ranks[at])) for at in np.argsort(-ranks, kind="stable")[:MOST_MATCHES]]

    def _weigh(self, words: tuple[str, ...], find: Callable[[str], list[int]]) -> tuple[Scores, Scores]:
        """Return each passage's score for these words, and the score that it needs to count as a good match."""
        count = len(self.starts)
        scores, shares, total = np.zeros(count), np.full(count, GOOD_SHARE), 0.0
        for term in words:
            hits = find(term)
            frequency = len(hits) * count / (count - hits[-1]) if len(hits) == MOST_HITS else len(hits)
            scores[hits] += (weight := _rarity(frequency, count))
            total += weight
            if hits and self._is_telling(term):
                shares[hits] = TELLING_SHARE
        return scores, shares * min(total, MOST_WEIGHT * _rarity(0, count))

    def _is_telling(self, term: str) -> bool:
        """Whether the term is rare in the language at large, judging by the tokenizer.

        A tokenizer learns the commonest words first, so a rare word has a high id or takes several tokens. A small
        vocabulary has too few whole words to judge by.
        """
        tokenizer = self._vocabulary.tokenizer
        if tokenizer.size <= COMMON_TOKENS or not term.isascii():
            return False
        token, *more = tokenizer.encode(f" {term}")
        return bool(more) or token >= COMMON_TOKENS

    def _hits(self, term: str) -> list[int]:
        """Return the passages that contain the term, newest first."""
        # Quoting keeps FTS5 from parsing the term as query syntax. A term never contains a quote itself.
        rows = self._database.execute(
            "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY rowid DESC LIMIT ?", (f'"{term}"', MOST_HITS)
        )
        return [row for (row,) in rows]


def _last_terms(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reversed(terms(text))))[:MOST_TERMS]


def _rarity(having: float, count: int) -> float:
    """Return the inverse document frequency of a term that is in `having` of `count` passages.

    An unseen term counts as seen once. The count is padded, so that a short log behaves like a page of text.
    """
    return math.log((count + 32) / max(having, 1))
