"""kvkeep as a contestant. Its time includes planning, eviction, sampling and detokenising."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvkeep.backends.base import Floats
from kvkeep.engine.engine import Engine
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.session import Session
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model
from kvkeep.policies.registry import Registry
from kvkeep_server.tools.bench.contestant import Trial


class Own:
    def __init__(self, model: Model, policy: str = "full", sampling: Sampling | None = None) -> None:
        self._model, self._policy, self._sampling = model, Registry().parse(policy), sampling or Sampling()

    def _turn(self, session: Session, prompt: list[int], **options: Any) -> Turn:
        request = TurnRequest(prompt, self._policy, ignore_eos=True, sampling=self._sampling, **options)
        return Turn(self._model, session, request)

    def decoding(self, prompts: Sequence[list[int]], count: int) -> Trial:
        sessions = [Session() for _ in prompts]
        Engine(self._model).run(map(self._turn, sessions, prompts))

        def trial() -> float:
            # The first token needs no step, since the prompt has been read.
            turns = [self._turn(session.copy(), [], max_tokens=count + 1) for session in sessions]
            Engine(self._model).run(turns)
            return count * len(turns) / (turns[-1].tokens[-1].time - turns[-1].tokens[0].time)

        return trial

    def replying(self, prompt: list[int], count: int, speculate: bool) -> Trial:
        """One stream, until the model ends it or has made `count` tokens."""
        Engine(self._model).run([self._turn(session := Session(), prompt)])

        def trial() -> float:
            request = TurnRequest([], self._policy, max_tokens=count, sampling=self._sampling)
            Engine(self._model, speculate).run([turn := Turn(self._model, session.copy(), request)])
            return (len(turn.tokens) - 1) / (turn.tokens[-1].time - turn.tokens[0].time or 1)

        return trial

    def reading(self, prompt: list[int]) -> Trial:
        def trial() -> float:
            began = time.perf_counter()
            Engine(self._model).run([self._turn(Session(), prompt, max_tokens=1)])
            return len(prompt) / (time.perf_counter() - began)

        return trial

    def logits(self, tokens: list[int]) -> Floats:
        rows: list[Floats] = []
        Engine(self._model).run([self._turn(Session(), tokens, observer=lambda _, logits: rows.append(logits.copy()))])
        return np.concatenate(rows)

    def written(self, opening: list[int], count: int) -> list[int]:
        Engine(self._model).run([turn := self._turn(Session(), opening, max_tokens=count - len(opening))])
        return turn.session.log.tokens.tolist()

    def gaps(self, own: list[int], beside: list[int] | None, percentile: float) -> Trial:
        """Milliseconds between a stream's tokens: alone, or for as long as another session reads `beside`."""
        Engine(self._model).run([self._turn(session := Session(), own)])

        def trial() -> float:
            engine, stream = Engine(self._model), self._turn(session.copy(), [], max_tokens=10**6 if beside else 128)
            engine.add(stream)
            engine.step()
            if beside:
                engine.add(reading := self._turn(Session(), beside, max_tokens=1))
                reading.on_end = lambda: setattr(stream, "cancelled", True)
            engine.run([])
            gaps = [later.time - earlier.time for earlier, later in itertools.pairwise(stream.tokens)]
            return 1000 * float(np.percentile(gaps, percentile))

        return trial
