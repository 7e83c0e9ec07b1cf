"""Converts between positions in the stream and a cache's read indices. Recalls and skims make them differ."""

from array import array
from bisect import bisect_right

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.engine.log import Log, Recall, Skim
from kvkeep.spans import Span, merged

RECALLED = -1  # the position given for a recalled token, which is not part of the stream


def as_spans(positions: Integers) -> list[Span]:
    """Join ascending positions into [start, end) spans. Recalled tokens are left out."""
    positions = positions[positions != RECALLED]
    starts, lasts = np.diff(positions, prepend=-2) != 1, np.diff(positions, append=-1) != 1
    return list(zip(positions[starts].tolist(), (positions[lasts] + 1).tolist(), strict=True))


class ReadOrder:
    """The order in which a cache read its tokens, which maps between positions and read indices.

    The order is a list of runs. A run is a stretch of the stream, or the tokens of one recall.
    """

    def __init__(self) -> None:
        # For each run: its first read index, the position at which it begins, and its recall if it is one.
        self._read_indices, self._positions = array("q", [0]), array("q", [0])
        self._recalls: list[Recall | None] = [None]
        self._is_recall = array("b", [False])

    @classmethod
    def of(cls, log: Log, applied: int) -> "ReadOrder":
        """Return the read order of a cache that has applied the log's first `applied` events."""
        order = cls()
        for event in log.events[log.last_rebuild(until=applied) : applied]:
            if isinstance(event, Recall | Skim):
                order.add(event)
        return order

    @property
    def is_plain(self) -> bool:
        """Whether nothing was recalled or skimmed, so that each read index is a position."""
        return len(self._positions) == 1

    def copy(self) -> "ReadOrder":
        order = ReadOrder()
        vars(order).update({name: runs[:] for name, runs in vars(self).items()})
        return order

    def add(self, event: Recall | Skim) -> None:
        start = self.read_index(event.at)
        if isinstance(event, Skim):
            self._add_run(start, event.end, None)
        else:
            self._add_run(start, event.at, event)
            self._add_run(start + len(event.tokens), event.at, None)

    def read_index(self, position: int) -> int:
        """Convert a position to a read index. A skimmed position gets the index of the next token that was read."""
        return self._index_in_run(bisect_right(self._positions, position) - 1, position)

    def read_ranges(self, span: Span) -> list[range]:
        """Convert a span of positions to ranges of read indices, leaving out skimmed tokens and recalled text."""
        runs = range(bisect_right(self._positions, span[0]) - 1, bisect_right(self._positions, span[1]))
        return [range(*(self._index_in_run(run, edge) for edge in span)) for run in runs if not self._is_recall[run]]

    def recalled_spans(self, read_indices: Integers) -> list[Span]:
        """Return the source spans of every recall that has a token among these read indices."""
        recalls = (self._recalls[run] for run in np.unique(self._runs(read_indices)).tolist())
        return merged(span for recall in recalls if recall for span in recall.spans)

    def positions(self, read_indices: Integers) -> Integers:
        runs = self._runs(read_indices)
        offsets = np.frombuffer(self._positions, np.int64)[runs] - np.frombuffer(self._read_indices, np.int64)[runs]
        return np.where(np.frombuffer(self._is_recall, bool)[runs], RECALLED, read_indices + offsets)

    def spans(self, read_indices: Integers) -> list[Span]:
        """Convert ascending read indices to spans of positions, leaving out recalled tokens."""
        return as_spans(self.positions(read_indices))

    def tokens(self, read_indices: Integers, log: Log) -> list[int]:
        tokens = []
        for index, run in zip(read_indices.tolist(), self._runs(read_indices).tolist(), strict=True):
            offset, recall = index - self._read_indices[run], self._recalls[run]
            tokens.append(recall.tokens[offset] if recall else log.tokens[self._positions[run] + offset])
        return tokens

    def _index_in_run(self, run: int, position: int) -> int:
        index = self._read_indices[run] + max(0, position - self._positions[run])
        return min(index, self._read_indices[run + 1]) if run + 1 < len(self._read_indices) else index

    def _runs(self, read_indices: Integers) -> Integers:
        return np.frombuffer(self._read_indices, np.int64).searchsorted(read_indices, "right") - 1

    def _add_run(self, read_index: int, position: int, recall: Recall | None) -> None:
        self._read_indices.append(read_index)
        self._positions.append(position)
        self._recalls.append(recall)
        self._is_recall.append(recall is not None)
