"""Ranks a stream's passages for a query, and decides whether any of them is worth recalling."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Floats, Integers
from kvkeep.recall.index import Index
from kvkeep.recall.keys import owned_keys, query_keys, speaker_key
from kvkeep.recall.layout import TITLE
from kvkeep.recall.meaning import Embedder
from kvkeep.recall.segment import Trait
from kvkeep.recall.terms import PLEASANTRIES, last_question, terms
from kvkeep.text.tokenizer import Tokenizer

MOST_TERMS = 32  # only the last this many of a query are used
MOST_MATCHES = 64

# Whether to recall. A passage is a good match if it has this share of the query's weight, which is capped at that of
# MOST_WEIGHT unseen words.
GOOD_SHARE, MOST_WEIGHT = 0.4, 4
# Less will do if it shares a word that is rare in the language too, or if the query is about someone in the chat.
LOW_SHARE, PERSONAL_SHARE = 0.22, 0.12
COMMON_TOKENS = 12_000  # a word that is one token with an id below this is common
PERSONAL = re.compile(
    r"\b(?:my|mine|our|earlier|(?:am|did|do|was|were|have|had) (?:I|we)|did you|you said)\b", re.IGNORECASE
)
REQUEST = re.compile(r"\?|\b(?:what|who|whe(?:n|re)|which|tell|remind|show|give|find|repeat|list)\b", re.IGNORECASE)
HOW_TO = re.compile(r"\bhow do (?:I|we)\b", re.IGNORECASE)
# The cosine at which a passage is a good match by meaning, for any query and for a personal one. E5 gives unrelated
# texts about 0.75.
GOOD_COSINE, PERSONAL_COSINE = 0.86, 0.79

# How to rank.
LENGTH_EFFECT, USUAL_WORDS = 0.2, 12  # as BM25's b, against a fixed length
IDENTIFIER, IDENTIFIER_WEIGHT = (
    re.compile(r"\d{3}|\d\D|\D\d"),
    3,
)  # a word such as 48213 or b52 is what a query is about
OWNED_WEIGHT = 0.5  # of "my X", beside X itself
MEANING_WEIGHT = 1.0  # beside 1 for the words
SMALLEST_SPREAD = 0.03  # of cosines, so that in a short log a tiny lead does not count in full
FROM_QUESTION, FROM_NEIGHBOUR, FROM_SECOND_NEIGHBOUR = 0.6, 0.2, 0.2  # the credit that a message gets from others
OTHER_SPEAKER = 0.5  # if the query names a speaker
# An earlier question shares more words with a query than its answer does, and so does the assistant's echo of a fact.
TRAIT_WEIGHTS = {Trait.ONLY_ASKS: 0.7, Trait.BY_ASSISTANT: 0.6}
CORRECTION_SHARE = 0.7  # a later correction that matches the words this well, beside the best, goes first

Verdict = Literal["good_match", "no_good_match", "small_talk"]


@dataclass(frozen=True)
class Match:
    passage: int
    score: float
    by_words: float
    by_meaning: float | None  # the cosine
    is_message: bool


@dataclass(frozen=True)
class Ranking:
    matches: list[Match]  # best first, and the newest first among equals
    verdict: Verdict


def rank(
    index: Index, query: str, tokenizer: Tokenizer, embedder: Embedder | None, barred: Sequence[range] = ()
) -> Ranking:
    words = _last_terms(query)
    if not index.segments or not words:
        return Ranking([], "no_good_match" if words else "small_talk")
    count, traits = len(index), index.outline.traits
    is_allowed = np.ones(count, bool)
    for passages in barred:
        is_allowed[passages.start : passages.stop] = False
    # A word is a speaker's name if they said a good part of the chat.
    has_names = (traits & Trait.NAMED.value).any()
    spoken = dict(zip(words, index.hits(list(map(speaker_key, words))), strict=True)) if has_names else {}
    spoken = {word: index.outline.with_rest_of_turns(hits) for word, hits in spoken.items()}
    speakers = {word: hits for word, hits in spoken.items() if len(hits) > max(1, count / 50)}
    words = [word for word in words if word not in speakers] or words
    is_personal = bool(speakers or PERSONAL.search(HOW_TO.sub("", query)))

    by_words, is_good = _by_words(index, query, words, tokenizer, PERSONAL_SHARE if is_personal else GOOD_SHARE)
    word_counts = index.column("word_counts")
    by_words *= is_allowed / (1 + LENGTH_EFFECT * (word_counts / np.float32(USUAL_WORDS) - 1))
    by_words *= (word_counts > 0) | (traits & Trait.WHOLE_MESSAGE.value > 0)  # not a rule or a bracket under a head
    by_words /= by_words.max() or 1
    asks_of_someone = is_personal and bool(last_question(query))
    topics = set(words) - speakers.keys() - PLEASANTRIES
    is_small_talk = not asks_of_someone and (not topics or _is_remark(query, topics, tokenizer))
    cosines = np.zeros(count, np.float32)
    if embedder and not is_small_talk:
        cosines = embedder.similarities(index, query) * is_allowed
        is_good |= cosines >= (PERSONAL_COSINE if asks_of_someone else GOOD_COSINE)

    scores = _with_neighbours(_mixed(by_words, cosines), traits) * is_allowed
    _weigh_speakers(scores, traits, list(speakers.values()))
    _put_corrections_first(scores, by_words, traits)
    is_message = traits & Trait.WHOLE_MESSAGE.value > 0
    matches = [
        Match(at, float(scores[at]), float(by_words[at]), float(cosines[at]) or None, bool(is_message[at]))
        for at in _best(scores)
    ]
    if is_small_talk:
        return Ranking(matches, "small_talk")
    return Ranking(matches, "good_match" if (is_good & is_allowed).any() else "no_good_match")


def _mixed(by_words: Floats, cosines: Floats) -> Floats:
    """Combine each passage's word score with its embedding's cosine.

    Cosines are rescaled so that the mean gives 0 and the best gives 1. A passage that has no embedding uses its word
    score in the cosine's place.
    """
    if cosines.max() <= 0:
        return by_words
    usual = min(cosines[cosines > 0].mean(), cosines.max() - SMALLEST_SPREAD)
    by_meaning = np.maximum(0, (cosines - usual) / (cosines.max() - usual))
    return (by_words + MEANING_WEIGHT * np.where(cosines == 0, by_words, by_meaning)).astype(np.float32)


def _weigh_speakers(scores: Floats, traits: NDArray[np.uint16], by_named: list[Integers]) -> None:
    """Scale scores in place by `TRAIT_WEIGHTS`, and to favour the speakers whom the query names.

    `by_named` has the passages of each named speaker.
    """
    for trait, weight in TRAIT_WEIGHTS.items():
        scores[traits & trait.value > 0] *= weight
    if by_named:
        weights = np.full(len(scores), OTHER_SPEAKER, np.float32)
        weights[np.concatenate(by_named)] = 1
        scores *= weights


def _put_corrections_first(scores: Floats, by_words: Floats, traits: NDArray[np.uint16]) -> None:
    corrects = traits & (Trait.CORRECTS | Trait.BY_ASSISTANT | Trait.ONLY_ASKS).value == Trait.CORRECTS.value
    corrects[: scores.argmax()] = False
    scores[corrects & (by_words >= CORRECTION_SHARE)] = scores.max()


def _by_words(
    index: Index, query: str, words: list[str], tokenizer: Tokenizer, good_share: float
) -> tuple[Floats, NDArray[np.bool_]]:
    """Score each passage by the inverse document frequency of the words that it shares, and mark the good matches."""
    count, owned = len(index), owned_keys(query)[-MOST_TERMS:]
    keyed = [*map(query_keys, words), *({key: OWNED_WEIGHT} for key in owned)]
    hits = iter(index.hits([key for keys in keyed for key in keys]))
    # The query's last question is also scored alone, since the words around it could push a match below the threshold.
    asked = set(_last_terms(last_question(query))).intersection(words)
    groups = [set(words), *([asked] if asked and asked != set(words) else [])]
    scores, totals = np.zeros((len(groups), count), np.float32), np.zeros(len(groups))
    shares = np.full(count, good_share, np.float32)
    for word, keys in zip([*words, *[None] * len(owned)], keyed, strict=True):
        found = [_gains(index, own, weight) for weight, own in zip(keys.values(), hits, strict=False)]
        gains = np.zeros(count, np.float32)
        full, exact = found[-1][-1]  # by the word's own stem
        for gain, own in sorted(chain.from_iterable(found), key=lambda pair: pair[0]):
            gains[own] = min(gain, full)
        gains *= IDENTIFIER_WEIGHT if word and IDENTIFIER.search(word) else 1
        for at, group in enumerate(groups):
            scores[at] += gains if word in group or word is None else 0
            totals[at] += full if word in group else 0
        if word and len(exact) and _is_rare(word, tokenizer):
            shares[exact] = min(good_share, LOW_SHARE)
    needed = shares * np.minimum(totals, MOST_WEIGHT * _rarity(0, count))[:, None]
    return scores.sum(0), np.logical_or.reduce((scores >= needed) & (scores > 0))


def _gains(index: Index, hits: Integers, weight: float) -> list[tuple[float, Integers]]:
    """Return what a key adds to the scores of passages: pairs of a gain and its passages, the greatest gain last.

    A word in a heading or a table's header counts for all that stands under it, and is that much less rare. It is
    still worth more where it also stands in one of those passages itself, and in a line that only looks like a title.
    """
    by_itself = weight * _rarity(len(hits), len(index))
    if not len(under := index.outline.under(hits)):
        return [(by_itself, hits)]
    covered, own = np.union1d(hits, under), hits[np.isin(hits, under) | (index.outline.levels[hits] == TITLE)]
    by_head = (weight * _rarity(len(covered), len(index)), covered)
    return [by_head, (by_itself, own)] if len(own) else [by_head]


def _with_neighbours(scores: Floats, traits: NDArray[np.uint16]) -> Floats:
    """Return the scores with each message given a part of its neighbours' scores.

    An answer often shares no word with the query, while the question before it does.
    """
    is_message = traits & Trait.WHOLE_MESSAGE.value > 0
    own = np.pad(scores * is_message, 2)
    onward = own * np.pad(np.where(traits & Trait.ASKS.value, FROM_QUESTION, FROM_NEIGHBOUR), 2)
    credit = onward[1:-3] + FROM_NEIGHBOUR * own[3:-1] + FROM_SECOND_NEIGHBOUR * (own[:-4] + own[4:])
    return (scores + credit * is_message).astype(np.float32)


def _best(scores: Floats) -> list[int]:
    least = np.partition(scores, -MOST_MATCHES)[-MOST_MATCHES] if len(scores) > MOST_MATCHES else 0
    newest_first = np.flatnonzero((scores >= least) & (scores > 0))[::-1]
    return newest_first[np.argsort(-scores[newest_first], kind="stable")][:MOST_MATCHES].tolist()


def _is_remark(query: str, topics: set[str], tokenizer: Tokenizer) -> bool:
    """Whether the query is a short sentence of everyday words that asks for nothing, such as "Sleep tight!"."""
    is_statement = query.rstrip().endswith((".", "!")) and not REQUEST.search(query) and not PERSONAL.search(query)
    return is_statement and len(topics) <= 2 and all(_is_rare(word, tokenizer) is False for word in topics)


def _is_rare(word: str, tokenizer: Tokenizer) -> bool | None:
    """Whether the word is rare in the language at large, judging by the tokenizer. None if that cannot tell.

    A tokenizer learns the commonest words first, so a rare word has a high id or takes several tokens. A small
    vocabulary has too few whole words to judge by.
    """
    if tokenizer.size <= COMMON_TOKENS or not word.isascii():
        return None
    token, *more = tokenizer.encode(f" {word}")
    return bool(more) or token >= COMMON_TOKENS


def _last_terms(text: str) -> list[str]:
    return list(dict.fromkeys(reversed(terms(text))))[:MOST_TERMS]


def _rarity(having: float, count: int) -> float:
    """Return the inverse document frequency of a term that is in `having` of `count` passages.

    An unseen term counts as seen once. The count is padded, so that a short log behaves like a page of text.
    """
    return math.log((count + 32) / max(having, 1))
