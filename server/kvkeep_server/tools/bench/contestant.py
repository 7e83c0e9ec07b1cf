"""What every contestant can be timed at."""

from collections.abc import Callable, Sequence
from typing import Protocol

from kvkeep.backends.base import Floats

Trial = Callable[[], float]  # measures once; tokens a second unless its row says otherwise


class Contestant(Protocol):
    def decoding(self, prompts: Sequence[list[int]], count: int) -> Trial:
        """Each trial decodes `count` greedy tokens after each prompt, all at once. Reading them is not timed."""

    def reading(self, prompt: list[int]) -> Trial:
        """Each trial reads the prompt into an empty cache, up to its first token."""


class HasLogits(Protocol):
    def logits(self, tokens: list[int]) -> Floats:
        """[tokens - 1, vocabulary]."""
