"""The entries that a cache never evicts."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers


class Pinned:
    """The entries that must not be evicted, as read indices. Some may not have been read yet.

    A positional policy has room for its own pins beside its window. Those that requests add take room from the window.
    """

    def __init__(self, by_policy: Iterable[range], by_request: Iterable[range] = ()) -> None:
        self.by_policy = list(by_policy)
        requested = np.array([at for span in by_request for at in span], np.int64)
        self.by_request = requested[~self._covered_by_policy(requested)]

    def covers(self, read_indices: Integers) -> NDArray[np.bool_]:
        covered = self._covered_by_policy(read_indices)
        return covered | np.isin(read_indices, self.by_request) if len(self.by_request) else covered

    def aged(self, read_indices: Integers) -> Integers:
        """Subtract from each index the tokens that requests have pinned before it, since those shrink the window."""
        return read_indices - self.by_request.searchsorted(read_indices)

    def _covered_by_policy(self, read_indices: Integers) -> NDArray[np.bool_]:
        covered = np.zeros(len(read_indices), bool)
        for span in self.by_policy:
            covered |= (span.start <= read_indices) & (read_indices < span.stop)
        return covered
