"""Cuts a stream into passages: the sentences, or parts of long ones, that are indexed and recalled."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvkeep.text.vocabulary import Vocabulary

LONGEST = 240  # characters
SPECIAL = "\0"  # stands for a special token, which no passage holds
# What lies between passages: space, and a chat template's tokens and role names.
GAP = re.compile(rf"(?:{SPECIAL}(?:system|user|assistant|model)(?=[\n{SPECIAL}])|[\s{SPECIAL}])*")
END = re.compile(
    rf"(?={SPECIAL}|\n\s*\n)"
    # A full stop after a capital and two letters at most is likelier to be a title's or an initial's.
    r"|(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)\.|[!?\u061f\u0964])[\"'\u201d\u2019)\]]*(?=\s)"
    r"|[\u3002\uff01\uff1f]"
)
# Where a sentence that is too long is cut, by preference.
PAUSES = [re.compile(pause, re.DOTALL) for pause in (r".*[;:,\uff0c](?=\s)", r".*\S(?=\n)", r".*\S(?=\s)")]


class Passage(NamedTuple):
    start: int
    stop: int
    text: str


def cut(vocabulary: Vocabulary, tokens: Sequence[int], start: int) -> Iterator[Passage]:
    """The passages from position `start` on, which is 0 or the start of one."""
    tokens = tokens[start:]
    pieces = vocabulary.pieces(tokens)
    pieces = [SPECIAL if token in vocabulary.special else piece for token, piece in zip(tokens, pieces, strict=True)]
    text, offsets = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
    done = 0
    while (begin := _after_gap(text, offsets[done])) < len(text):
        first = bisect_right(offsets, begin) - 1
        # A character that spans tokens is the text of the last of them.
        while first > done and not pieces[first - 1]:
            first -= 1
        done = bisect_right(offsets, _end(text, begin) - 1)
        yield Passage(start + first, start + done, text[offsets[first] : offsets[done]])


def _after_gap(text: str, at: int) -> int:
    gap = GAP.match(text, at)
    return gap.end() if gap else at


def _end(text: str, begin: int) -> int:
    limit = begin + LONGEST
    if end := END.search(text, begin + 1, limit):
        return end.end()
    if limit > len(text):
        return len(text)
    pauses = (pause.match(text, begin + LONGEST // 3, limit) for pause in PAUSES)
    return next((pause.end() for pause in pauses if pause), limit)
