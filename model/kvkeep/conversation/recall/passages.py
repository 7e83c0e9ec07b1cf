"""Cuts a stream into passages: the sentences, or parts of long ones, that are indexed and recalled."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvkeep.text.vocabulary import Vocabulary

LONGEST = 240  # characters
SPECIAL = "\0"  # placeholder for a special token; no passage contains one
# Text that is skipped between passages: whitespace, and a chat template's special tokens and role names.
GAP = re.compile(rf"(?:{SPECIAL}(?:system|user|assistant|model)(?=[\n{SPECIAL}])|[\s{SPECIAL}])*")
END = re.compile(
    rf"(?={SPECIAL}|\n\s*\n)"
    # A full stop after an initial or a short title (J., Dr., Mrs.) probably does not end a sentence.
    r"|(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)\.|[!?\u061f\u0964])[\"'\u201d\u2019)\]]*(?=\s)"
    r"|[\u3002\uff01\uff1f]"
)
# Where to split a sentence that is too long, in order of preference: punctuation, a line break, any space.
PAUSES = [re.compile(pause, re.DOTALL) for pause in (r".*[;:,\uff0c](?=\s)", r".*\S(?=\n)", r".*\S(?=\s)")]


class Passage(NamedTuple):
    start: int
    stop: int
    text: str


def cut(vocabulary: Vocabulary, tokens: Sequence[int], start: int) -> Iterator[Passage]:
    """Yield the passages from position `start` on. `start` must be 0 or the start of a passage."""
    tokens = tokens[start:]
    pieces = vocabulary.pieces(tokens)
    pieces = [SPECIAL if token in vocabulary.special else piece for token, piece in zip(tokens, pieces, strict=True)]
    text, offsets = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
    done = 0
    while (begin := _after_gap(text, offsets[done])) < len(text):
        first = bisect_right(offsets, begin) - 1
        # When a character spans several tokens, all but the last have empty pieces. Include those tokens too.
        while first > done and not pieces[first - 1]:
            first -= 1
        done = bisect_right(offsets, _end(text, begin) - 1)
        yield Passage(start + first, start + done, text[offsets[first] : offsets[done]])


def _after_gap(text: str, at: int) -> int:
    gap = GAP.match(text, at)
    return gap.end() if gap else at


def _end(text: str, begin: int) -> int:
    """Return the character offset at which the passage that starts at `begin` ends."""
    limit = begin + LONGEST
    if end := END.search(text, begin + 1, limit):
        return end.end()
    if limit > len(text):
        return len(text)
    pauses = (pause.match(text, begin + LONGEST // 3, limit) for pause in PAUSES)
    return next((pause.end() for pause in pauses if pause), limit)
