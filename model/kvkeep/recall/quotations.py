"""Finds the place in the text that a query quotes, or asks to have quoted. What follows that place is then recalled."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.ranking import Ranking, rank
from kvkeep.recall.terms import asks
from kvkeep.spans import Span
from kvkeep.text.vocabulary import Vocabulary

QUOTED = re.compile(r'"([^"]{12,400})"|\u201c([^\u201d]{12,400})\u201d|\u00ab([^\u00bb]{12,400})\u00bb')
ASKS_TO_QUOTE = re.compile(r"\b(?:quote|recite|verbatim|word for word)\b", re.IGNORECASE)
FEWEST_WORDS, MOST_WORDS = 4, 8  # of a phrase that is looked for
PHRASE_TOKENS = 48  # a phrase may reach so far beyond the passage that has its words
LEAD_IN = 12  # the most tokens of its sentence that are recalled before it


class Quotation(NamedTuple):
    passage: int
    start: int
    is_asked_for: bool  # the query asks for nothing but the quotation


def find_quotation(
    vocabulary: Vocabulary,
    corpus: Corpus,
    index: Index,
    query: str,
    is_in_chat: bool,
    ranking: Ranking,
    barred: Sequence[range],
) -> Quotation | None:
    """Return where the query's quoted phrase stands, or else its best match if it asks for a quotation.

    A plain prompt's last words count as quoted, since the model will continue them.
    """
    is_asked_for = bool(ASKS_TO_QUOTE.search(query))
    phrases = [re.findall(r"\w+", "".join(found))[:MOST_WORDS] for found in QUOTED.findall(query[-2000:])[-2:]]
    if not is_in_chat and not asks(query):
        phrases.append(re.findall(r"\w+", query[-400:])[-MOST_WORDS:])
    for words in (phrase for phrase in phrases if len(phrase) >= FEWEST_WORDS):
        pattern = re.compile(r"\W+".join(words), re.IGNORECASE)
        for match in rank(index, " ".join(words), vocabulary.tokenizer, None, barred).matches:
            position = _phrase_near(vocabulary, corpus, index.span(match.passage), pattern)
            holding = range(0) if position is None else index.passages_in((position, position + 1))
            if position is not None and holding and not any(holding[0] in passages for passages in barred):
                return Quotation(holding[0], max(index.span(holding[0])[0], position - LEAD_IN), is_asked_for)
    if is_asked_for and ranking.verdict == "good_match" and ranking.matches:
        return Quotation(best := ranking.matches[0].passage, index.span(best)[0], is_asked_for)
    return None


def _phrase_near(vocabulary: Vocabulary, corpus: Corpus, span: Span, phrase: re.Pattern[str]) -> int | None:
    """Return the position at which the phrase begins, if it stands in the span or close to it."""
    start = max(0, span[0] - PHRASE_TOKENS)
    pieces = vocabulary.pieces(corpus.tokens[start : span[1] + PHRASE_TOKENS])
    found = phrase.search("".join(pieces))
    return start + bisect_right(list(accumulate(map(len, pieces))), found.start()) if found else None
