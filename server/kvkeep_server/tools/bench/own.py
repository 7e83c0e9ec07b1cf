"""kvkeep's engine alone, for the rows that compare kvkeep with itself. Peers are compared with `served.py`."""

import itertools
from collections.abc import Sequence

import numpy as np

from kvkeep.backends.base import Floats
from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.snapshot import Snapshot
from kvkeep.engine.turn import Turn, plain_turn
from kvkeep.models.load import Model
from kvkeep.policies.registry import Registry
from kvkeep_server.tools.bench.contestant import Trial


class Own:
    def __init__(self, model: Model, policy: str = "full", sampling: Sampling | None = None) -> None:
        self._model, self._policy, self._sampling = model, Registry().parse(policy), sampling or Sampling()

    def _turn(self, prompt: list[int], count: int, after: Snapshot | None = None, ignore_eos: bool = True) -> Turn:
        generation = Generation(count, self._sampling, ignore_eos=ignore_eos)
        return plain_turn(self._model, self._policy, prompt, generation, after)

    def _read(self, *prompts: list[int]) -> list[Snapshot | None]:
        Engine(self._model).run(turns := [self._turn(prompt, 0) for prompt in prompts])
        return [turn.snapshot() for turn in turns]

    def decoding(self, prompts: Sequence[list[int]], count: int) -> Trial:
        snapshots = self._read(*prompts)

        def trial() -> float:
            # The first token needs no step, since the prompt has been read.
            Engine(self._model).run(turns := [self._turn([], count + 1, each) for each in snapshots])
            return count * len(turns) / (turns[-1].tokens[-1].time - turns[-1].tokens[0].time)

        return trial

    def replying(self, prompt: list[int], count: int, speculate: bool) -> Trial:
        """One stream, until the model ends it or has made `count` tokens."""
        [snapshot] = self._read(prompt)

        def trial() -> float:
            Engine(self._model, speculate).run([turn := self._turn([], count, snapshot, ignore_eos=False)])
            return (len(turn.tokens) - 1) / (turn.tokens[-1].time - turn.tokens[0].time or 1)

        return trial

    def logits(self, tokens: list[int]) -> Floats:
        turn, rows = plain_turn(self._model, self._policy, tokens, observe_from=1), list[Floats]()
        turn.observer = lambda _, logits: rows.append(logits.copy())
        Engine(self._model).run([turn])
        return np.concatenate(rows)

    def written(self, opening: list[int], count: int) -> list[int]:
        Engine(self._model).run([turn := self._turn(opening, count - len(opening))])
        return turn.log.tokens.tolist()

    def gaps(self, own: list[int], beside: list[int] | None, percentile: float) -> Trial:
        """Milliseconds between a stream's tokens: alone, or for as long as another session reads `beside`."""
        [snapshot] = self._read(own)

        def trial() -> float:
            engine, stream = Engine(self._model), self._turn([], 10**6 if beside else 128, snapshot)
            engine.add(stream)
            engine.step()
            if beside:
                engine.add(reading := self._turn(beside, 1))
                reading.on_leave = lambda: setattr(stream, "cancelled", True)
            engine.run([])
            gaps = [later.time - earlier.time for earlier, later in itertools.pairwise(stream.tokens)]
            return 1000 * float(np.percentile(gaps, percentile))

        return trial
