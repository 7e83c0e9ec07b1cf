"""Decides how many tokens each turn reads in a step. It works on counts alone, and never touches a model or cache."""

from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    room: int  # the most tokens that it can read in this step
    backlog: int  # all that it has left to read
    entries: int
    is_generating: bool  # it has read its prompt, and reads one sampled token in each step


class Scheduler:
    """Gives each generating turn its one token, and shares a limited amount of prefill among the other turns.

    The limit is small while any turn is generating, since its next token waits for the whole step. A prompt token
    costs more the more entries it attends to: attending to `break_even` entries costs as much as the rest of its
    forward pass.
    """

    def __init__(self, tokens_alone: int, tokens_beside_streams: int, break_even: int) -> None:
        self._tokens_alone, self._tokens_beside_streams = tokens_alone, tokens_beside_streams
        self._break_even = break_even
        self._oldest_first = False

    def plan(self, demands: Sequence[Demand], keep_short: bool = False) -> list[int]:
        """Return the tokens to read for each demand.

        `demands` must be ordered oldest turn first. `keep_short` applies the small limit even if no turn is generating.
        """
        counts = [int(demand.is_generating) for demand in demands]
        streams = sum(counts)
        tokens = max(self._tokens_beside_streams, 2 * streams) if streams or keep_short else self._tokens_alone
        work_left = tokens * self._break_even
        # Steps alternate between oldest first and shortest first, so that neither long nor short prompts starve.
        self._oldest_first = not self._oldest_first
        prompts = [index for index, demand in enumerate(demands) if not demand.is_generating]
        if not self._oldest_first:
            prompts.sort(key=lambda index: demands[index].backlog)
        for rank, index in enumerate(prompts):
            cost = self._break_even + demands[index].entries
            at_least = 0 if rank else 1  # so that every step makes progress
            counts[index] = min(demands[index].room, max(work_left // cost, at_least))
            work_left -= counts[index] * cost
        return counts
