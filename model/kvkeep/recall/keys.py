"""The keys under which a passage is indexed, and by which a query's word is looked up. Each is a 32-bit hash.

Beside its English stem, a word has looser keys that suit any language: its first letters, which inflection seldom
changes, and the parts of which it may be a compound.
"""

import re
import threading
import unicodedata
import zlib
from functools import lru_cache

import Stemmer

# What a match by each kind of key is worth, beside 1 for the stem.
PREFIX_WEIGHTS = {5: 0.6, 4: 0.3}  # by the prefix's length
FOREIGN_PREFIX_WEIGHT = 0.8  # for a word that is not in ASCII, with which the stemmer does not help
PART_WEIGHT = 0.5
SHORTEST_PART = 4
JOINS_ARTICLES = re.compile("[\u0590-\u06ff]")  # Hebrew and Arabic write "the", "and" and "in" as part of the next word
OWNED = re.compile(r"\bmy (\w+)", re.IGNORECASE)
# People give their name without the word "name".
INTRODUCTION = re.compile(
    r"\b(?i:I am|I['\u2019]?m|call me|this is|name['\u2019]s) (?!I\b)[A-Z\u00c0-\u00de][^\W\d]+\b(?!['\u2019])"
)
_stemmers = threading.local()


def key(kind: str, text: str) -> int:
    return zlib.crc32(f"{kind} {text}".encode())


@lru_cache(1 << 14)
def index_keys(word: str) -> tuple[int, ...]:
    stem = _stem(word)
    prefixes = (key("prefix", prefix) for prefix in _prefixes(word))
    return key("stem", stem), *prefixes, *(key("part", part) for part in _parts(stem))


def query_keys(word: str) -> dict[int, float]:
    """Return each key that may match the word, with its weight."""
    stem = _stem(word)
    found = {key("stem", part): PART_WEIGHT for part in _parts(stem)} | {key("part", stem): PART_WEIGHT}
    for prefix in _prefixes(word):
        found[key("prefix", prefix)] = PREFIX_WEIGHTS[len(prefix)] if word.isascii() else FOREIGN_PREFIX_WEIGHT
    return found | {key("stem", stem): 1.0}


def stem_key(word: str) -> int:
    return key("stem", _stem(word))


def speaker_key(name: str) -> int:
    return key("speaker", name.casefold())


def owned_keys(text: str) -> list[int]:
    """Return a key for each word that follows "my".

    The query "my name" then matches "my name" better than it matches "my dog's name".
    """
    return [key("my", _stem(word.casefold())) for word in OWNED.findall(text)]


def implied_keys(text: str) -> list[int]:
    return [*index_keys("name"), *owned_keys("my name")] if INTRODUCTION.search(text) else []


def _stem(word: str) -> str:
    if not hasattr(_stemmers, "english"):
        _stemmers.english = Stemmer.Stemmer("english", 0)
    return _stemmers.english.stemWord(_without_accents(word))


def _without_accents(word: str) -> str:
    """Remove the marks that people often leave out: Latin, Greek and Cyrillic accents, and Hebrew and Arabic vowels."""
    if word.isascii():
        return word
    bare = re.sub("[\u0300-\u036f\u05b0-\u05c7\u064b-\u0652]", "", unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", bare)


def _prefixes(word: str) -> list[str]:
    bare = _without_accents(word)
    return [] if any(map(str.isdigit, word)) else [bare[:size] for size in PREFIX_WEIGHTS if len(bare) >= size]


def _parts(stem: str) -> list[str]:
    if JOINS_ARTICLES.match(stem):
        return [stem[at:] for at in range(1, min(4, len(stem) - 2))]
    if any(map(str.isdigit, stem)):
        return []
    cuts = range(SHORTEST_PART, len(stem) - SHORTEST_PART + 1)
    return [part for at in cuts for part in (stem[:at], stem[at:])]
