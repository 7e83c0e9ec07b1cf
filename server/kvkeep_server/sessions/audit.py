"""The live measure of what eviction costs: some turns are scored again in idle time, with nothing evicted."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.scoring import Scorer
from kvkeep.engine.thread import EngineThread
from kvkeep.engine.turn import Turn
from kvkeep.policies.positional import Full
from kvkeep_server.metrics import Metrics
from kvkeep_server.sessions.admission import Admission
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Record

AUDIT_TOKENS = 2048
BACKLOG = 16  # on a busy server the oldest samples are dropped


@dataclass(frozen=True)
class Sample:
    policy: str
    tokens: list[int]  # the log's newest
    logprobs: list[float]  # of the last of them, as they were served


class Auditor:
    def __init__(
        self,
        share: float,
        toolkit: Toolkit,
        engine: EngineThread,
        memory: Memory,
        admission: Admission,
        metrics: Metrics,
    ) -> None:
        self._share, self._toolkit, self._engine = share, toolkit, engine
        self._memory, self._admission, self._metrics = memory, admission, metrics
        self._reach = min(AUDIT_TOKENS, toolkit.model.shape.context)
        self._samples: deque[Sample] = deque(maxlen=BACKLOG)

    def chooses(self) -> bool:
        return random.random() < self._share

    def add(self, turn: Turn) -> None:
        # A turn that saw more than the audit would, or saw recalled text, has no fair reference.
        if turn.tokens and turn.tokens[-1].entries < self._reach and not turn.request.recall:
            served = [token.logprob or 0.0 for token in turn.tokens[-self._reach // 2 :]]
            self._samples.append(Sample(turn.policy.name, turn.session.log.tokens[-self._reach :].tolist(), served))

    @property
    def _idle(self) -> bool:
        return not (self._admission.running or self._admission.waiting)

    async def run(self) -> None:
        while self._share:
            await asyncio.sleep(0.1)
            while self._samples and self._idle:
                await self._score(self._samples.popleft())

    async def _score(self, sample: Sample) -> None:
        record = Record(Conversation(self._toolkit), in_use=True)
        scorer, context = Scorer(sample.tokens), len(sample.tokens) - len(sample.logprobs)
        request = TurnRequest(sample.tokens, Full(), observer=scorer, observe_after=context, background=True)
        turn = Turn(self._toolkit.model, record.session, request)
        # Idle sessions fill the cap sooner or later, so an audit may drop their K/V as any turn may.
        memory = self._memory
        size = turn.peak_bytes()
        while (may_run := self._idle and memory.could_make_room(size)) and not memory.make_room(record, size):
            await asyncio.sleep(0.01)  # for a snapshot to be written
        if not may_run:
            return
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        turn.on_end = lambda: loop.call_soon_threadsafe(ended.set)
        self._memory.charge(record, size)
        self._admission.background = turn
        self._engine.submit(turn)
        await ended.wait()
        self._admission.background = None
        self._memory.drop(record)
        self._admission.wake()
        if turn.outcome == "length":
            # The tokens were drawn from the served distribution, so this estimates its KL from the reference.
            # A histogram's sum must not fall, and so a turn that was lucky counts as zero.
            gap = fmean(sample.logprobs) - fmean(scorer.logprobs)
            self._metrics.eviction_cost.labels(sample.policy).observe(max(0.0, gap))
