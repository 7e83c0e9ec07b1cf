"""The logprobs of a given text."""

from collections.abc import Sequence

from kvkeep.backends.base import Floats
from kvkeep.engine.sampling import likeliest, log_normaliser


class Scorer:
    """A turn's observer. It collects the logprob of each token observed, and the `top` likeliest tokens there."""

    def __init__(self, tokens: Sequence[int], top: int = 0, start: int = 0) -> None:
        """`start` is the position of the first of `tokens`."""
        self._tokens, self._top, self._start = tokens, top, start
        self.logprobs: list[float] = []
        self.top: list[tuple[tuple[int, float], ...]] = []

    def __call__(self, position: int, logits: Floats) -> None:
        first = position - self._start
        for token, row in zip(self._tokens[first : first + len(logits)], logits, strict=True):
            normaliser = log_normaliser(row)
            self.logprobs.append(float(row[token]) - normaliser)
            if self._top:
                self.top.append(tuple((each, float(row[each]) - normaliser) for each in likeliest(row, self._top)))

    @property
    def loss(self) -> float:
        return -sum(self.logprobs) / len(self.logprobs)
