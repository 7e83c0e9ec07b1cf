"""Measures what eviction costs on live traffic: some turns are scored again in idle time, with nothing evicted."""

import asyncio
import random
from collections import deque
from statistics import fmean
from typing import NamedTuple

from kvkeep.engine.turn import Turn, plain_turn
from kvkeep.policies.positional import Full
from kvkeep_server.residents.resident import Resident
from kvkeep_server.resources import Resources

AUDIT_TOKENS = 2048
BACKLOG = 16  # on a busy server the oldest samples are dropped


class Sample(NamedTuple):
    """The end of a turn that is to be scored again."""

    policy: str
    tokens: list[int]  # the log's newest
    logprobs: list[float]  # of the last of them, as they were served


class Auditor:
    """Keeps samples of finished turns, and scores them whenever no other turn is running."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._share = resources, resources.settings.audit
        self._memory, self._admission = resources.memory, resources.admission
        self._reach = min(AUDIT_TOKENS, resources.model.shape.context)
        self._samples: deque[Sample] = deque(maxlen=BACKLOG)

    def chooses(self) -> bool:
        return random.random() < self._share

    def add(self, turn: Turn) -> None:
        # A turn that saw more than the audit would, or saw recalled text, has no fair reference.
        remembers_more = turn.model.shape.has_delta_layers and len(turn.log.tokens) > self._reach
        if turn.tokens and turn.tokens[-1].entries < self._reach and not turn.recalls and not remembers_more:
            served = [token.logprob for token in turn.tokens[-self._reach // 2 :]]
            self._samples.append(Sample(turn.plan.policy.name, turn.log.tokens[-self._reach :].tolist(), served))

    @property
    def _idle(self) -> bool:
        return not (self._admission.running or self._admission.waiting)

    async def run(self) -> None:
        while self._share:
            await asyncio.sleep(0.1)
            while self._samples and self._idle:
                await self._score(self._samples.popleft())

    async def _score(self, sample: Sample) -> None:
        resident, context = Resident(in_use=True), len(sample.tokens) - len(sample.logprobs)
        turn = plain_turn(self._resources.model, Full(), sample.tokens, observe_from=context)
        turn.is_background = True
        # Idle sessions fill the cap sooner or later, so an audit may drop their K/V as any turn may.
        memory, size = self._memory, turn.peak_bytes()
        while (may_run := self._idle and memory.could_make_room(size)) and not memory.make_room(resident, size):
            await asyncio.sleep(0.01)  # for a snapshot to be written
        if not may_run:
            return
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        turn.on_leave = lambda: loop.call_soon_threadsafe(ended.set)
        self._memory.charge(resident, size)
        self._admission.background = turn
        self._resources.engine.submit(turn)
        await ended.wait()
        self._admission.background = None
        turn.release()
        self._memory.drop(resident)
        self._admission.wake()
        if turn.outcome == "length" and turn.scorer:
            # The tokens were drawn from the served distribution, so this estimates its KL from the reference.
            # A histogram's sum must not fall, and so a turn that was lucky counts as zero.
            gap = fmean(sample.logprobs) - fmean(turn.scorer.logprobs)
            self._resources.metrics.eviction_cost.labels(sample.policy).observe(max(0.0, gap))
