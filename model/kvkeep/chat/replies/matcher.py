"""Finds the tokens that a grammar allows next, in bounded time."""

import time

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvkeep.backends.base import Floats
from kvkeep.chat.schemas.json_rules import MOST_OPTIONAL

ITEMS_IN_ROW = 16 * MOST_OPTIONAL  # an optional property takes four, and several objects may be open at once
# The other limits bound the search of the whole vocabulary for one token, which holds up every running turn.
LIMITS = LLParserLimits(max_items_in_row=ITEMS_IN_ROW, verbose_errors=False)
# Testing single tokens never refills the fuel, so this is for many steps.
SINGLE_LIMITS = LLParserLimits(
    max_items_in_row=ITEMS_IN_ROW, step_lexer_fuel=20_000_000, precompute_large_lexemes=False, verbose_errors=False
)
CANDIDATES, MORE_CANDIDATES = 64, 1024
# The CPU time that one step may spend on single tokens. Only a highly ambiguous grammar comes near it.
SECONDS, SECONDS_PER_TOKEN = 0.1, 0.001


def compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some faults show only now
    return matcher


class Matcher:
    """Tracks one reply's position in a grammar, and finds the tokens that may come next.

    Some grammars, such as `(\\S{1,30} ?){1,200}`, compile quickly but make searching the whole vocabulary too costly.
    From then on only the likeliest tokens are tested, one by one, so the reply still fits the grammar.
    """

    def __init__(self, start: LLMatcher, tokenizer: LLTokenizer, grammar: str, fallback: list[int]) -> None:
        """Begin from a copy of `start`.

        `fallback` has tokens that can spell any text: the single bytes, the tags and the end tokens.
        """
        self.inner, self._tokenizer, self._grammar, self._fallback = start.deep_copy(), tokenizer, grammar, fallback
        self._tokens: list[int] = []
        self._searches_all = True

    def allowed(self, logits: Floats) -> np.ndarray | None:
        """Return a mask of the tokens that may come next, or None if the grammar cannot be followed any further.

        Raises TimeoutError if that is because even single tokens take too long.
        """
        if self._searches_all:
            bits = np.frombuffer(self.inner.compute_bitmask(), np.uint8)
            if not self.inner.is_error():
                return np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
            self._searches_all = False
        found = self._among_likeliest(logits)
        if self.inner.is_error():  # an error is final, so a new matcher has to catch up
            self.inner = LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=SINGLE_LIMITS)
            self.inner.consume_tokens(self._tokens)
            found = self._among_likeliest(logits)
        mask = np.zeros(len(logits), bool)
        mask[found] = True
        return mask if found and not self.inner.is_error() else None

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self.inner.consume_token(token)

    def _among_likeliest(self, logits: Floats) -> list[int]:
        def valid(count: int, others: list[int]) -> list[int]:
            likeliest = np.argpartition(-logits, min(count, len(logits)) - 1)[:count].tolist()
            found, deadline = [], time.thread_time() + SECONDS
            for token in {*likeliest, *others}:
                found += [token] * self._is_valid(token)
                if time.thread_time() > (deadline := deadline + SECONDS_PER_TOKEN):
                    raise TimeoutError
            return found

        return valid(CANDIDATES, []) or valid(MORE_CANDIDATES, self._fallback)

    def _is_valid(self, token: int) -> bool:
        if token in self._tokenizer.eos_tokens:
            return self.inner.is_accepting()
        return token < self._tokenizer.vocab_size and self.inner.validate_tokens([token]) == 1
