"""The entries that a cache never evicts."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Integers


class Pinned:
    """In read indices, some of which may not have been read yet.

    A positional policy has room for its own pins beside its window. Those that requests add take room from the window.
    """

    def __init__(self, by_policy: range, by_request: Iterable[range] = ()) -> None:
        self.by_policy = by_policy
        self.by_request = np.array([at for span in by_request for at in span if at not in by_policy], np.int64)

    def covers(self, read_indices: Integers) -> NDArray[np.bool_]:
        covered = (self.by_policy.start <= read_indices) & (read_indices < self.by_policy.stop)
        return covered | np.isin(read_indices, self.by_request) if len(self.by_request) else covered

    def aged(self, read_indices: Integers) -> Integers:
        """Subtract from each index the tokens that requests have pinned before it, since those shrink the window."""
        return read_indices - self.by_request.searchsorted(read_indices)
