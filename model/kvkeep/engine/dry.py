"""DRY, "don't repeat yourself": a penalty on each token that would extend a repeat of earlier text, as in llama.cpp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Floats
from kvkeep.text.vocabulary import Vocabulary

LONGEST_REPEAT = 1024  # a longer one counts as this long, which bounds the search for a breaker
LARGEST_LOG_PENALTY = 60.0  # keeps a penalty finite, so that a token which a grammar demands stays possible
DEFAULT_BREAKERS = ("\n", ":", '"', "*")


@dataclass(frozen=True)
class Dry:
    """DRY's settings. A token that follows a repeat of n tokens loses `multiplier * base ** (n - allowed_length)`."""

    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1  # how many of the newest tokens to search. -1: as many as the cache could hold.
    dry_sequence_breakers: Sequence[str] = DEFAULT_BREAKERS  # a repeat begins after the last of these texts


class DryPenalty:
    """Applies the DRY repetition penalty to one reply's logits."""

    def __init__(self, settings: Dry, vocabulary: Vocabulary, stream: Sequence[int]) -> None:
        self._settings, self._utf8 = settings, cache(vocabulary.utf8)
        self._breakers = breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers]
        self._longest_breaker = max(map(len, breakers), default=0)
        self._has_breaker = cache(lambda token: any(breaker in vocabulary.utf8(token) for breaker in breakers))
        self._unbroken, most = 0, min(len(stream), LONGEST_REPEAT)  # the number of tokens since the last breaker
        while self._unbroken < most and not self._completes_breaker(stream, len(stream) - 1 - self._unbroken):
            self._unbroken += 1

    def advance(self, stream: Sequence[int]) -> None:
        """Note that the stream has grown by one token."""
        is_broken = self._completes_breaker(stream, len(stream) - 1)
        self._unbroken = 0 if is_broken else min(self._unbroken + 1, LONGEST_REPEAT)

    def apply(self, logits: Floats, window: NDArray[np.uint32]) -> None:
        """Subtract the DRY penalties from the logits, in place. `window` has the stream's newest tokens."""
        settings, allowed = self._settings, self._settings.dry_allowed_length
        if self._unbroken < allowed:
            return
        lengths = _repeat_lengths(np.ascontiguousarray(window[::-1]), len(logits))
        tokens = [token for token in np.flatnonzero(lengths >= allowed).tolist() if not self._has_breaker(token)]
        exponents = np.minimum(lengths[tokens], self._unbroken) - allowed
        log_penalties = math.log(settings.dry_multiplier) + exponents * math.log(settings.dry_base)
        logits[tokens] -= np.exp(np.minimum(log_penalties, LARGEST_LOG_PENALTY))

    def _completes_breaker(self, stream: Sequence[int], at: int) -> bool:
        """Return True if a breaker ends within the token at index `at`. It may begin in an earlier token."""
        before = b"".join(map(self._utf8, stream[max(0, at - self._longest_breaker + 1) : at]))
        text = before + self._utf8(stream[at])
        return any(breaker in text[max(0, len(before) - len(breaker) + 1) :] for breaker in self._breakers)


@numba.njit("int32[::1](uint32[::1], int64)", cache=True)
def _repeat_lengths(backwards: NDArray[np.uint32], size: int) -> NDArray[np.int32]:
    """Return, for each token id below `size`, the length of the longest repeat that this token would extend.

    That is the longest suffix of the stream that also occurs earlier, followed by the token. It is -1 for a token that
    never follows another. `backwards` has the stream's newest token first, so a suffix is a prefix, and the Z algorithm
    finds every match of a prefix in linear time.
    """
    lengths, matches = np.empty(size, np.int32), np.zeros(len(backwards), np.int32)
    lengths[:] = -1
    start = end = 0  # of the match that reaches furthest so far
    for at in range(1, len(backwards)):
        length = min(matches[at - start], end - at) if at < end else 0
        while at + length < len(backwards) and backwards[length] == backwards[at + length]:
            length += 1
        matches[at] = length
        if at + length > end:
            start, end = at, at + length
        follower = backwards[at - 1]
        if follower < size:
            lengths[follower] = max(lengths[follower], length)
    return lengths
