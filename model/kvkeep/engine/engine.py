"""Continuous batching: each step advances many turns, whatever their policies, in one forward pass."""

from collections.abc import Callable, Iterable

import numpy as np

from kvkeep.backends.base import Chunk, Floats
from kvkeep.engine.scheduler import Demand, Scheduler
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model

OBSERVED_ROWS = 48  # logits are large, so a prompt's are made this many at a time


class Engine:
    """Not thread-safe: `EngineThread` runs one for a server."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.turns: list[Turn] = []
        shape = model.shape
        # A layer has about 10 * width**2 weights, and attention takes 2 * heads * head_dim products an entry.
        self._scheduler = Scheduler(*model.backend.step_tokens, 5 * shape.width**2 // (shape.heads * shape.head_dim))

    def add(self, turn: Turn) -> None:
        if _alone(turn, turn.begin):
            self.turns.append(turn)

    def run(self, turns: Iterable[Turn]) -> None:
        """Take the turns to their ends together, and raise the first one's error, if any failed."""
        turns = list(turns)
        for turn in turns:
            self.add(turn)
        while self.turns:
            self.step()
        for turn in turns:
            if turn.error:
                raise turn.error

    def step(self) -> None:
        plan = self._plan()
        try:
            with self.model.decoder.in_use:
                self._read([(turn, count) for turn, count in plan if count])
                self._sample([turn for turn, _ in plan if not turn.outcome and turn.caught_up()])
        except Exception as error:
            for turn, _ in plan:
                if not turn.outcome:
                    turn.fail(error)
        self.turns = [turn for turn in self.turns if not turn.outcome]

    def _plan(self) -> list[tuple[Turn, int]]:
        for turn in self.turns:
            if turn.cancelled:
                _alone(turn, turn.abort)
        live = [turn for turn in self.turns if not turn.outcome]
        foreground = [turn for turn in live if not turn.request.background]
        demands: dict[Turn, Demand] = {}
        for turn in foreground or live:
            try:
                demands[turn] = turn.demand()
            except Exception as error:
                turn.fail(error)
        return list(zip(demands, self._scheduler.plan(list(demands.values()), hurry=not foreground), strict=True))

    def _read(self, plan: list[tuple[Turn, int]]) -> None:
        if not plan:
            return
        begins = [turn.reader.position for turn, _ in plan]
        chunks: list[Chunk] = [turn.reader.take(count) for turn, count in plan]
        hidden, first = self.model.decoder.read(chunks), 0
        for (turn, count), begin in zip(plan, begins, strict=True):
            rows, first = hidden[first : first + count], first + count
            turn.reader.hidden = rows[-1].copy()
            if wanted := turn.observed(begin, turn.reader.position):
                self._observe(turn, wanted.start + 1, rows[wanted.start - begin : wanted.stop - begin])

    def _observe(self, turn: Turn, position: int, hidden: Floats) -> None:
        assert turn.request.observer
        try:
            for first in range(0, len(hidden), OBSERVED_ROWS):
                turn.request.observer(
                    position + first, self.model.decoder.logits(hidden[first : first + OBSERVED_ROWS])
                )
        except Exception as error:
            turn.fail(error)

    def _sample(self, turns: list[Turn]) -> None:
        for turn in turns:
            if not turn.request.max_tokens:
                turn.finish("length")
        if turns := [turn for turn in turns if not turn.outcome]:
            logits = self.model.decoder.logits(np.array([turn.reader.hidden for turn in turns]))
            for turn, row in zip(turns, logits, strict=True):
                _alone(turn, turn.sample, row)


def _alone(turn: Turn, action: Callable[..., None], *arguments: object) -> bool:
    """A fault in one turn's own work fails that turn and no other."""
    try:
        action(*arguments)
    except Exception as error:
        turn.fail(error)
    return not turn.outcome
