"""The founding experiment's measurements: which caches it tries, and what each does to every sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Block, Full, Sink, Window
from kvkeep.quality.intervals import Samples
from kvkeep.quality.reading import Reading, losses

LENGTH = 128
WINDOW, SIZE = 16, 4  # the window that kept positions are added to, and the positions in a kept block
WINDOWS = 4, 8, 16, 20, 32, 64
FIRSTS = 1, 2, 4, 8, 16
STARTS = 0, 1, 4, 16, 30, 32, 60, 96
MIDDLE = 60
LATER = LENGTH // 2  # the first query whose attention to position 0 counts
# An early block lies outside the window for more queries than a late one. From this query on, all of them do.
CONTROL = max(STARTS) + SIZE + WINDOW - 1


def window(size: int = WINDOW) -> Policy:
    return Window(window=size)


def first(count: int) -> Policy:
    return Sink(first=count, window=WINDOW)


def block(start: int) -> Policy:
    return Block(start=start, size=SIZE, window=WINDOW) if start else first(SIZE)


FULL = Full()
POLICIES = list(dict.fromkeys([FULL, *map(window, WINDOWS), *map(first, FIRSTS), *map(block, STARTS)]))
ATTENTION_FROM = {FULL: LATER} | dict.fromkeys(map(block, STARTS), CONTROL)


@dataclass
class Measurements:
    losses: dict[Policy, Samples] = field(default_factory=dict)  # [sequences, queries]: of the token after the query
    attention: dict[Policy, Samples] = field(default_factory=dict)  # [sequences, layers, positions]

    def loss(self, policy: Policy, queries_from: int = 0) -> Samples:
        """[sequences]"""
        return self.losses[policy][:, queries_from:].mean(1)

    def sink_mass(self) -> Samples:
        """[sequences, layers]: on position 0, with nothing evicted."""
        return self.attention[FULL][..., 0]

    def block_mass(self, start: int) -> Samples:
        """[sequences, layers]"""
        return self.attention[block(start)][..., start : start + SIZE].sum(-1)


UNIFORM_SINK_MASS = float(np.mean(1 / np.arange(LATER + 1, LENGTH + 1)))
UNIFORM_BLOCK_MASS = SIZE / (SIZE + WINDOW)


def measure(model: Model, sequences: Sequence[Sequence[int]], advance: Callable[[int], None]) -> Measurements:
    """One reading gives a policy's losses and its attention. `advance` is told of the tokens read."""
    found = Measurements()
    for policy in POLICIES:
        rows, attention = [], []
        for tokens in sequences:
            reading = Reading(model, policy, tokens)
            reading.read(ATTENTION_FROM.get(policy, LENGTH))
            if policy in ATTENTION_FROM:
                attention.append(reading.read_attention())
            rows.append(losses(model, reading.hidden[:-1], tokens[1:]).numpy())
            advance(LENGTH)
        found.losses[policy], found.attention[policy] = np.array(rows), np.array(attention, np.float64)
    return found
