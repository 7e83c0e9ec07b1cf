"""A session's log: the truth from which its cache is derived."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.policies.base import Policy

Span = tuple[int, int]  # [start, end) in stream positions


@dataclass(frozen=True)
class Switch:
    """From position `at` on, `policy` holds. A rebuild reads the stream from its start under it, without recalls."""

    at: int
    policy: Policy
    rebuild: bool = False


@dataclass(frozen=True)
class Recall:
    """Before position `at`, `tokens` are read: the text of `spans`, and whatever frames it."""

    at: int
    spans: tuple[Span, ...]
    tokens: "array[int]"


Event = Switch | Recall


@dataclass
class Log:
    """Events are in the order in which they apply. The first is a rebuild at position 0."""

    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    events: list[Event] = field(default_factory=list)

    def copy(self) -> "Log":
        return Log(self.tokens[:], self.events[:])

    def truncate(self, tokens: int, events: int) -> None:
        del self.tokens[tokens:], self.events[events:]

    def last_rebuild(self, since: int = 0) -> int | None:
        """The index of the last rebuild among the events from `since` on."""
        indexes = reversed(range(since, len(self.events)))
        return next((index for index in indexes if getattr(self.events[index], "rebuild", False)), None)

    @property
    def policy(self) -> Policy | None:
        return next((event.policy for event in reversed(self.events) if isinstance(event, Switch)), None)


class Detours:
    """The recalls that a cache has read, which make its ticks run ahead of the stream's positions."""

    def __init__(self) -> None:
        self._recalls: list[Recall] = []
        self._positions, self._ticks = array("q"), array("q")  # where each begins
        self._totals = array("q", [0])  # the tokens recalled before each, and in all

    def add(self, recall: Recall) -> None:
        self._recalls.append(recall)
        self._positions.append(recall.at)
        self._ticks.append(recall.at + self._totals[-1])
        self._totals.append(self._totals[-1] + len(recall.tokens))

    def tick(self, position: int) -> int:
        return position + self._totals[int(np.searchsorted(self._positions, position, "right"))]

    def positions(self, ticks: Integers) -> Integers:
        """Each tick's stream position, or -1 for a recalled token."""
        begun = np.searchsorted(self._ticks, ticks, "right")
        positions = ticks - np.frombuffer(self._totals, np.int64)[begun]
        if not self._recalls:
            return positions
        return np.where((begun > 0) & (positions < np.frombuffer(self._positions, np.int64)[begun - 1]), -1, positions)

    def tokens(self, ticks: Integers, log: Log) -> list[int]:
        last = np.searchsorted(self._ticks, ticks, "right") - 1
        return [
            log.tokens[position] if position >= 0 else self._recalls[index].tokens[tick - self._ticks[index]]
            for tick, position, index in zip(ticks, self.positions(ticks), last, strict=True)
        ]


def spans_of(positions: Integers) -> list[Span]:
    """The runs in rising positions."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
