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
from kvkeep.text.vocabulary import Vocabulary

MOST_TERMS = 32  # of a query, its last
MOST_HITS = 2000  # of a term, its newest: the bound on a look-up's work, however long the stream
MOST_MATCHES = 64
# A good match has this share of the query's weight, which counts as that of so many unseen words at most.
GOOD_SHARE, MOST_WEIGHT = 0.4, 4
# Less will do if it shares a word that is rare in the language too, which is seldom by chance.
TELLING_SHARE, COMMON_TOKENS = 0.22, 12_000
QUESTION_WEIGHT = 0.7  # an earlier question shares more words with this one than its answer does

Scores = NDArray[np.float64]


class Match(NamedTuple):
    passage: int
    score: float


class Index:
    """It keeps a copy of the tokens, and so can follow a stream that was cut back. For one thread at a time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = array("I")
        self.starts, self.stops = array("I"), array("I")  # of each passage
        self._asks = array("B")
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(terms, detail=none, columnsize=0, "
            "tokenize=\"porter unicode61 remove_diacritics 2 categories 'L* N* M*'\")"
        )

    def __del__(self) -> None:
        self._database.close()

    def follow(self, tokens: "array[int]") -> None:
        """Index what is new in `tokens`, which become the index's own, and forget what is gone from them."""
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

    def search(self, query: str) -> list[Match]:
        """The good matches, best first and of equals the newest. A match scores the rarity of each term it shares.

        FTS5's own BM25 would visit every passage with a common word, and gives no scale on which to call a match good.
        """
        hits, count = functools.cache(self._hits), len(self.starts)
        scores, found = np.zeros(count), np.zeros(count, bool)
        # A question is judged by itself too, since the words around it would hide a match. It thereby counts double.
        for words in dict.fromkeys(_last_terms(text) for text in (query, last_question(query))):
            shared, enough = self._weigh(words, hits)
            scores += shared
            found |= (shared >= enough) & (shared > 0)
        good = np.flatnonzero(found)[::-1]
        ranks = scores[good] * np.where(np.frombuffer(self._asks, np.uint8)[good], QUESTION_WEIGHT, 1)
        return [Match(int(good[at]), float(ranks[at])) for at in np.argsort(-ranks, kind="stable")[:MOST_MATCHES]]

    def _weigh(self, words: tuple[str, ...], find: Callable[[str], list[int]]) -> tuple[Scores, Scores]:
        """Each passage's score, and the least that would be good."""
        count = len(self.starts)
        scores, shares, total = np.zeros(count), np.full(count, GOOD_SHARE), 0.0
        for term in words:
            hits = find(term)
            having = len(hits) * count / (count - hits[-1]) if len(hits) == MOST_HITS else len(hits)
            scores[hits] += (weight := _rarity(having, count))
            total += weight
            if hits and self._is_telling(term):
                shares[hits] = TELLING_SHARE
        return scores, shares * min(total, MOST_WEIGHT * _rarity(0, count))

    def _is_telling(self, term: str) -> bool:
        """A tokenizer learns the commonest words first, so its ids rank them. A small one knows no words."""
        tokenizer = self._vocabulary.tokenizer
        if tokenizer.size <= COMMON_TOKENS or not term.isascii():
            return False
        token, *more = tokenizer.encode(f" {term}")
        return bool(more) or token >= COMMON_TOKENS

    def _hits(self, term: str) -> list[int]:
        # A term has no quotes, and between quotes nothing is FTS5's syntax.
        rows = self._database.execute(
            "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY rowid DESC LIMIT ?", (f'"{term}"', MOST_HITS)
        )
        return [row for (row,) in rows]


def _last_terms(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reversed(terms(text))))[:MOST_TERMS]


def _rarity(having: float, count: int) -> float:
    """Inverse document frequency. An unseen word weighs as one seen once, and a short log as a page of text."""
    return math.log((count + 32) / max(having, 1))
