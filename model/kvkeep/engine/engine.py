"""Continuous batching: each step advances many turns, whatever their policies, in one forward pass."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from kvkeep.backends.base import Chunk, Floats
from kvkeep.engine.scheduler import Scheduler
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model

T = TypeVar("T")
Drafted = dict[Turn, tuple[Chunk, Floats]]  # each chunk that has drafts, with its hidden states
DRAFTING_ROWS = 8  # a step has drafts only up to this many tokens in all; beyond that, each costs as much as a real one


class Engine:
    """Advances a batch of turns, one forward pass at a time. It is not thread-safe: see `EngineThread`."""

    def __init__(self, model: Model, speculate: bool = False) -> None:
        self.model, self._speculate = model, speculate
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
        """Run one forward pass over the running turns, and sample a token for each that has read its whole log."""
        counts = self._schedule()
        try:
            with self.model.decoder.in_use:
                drafted = self._read(counts)
                ready = [turn for turn in counts if not turn.outcome and turn not in drafted and turn.caught_up()]
                self._sample(ready, drafted)
        except Exception as error:  # the forward pass itself failed, which all these turns share
            for turn in counts:
                if not turn.outcome:
                    turn.fail(error)
        paused = [turn for turn in self.turns if turn.must_pause]
        self.turns = [turn for turn in self.turns if not turn.outcome and turn not in paused]
        for turn in paused:
            _isolated(turn, turn.pause)

    def _schedule(self) -> dict[Turn, int]:
        """End the cancelled turns, and decide how many tokens each of the others reads in this step."""
        for turn in self.turns:
            if turn.cancelled:
                _isolated(turn, turn.abort)
        live = [turn for turn in self.turns if not turn.outcome]
        foreground = [turn for turn in live if not turn.is_background]
        demands = {turn: demand for turn in foreground or live if (demand := _isolated(turn, turn.demand))}
        counts = self._scheduler.plan(list(demands.values()), keep_short=not foreground)
        return dict(zip(demands, counts, strict=True))

    def _read(self, counts: dict[Turn, int]) -> Drafted:
        """Stage a chunk for each turn, read all chunks in one forward pass, and only then add them to the caches.

        Chunks with drafts are returned instead, since sampling decides how much of them is kept.
        """
        most_drafts = max(0, DRAFTING_ROWS - sum(counts.values())) // max(1, len(counts)) if self._speculate else 0
        staged = ((turn, _isolated(turn, turn.stage, count, most_drafts)) for turn, count in counts.items() if count)
        chunks, drafted = {turn: chunk for turn, chunk in staged if chunk}, Drafted()
        if not chunks:
            return drafted
        hidden = self.model.decoder.read(list(chunks.values()))
        for turn, chunk in chunks.items():
            rows, hidden = hidden[: len(chunk.tokens)], hidden[len(chunk.tokens) :]
            if turn.has_drafts:
                drafted[turn] = chunk, rows
            else:
                _isolated(turn, turn.accept, chunk, rows)
        return drafted

    def _sample(self, turns: list[Turn], drafted: Drafted) -> None:
        for turn in turns:
            if not turn.plan.generation.max_tokens:
                _isolated(turn, turn.finish, "length")
        turns = [turn for turn in turns if not turn.outcome]
        rows: list[Floats | None] = [turn.reader.hidden for turn in turns if turn.reader]
        rows += [row for _, own in drafted.values() for row in own]
        if not rows:
            return
        logits, first = self.model.decoder.logits(np.array(rows)), len(turns)
        for turn, row in zip(turns, logits, strict=False):
            _isolated(turn, turn.sample, row)
        for turn, (chunk, hidden) in drafted.items():
            _isolated(turn, turn.check_drafts, chunk, hidden, logits[first : (first := first + len(hidden))])


def _isolated(turn: Turn, action: Callable[..., T], *arguments: object) -> T | None:
    """Call `action` and return its result. If it raises, fail only this turn and return None."""
    try:
        return action(*arguments)
    except Exception as error:
        turn.fail(error)
        return None
