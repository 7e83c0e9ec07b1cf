"""Follows the place in the earlier text that a reply is copying from, and decides what to read ahead."""

import re
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kvkeep.spans import Span
from kvkeep.text.ngrams import FURTHEST_BACK, LONG_MATCH, SHORTEST_MATCH, after_last_match
from kvkeep.text.vocabulary import Vocabulary

LEAST_COPIED = 12  # tokens, not counting digits. A shorter match may be chance, or a name and a number.
LONG_COPY = 32  # tokens. A shorter copy is not led past any break.
MOST_MISSES = 8  # tokens in a row that may differ from the source, as where a reply joins two lines or renames a word
LINE_TOKENS = 64  # a line's indentation is looked for this far back
SEARCH_EVERY = 8  # tokens. All the earlier text is searched only this often.


class Break(NamedTuple):
    """A kind of place at which a reply may mean to stop copying: patterns for the text before it, and after it."""

    before: str
    after: str


BREAKS = [  # from the largest
    Break(r"\n[ \t][^\n]*\S", r"\s*\n\S"),  # the end of an indented block
    Break(r"\S", r"[ \t\r]*\n\s*\n"),  # of a paragraph
    Break(r"[.!?][\"'\u201d\u2019)]*", r"\s"),  # of a sentence
    Break(r"\u3002", ""),
    Break(r"\S", r"[ \t\r]*\n"),  # of a line
]


class CopyTracker:
    """Tracks one reply's source: the earlier text that it copies word for word, or nearly."""

    def __init__(self, vocabulary: Vocabulary, earlier: "array[int]") -> None:
        self._vocabulary, self._earlier = vocabulary, earlier
        self.source = 0  # the position of the token that the reply would copy next, or 0
        self._began = self._misses = 0

    @property
    def matched(self) -> int:
        """The position after the last token that the reply has copied exactly."""
        return self.source - self._misses

    @property
    def is_copying(self) -> bool:
        copied = self._earlier[max(self._began, self.matched - 4 * LEAST_COPIED) : self.matched]
        return sum(not self._vocabulary[token].isdigit() for token in copied) >= LEAST_COPIED

    def add(self, stream: "array[int]", recalled: Sequence[Span]) -> None:
        """Follow the stream's newest token. `recalled` has the likeliest sources, the newest last."""
        source, agreeing = self.source, SHORTEST_MATCH if self._misses else 1
        if source and self._earlier[source + 1 - agreeing : source + 1] == stream[-agreeing:]:
            self.source, self._misses = source + 1, 0
        elif source and self._misses < SHORTEST_MATCH:  # the reply may have only replaced a token
            self.source, self._misses = source + 1, self._misses + 1
        elif found := self._search(stream, recalled):
            self.source, length = found
            first, last = sorted((self.source, source - self._misses))
            is_near = source and last - first <= 2 * MOST_MISSES
            goes_on = is_near and self._vocabulary.special.isdisjoint(self._earlier[first:last])
            self._began, self._misses = self._began if goes_on else self.source - length, 0
        elif source and self._misses < MOST_MISSES:
            self.source, self._misses = source + 1, self._misses + 1
        else:
            self.source = self._misses = 0

    def may_stop_at(self, position: int) -> bool:
        """Whether this position is a break in the text, and the copy is short or has not passed such a break yet.

        A reply that has copied one sentence or one row is probably an answer, and should not be led on.
        """
        kind = break_at(self._vocabulary, self._earlier, position)
        copied = "".join(self._vocabulary.pieces(self._earlier[max(self._began, position - 256) : position]))
        is_short = position - self._began < LONG_COPY
        return kind is not None and (is_short or not re.search(kind.before + kind.after, copied.strip()[:-1]))

    def _search(self, stream: "array[int]", recalled: Sequence[Span]) -> tuple[int, int] | None:
        """Return the position after an earlier occurrence of the stream's last tokens, and the length of that match."""
        near = [(max(0, self.source - 2 * MOST_MISSES), self.source + MOST_MISSES)] if self.source else []
        for length in (LONG_MATCH, SHORTEST_MATCH):
            for start, stop in (*near, *reversed(recalled)):
                if found := after_last_match(self._earlier[start:stop].tobytes(), stream[-length:], stop - start):
                    return start + found, length
        first = max(0, len(self._earlier) - FURTHEST_BACK)
        found = 0 if len(stream) % SEARCH_EVERY else after_last_match(self._text, stream[-LONG_MATCH:], FURTHEST_BACK)
        return (first + found, LONG_MATCH) if found else None

    @cached_property
    def _text(self) -> bytes:
        return self._earlier[-FURTHEST_BACK:].tobytes()


def break_at(vocabulary: Vocabulary, tokens: "array[int]", position: int) -> Break | None:
    """Return the largest of BREAKS that lies just before the token at this position, or None."""
    before = "".join(vocabulary.pieces(tokens[max(0, position - LINE_TOKENS) : position]))
    after = before[len(before.rstrip()) :] + "".join(vocabulary.pieces(tokens[position : position + 4]))
    found = (kind for kind in BREAKS if re.match(kind.after, after) and re.search(f"{kind.before}$", before.rstrip()))
    return next(found, None)


def reading_ahead(vocabulary: Vocabulary, tokens: "array[int]", position: int, limits: Span) -> Span:
    """Return the longest span around `position` that lies within `limits`, and within one message.

    If the limit falls on a break, the span ends a little earlier, so that the text is seen to go on.
    """
    (start, stop), special = limits, vocabulary.special
    start = next((at + 1 for at in reversed(range(start, position)) if tokens[at] in special), start)
    end = next((at for at in range(position, min(stop, len(tokens))) if tokens[at] in special), min(stop, len(tokens)))
    if end == stop:
        end = next((at for at in range(stop, position, -1) if not break_at(vocabulary, tokens, at)), stop)
    return start, end
