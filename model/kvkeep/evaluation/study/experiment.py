"""The measurements behind `kvkeep study`: the policies it tries, and their loss and attention on each sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvkeep.evaluation.intervals import Samples
from kvkeep.evaluation.text_reader import Reading, losses
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Block, Full, Sink, Window

LENGTH = 128
WINDOW, SIZE = 16, 4  # the base window that pinned positions are added to, and the length of a pinned block
WINDOWS = 4, 8, 16, 20, 32, 64
FIRSTS = 1, 2, 4, 8, 16
STARTS = 0, 1, 4, 16, 30, 32, 60, 96
MIDDLE = 60
LATER = LENGTH // 2  # attention to position 0 is measured from this query on
# An early block is outside the window for more queries than a late one, which biases a comparison of the two.
# The control uses only the queries from this one on, for which every block is outside the window.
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
    losses: dict[Policy, Samples] = field(default_factory=dict)  # [sequences, queries]: next-token loss
    attention: dict[Policy, Samples] = field(default_factory=dict)  # [sequences, layers, positions]

    def loss(self, policy: Policy, queries_from: int = 0) -> Samples:
        """Return the mean loss over the queries from `queries_from` on, as [sequences]."""
        return self.losses[policy][:, queries_from:].mean(1)

    def sink_mass(self) -> Samples:
        """Return the attention on position 0 with nothing evicted, as [sequences, layers]."""
        return self.attention[FULL][..., 0]

    def block_mass(self, start: int) -> Samples:
        """Return the attention on the kept block that begins at `start`, as [sequences, layers]."""
        return self.attention[block(start)][..., start : start + SIZE].sum(-1)


UNIFORM_SINK_MASS = float(np.mean(1 / np.arange(LATER + 1, LENGTH + 1)))
UNIFORM_BLOCK_MASS = SIZE / (SIZE + WINDOW)


def measure(model: Model, sequences: Sequence[Sequence[int]], advance: Callable[[int], None]) -> Measurements:
    """Read each sequence once under each policy, which gives both its losses and its attention.

    `advance` reports progress: it is called with the number of tokens just read.
    """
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
