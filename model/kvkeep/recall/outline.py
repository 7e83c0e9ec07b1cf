"""Which passages stand under which: rows under their header, text under its heading, sentences under their speaker."""

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers
from kvkeep.recall.layout import PARAGRAPH, TURN
from kvkeep.recall.segment import Trait

LONGEST_SECTION = 100  # passages. The heading of a longer section says too little about each of them.
SPEAKER_TRAITS = (Trait.NAMED | Trait.BY_ASSISTANT).value


class Outline:
    """The heads among an index's passages, and the passages that each of them governs."""

    def __init__(self, levels: NDArray[np.uint8], traits: NDArray[np.uint16]) -> None:
        self._heads = np.flatnonzero(traits & (Trait.HEAD | Trait.SPEECH).value)
        self._levels, self._is_speech = levels[self._heads], traits[self._heads] & Trait.SPEECH.value > 0
        self._ends = np.zeros_like(self._heads)  # the first passage that each head does not govern
        self.levels = levels
        self.traits = traits.copy()  # in which each sentence of a long turn has the traits of its speaker
        if not len(self._heads):
            return
        closing = np.where(traits & Trait.SPEECH.value, TURN, levels) * (traits & Trait.OPENS_MESSAGE.value == 0)
        for level in np.unique(self._levels):
            stops, own = np.append(np.flatnonzero(closing <= level), len(levels)), self._levels == level
            self._ends[own] = stops[stops.searchsorted(self._heads[own], "right")]
        starts, ends = self._heads[self._is_speech], self._ends[self._is_speech]
        spoken = _ranges(starts, ends)
        of_speaker = (traits[starts] & SPEAKER_TRAITS).repeat(ends - starts)
        self.traits[spoken] = traits[spoken] & ~np.uint16(SPEAKER_TRAITS) | of_speaker

    def above(self, passage: int) -> list[int]:
        """Return the heads that govern a passage, nearest first."""
        return self._heads[(self._heads < passage) & (passage < self._ends)][::-1].tolist()

    def under(self, passages: Integers) -> Integers:
        """Return what stands under the headings and headers among these passages."""
        own = self._among(passages)
        is_short = (self._levels[own] >= PARAGRAPH) | (self._ends[own] - self._heads[own] <= LONGEST_SECTION)
        own = own[~self._is_speech[own] & is_short]
        return _ranges(self._heads[own] + 1, self._ends[own])

    def with_rest_of_turns(self, passages: Integers) -> Integers:
        """Return these passages, and the rest of each long turn that one of them begins."""
        own = self._among(passages)
        own = own[self._is_speech[own]]
        return np.union1d(passages, _ranges(self._heads[own], self._ends[own])) if len(own) else passages

    def _among(self, passages: Integers) -> Integers:
        """Return the indexes into `_heads` of the heads among these passages."""
        if not len(self._heads):
            return self._heads
        nearest = self._heads.searchsorted(passages).clip(max=len(self._heads) - 1)
        return nearest[self._heads[nearest] == passages]


def _ranges(starts: Integers, stops: Integers) -> Integers:
    """Return the numbers of several ranges, one range after the other."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
