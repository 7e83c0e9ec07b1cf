"""Which sessions advance by how many tokens in a step. It only counts."""

from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    room: int  # the most tokens that it can read in this step
    backlog: int  # all that it has left to read
    entries: int
    streaming: bool  # a client waits for its next token


class Scheduler:
    """Gives every stream its one token, and shares a limited amount of work among the turns that read prompts.

    The limit is small while streams are running, since they wait for the step to end. A prompt token costs more the
    more entries it attends to: `break_even` entries cost as much as all the rest of its forward pass.
    """

    def __init__(self, tokens_alone: int, tokens_beside_streams: int, break_even: int) -> None:
        self._tokens_alone, self._tokens_beside_streams = tokens_alone, tokens_beside_streams
        self._break_even = break_even
        self._oldest_first = False

    def plan(self, demands: Sequence[Demand], keep_short: bool = False) -> list[int]:
        """Return the tokens to read for each demand.

        They come oldest first. `keep_short` acts as if a stream waited.
        """
        counts = [int(demand.streaming) for demand in demands]
        streams = sum(counts)
        tokens = max(self._tokens_beside_streams, 2 * streams) if streams or keep_short else self._tokens_alone
        work_left = tokens * self._break_even
        # Steps alternate between oldest first and shortest first, so that neither long nor short prompts starve.
        self._oldest_first = not self._oldest_first
        prompts = [index for index, demand in enumerate(demands) if not demand.streaming]
        if not self._oldest_first:
            prompts.sort(key=lambda index: demands[index].backlog)
        for rank, index in enumerate(prompts):
            cost = self._break_even + demands[index].entries
            at_least = 0 if rank else 1  # so that every step makes progress
            counts[index] = min(demands[index].room, max(work_left // cost, at_least))
            work_left -= counts[index] * cost
        return counts
