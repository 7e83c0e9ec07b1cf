"""Finds the tokens that a grammar allows next, in bounded time."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvkeep.backends.base import Floats
from kvkeep.chat.replies.compiler import ITEMS_IN_ROW

# Testing single tokens never refills the fuel, so this is for many steps.
SINGLE_LIMITS = LLParserLimits(
    max_items_in_row=ITEMS_IN_ROW, step_lexer_fuel=20_000_000, precompute_large_lexemes=False, verbose_errors=False
)
CANDIDATES, MORE_CANDIDATES = 64, 1024
# A grammar's CPU time holds up every running turn. So a reply earns SECONDS_PER_STEP with each token, and can save up
# to SPARE_SECONDS for a hard step. Usual grammars take a tenth of what they earn, and a highly ambiguous one runs out.
SECONDS_PER_STEP, SPARE_SECONDS = 0.03, 0.5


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
        self._seconds_left, self._deadline = SPARE_SECONDS, 0.0

    def allowed(self, logits: Floats) -> np.ndarray | None:
        """Return a mask of the tokens that may come next, or None if the grammar cannot be followed any further.

        Raises TimeoutError if the reply has used up its time.
        """
        self._seconds_left = min(SPARE_SECONDS, self._seconds_left + SECONDS_PER_STEP)
        with self._timed():
            return self._allowed(logits)

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        with self._timed():
            self.inner.consume_token(token)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self._deadline = time.thread_time() + self._seconds_left
        yield
        self._seconds_left = self._deadline - time.thread_time()

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError

    def _allowed(self, logits: Floats) -> np.ndarray | None:
        self._check_time()
        if self._searches_all:
            bits = np.frombuffer(self.inner.compute_bitmask(), np.uint8)
            if not self.inner.is_error():
                return np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
            self._searches_all = False
        found = self._among_likeliest(logits)
        if self.inner.is_error():  # an error is final, so a new matcher has to catch up
            self.inner = LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=SINGLE_LIMITS)
            for token in self._tokens:
                self.inner.consume_token(token)
                self._check_time()
            found = self._among_likeliest(logits)
        mask = np.zeros(len(logits), bool)
        mask[found] = True
        return mask if found and not self.inner.is_error() else None

    def _among_likeliest(self, logits: Floats) -> list[int]:
        def valid(count: int, others: list[int]) -> list[int]:
            likeliest = np.argpartition(-logits, min(count, len(logits)) - 1)[:count].tolist()
            found = []
            for token in {*likeliest, *others}:
                found += [token] * self._is_valid(token)
                self._check_time()
            return found

        return valid(CANDIDATES, []) or valid(MORE_CANDIDATES, self._fallback)

    def _is_valid(self, token: int) -> bool:
        if token in self._tokenizer.eos_tokens:
            return self.inner.is_accepting()
        return token < self._tokenizer.vocab_size and self.inner.validate_tokens([token]) == 1
