"""Speculative decoding: guess a turn's next tokens from its own log, so that one step can check several at once.

A guess is kept only if sampling gives that same token, so speculation never changes the output.
"""

from array import array

from kvkeep.text.ngrams import FURTHEST_BACK, LONG_MATCH, SHORTEST_MATCH, after_last_match

SHORT_DRAFT, LONG_DRAFT = 3, 7  # with the sampled token they fill one or two of the kernels' tiles
LONGEST_REST = 32


class Drafter:
    """Proposes one turn's speculative tokens, by n-gram lookup in its log."""

    def __init__(self) -> None:
        self._text = bytearray()  # the log's newest tokens, for searching
        self._first = self._known = 0  # the positions at which `_text` begins and ends
        self._source = 0  # the position that the last draft was copied from, moved on by what was accepted
        self._misses = self._rest = 0

    def draft(self, tokens: "array[int]", most: int) -> list[int]:
        """Return at most `most` draft tokens: those that followed an earlier occurrence of the stream's last tokens."""
        self._rest = max(0, self._rest - 1)
        if self._rest or most < 1 or len(tokens) <= SHORTEST_MATCH:
            return []
        source = self._source if _matches(tokens, self._source, SHORTEST_MATCH) else self._search(tokens)
        if not source:
            return []
        self._source = source
        count = LONG_DRAFT if not self._misses and _matches(tokens, source, LONG_MATCH) else SHORT_DRAFT
        return tokens[source : source + min(most, count)].tolist()

    def learn(self, accepted: int) -> None:
        """Record how many draft tokens were accepted.

        If none was, drafting backs off exponentially with each miss in a row.
        """
        self._source += accepted + 1
        self._misses = 0 if accepted else self._misses + 1
        self._rest = 0 if accepted else min(LONGEST_REST, 2 ** (self._misses - 1))

    def _search(self, tokens: "array[int]") -> int:
        """Return the position after the latest earlier occurrence of the stream's last tokens, or else 0."""
        if not self._known:
            self._first = self._known = max(0, len(tokens) - FURTHEST_BACK)
        self._text += tokens[self._known :]
        self._known = len(tokens)
        for length in (LONG_MATCH, SHORTEST_MATCH):
            if found := after_last_match(self._text, tokens[-length:], self._known - self._first - 1):
                return self._first + found
        return 0


def _matches(tokens: "array[int]", source: int, length: int) -> bool:
    return length <= source < len(tokens) and tokens[source - length : source] == tokens[-length:]
