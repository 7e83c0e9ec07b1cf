"""Collects the logprobs of a given text."""

from collections.abc import Sequence

from kvkeep.backends.base import Floats
from kvkeep.engine.draw import likeliest
from kvkeep.engine.sampling import log_normaliser


class Scorer:
    """A turn's observer that records the logprob of each `stream` token whose logits it gets.

    It also records the `top` likeliest tokens at each of those positions.
    """

    def __init__(self, stream: Sequence[int], top: int = 0) -> None:
        self._stream, self._top = stream, top
        self.logprobs: list[float] = []
        self.top: list[tuple[tuple[int, float], ...]] = []

    def __call__(self, position: int, logits: Floats) -> None:
        for token, row in zip(self._stream[position : position + len(logits)], logits, strict=True):
            normaliser = log_normaliser(row)
            self.logprobs.append(float(row[token]) - normaliser)
            if self._top:
                self.top.append(tuple((each, float(row[each]) - normaliser) for each in likeliest(row, self._top)))
