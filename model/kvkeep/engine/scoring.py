"""The logprobs of a given text."""

from collections.abc import Sequence

from kvkeep.backends.base import Floats
from kvkeep.engine.sampling import likeliest, log_normaliser


class Scorer:
    """The observer of a new session's turn. It collects the logprob of each token observed, and its `top` rivals."""

    def __init__(self, tokens: Sequence[int], top: int = 0) -> None:
        self._tokens, self._top = tokens, top
        self.logprobs: list[float] = []
        self.top: list[tuple[tuple[int, float], ...]] = []

    def __call__(self, position: int, logits: Floats) -> None:
        for token, row in zip(self._tokens[position : position + len(logits)], logits, strict=True):
            normaliser = log_normaliser(row)
            self.logprobs.append(float(row[token]) - normaliser)
            if self._top:
                self.top.append(tuple((each, float(row[each]) - normaliser) for each in likeliest(row, self._top)))

    @property
    def loss(self) -> float:
        return -sum(self.logprobs) / len(self.logprobs)
