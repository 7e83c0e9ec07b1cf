"""Continuous batching: each step advances many turns, whatever their policies, in one forward pass."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from kvkeep.engine.scheduler import Scheduler
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model

T = TypeVar("T")


class Engine:
    """Not thread-safe. `EngineThread` runs one for many threads."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.turns: list[Turn] = []
        shape = model.shape
        # The last argument is `break_even`: the cache size at which attention costs as much as the rest of a layer.
        # Per token, the weights take about 10 * width**2 products, and attention 2 * heads * head_dim for each entry.
        self._scheduler = Scheduler(*model.backend.step_tokens, 5 * shape.width**2 // (shape.heads * shape.head_dim))

    def add(self, turn: Turn) -> None:
        _isolated(turn, turn.begin)
        if not turn.outcome:
            self.turns.append(turn)

    def run(self, turns: Iterable[Turn]) -> None:
        """Run the turns together until all have ended. If any failed, raise the first one's error."""
        turns = list(turns)
        for turn in turns:
            self.add(turn)
        while self.turns:
            self.step()
        for turn in turns:
            if turn.error:
                raise turn.error

    def step(self) -> None:
        """Read some tokens of each turn, and sample the next token for each turn that has read all of its own."""
        plan = self._plan()
        try:
            with self.model.decoder.in_use:
                self._read(plan)
                self._sample([turn for turn in plan if not turn.outcome and turn.caught_up()])
        except Exception as error:  # the forward pass itself failed, which all these turns share
            for turn in plan:
                if not turn.outcome:
                    turn.fail(error)
        self.turns = [turn for turn in self.turns if not turn.outcome]

    def _plan(self) -> dict[Turn, int]:
        """End the cancelled turns, and decide how many tokens each of the others reads in this step."""
        for turn in self.turns:
            if turn.cancelled:
                _isolated(turn, turn.abort)
        live = [turn for turn in self.turns if not turn.outcome]
        foreground = [turn for turn in live if not turn.request.background]
        demands = {turn: demand for turn in foreground or live if (demand := _isolated(turn, turn.demand))}
        counts = self._scheduler.plan(list(demands.values()), keep_short=not foreground)
        return dict(zip(demands, counts, strict=True))

    def _read(self, plan: dict[Turn, int]) -> None:
        """Stage a chunk for each turn, read all chunks in one forward pass, and only then add them to the caches."""
        chunks = {
            turn: chunk for turn, count in plan.items() if count and (chunk := _isolated(turn, turn.stage, count))
        }
        if not chunks:
            return
        hidden = self.model.decoder.read(list(chunks.values()))
        for turn, chunk in chunks.items():
            rows, hidden = hidden[: len(chunk.tokens)], hidden[len(chunk.tokens) :]
            _isolated(turn, turn.accept, chunk, rows)

    def _sample(self, turns: list[Turn]) -> None:
        for turn in turns:
            if not turn.request.max_tokens:
                _isolated(turn, turn.finish, "length")
        if turns := [turn for turn in turns if not turn.outcome]:
            logits = self.model.decoder.logits(np.array([turn.reader.hidden for turn in turns]))
            for turn, row in zip(turns, logits, strict=True):
                _isolated(turn, turn.sample, row)


def _isolated(turn: Turn, action: Callable[..., T], *arguments: object) -> T | None:
    """Do some of one turn's own work. If it raises, that turn fails and the others go on."""
    try:
        return action(*arguments)
    except Exception as error:
        turn.fail(error)
        return None
