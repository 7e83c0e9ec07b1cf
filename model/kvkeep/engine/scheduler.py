"""Which sessions advance by how many tokens in a step. It only counts."""

from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    room: int  # the most tokens that it can read in this step
    backlog: int  # all that it has left to read
    entries: int
    streaming: bool  # a client waits for its next token


class Scheduler:
    """Every stream gets its token. Prompts share a limit, which is small while streams wait for the step to end.

    A token costs more the more entries it attends to: twice as much at `parity` entries.
    """

    def __init__(self, alone: int, beside_streams: int, parity: int) -> None:
        self._alone, self._beside_streams, self._parity = alone, beside_streams, parity
        self._oldest_first = False

    def plan(self, demands: Sequence[Demand], hurry: bool = False) -> list[int]:
        """`demands` are oldest first. `hurry` keeps the step short although no stream waits."""
        counts = [int(demand.streaming) for demand in demands]
        streams = sum(counts)
        left = self._parity * (max(self._beside_streams, 2 * streams) if streams or hurry else self._alone)
        # Alternating lets short prompts pass long ones, and still no flood of either kind starves the other.
        self._oldest_first = not self._oldest_first
        prompts = [index for index, demand in enumerate(demands) if not demand.streaming]
        if not self._oldest_first:
            prompts.sort(key=lambda index: demands[index].backlog)
        for rank, index in enumerate(prompts):
            cost = self._parity + demands[index].entries
            counts[index] = min(demands[index].room, max(left // cost, 0 if rank else 1))
            left -= counts[index] * cost
        return counts
