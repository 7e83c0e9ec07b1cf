"""The operations on a session other than generating: rewind, pin, score, search, and list its heads."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from kvkeep.engine.turn import Turn
from kvkeep.session.heads import HeadsReply, list_heads
from kvkeep.session.live import LiveSession
from kvkeep.session.pins import plan_pin, plan_unpin
from kvkeep.session.plan import Plan, plan_reading, plan_rewind
from kvkeep.session.reply_plan import history_tokens
from kvkeep.session.requests import Generate
from kvkeep.session.results import ScoreReply
from kvkeep.session.score import plan_score, score_reply
from kvkeep.session.search import SearchReply, search
from kvkeep.session.state import State
from kvkeep_server.residents.resident import Resident
from kvkeep_server.resources import Resources
from kvkeep_server.sessions.by_id import SessionsById
from kvkeep_server.store.base import Key
from kvkeep_server.turns.job import Job
from kvkeep_server.turns.runner import Runner


class Operations:
    """The operations on a session. Each locks the session, and runs a planned turn if it needs one."""

    def __init__(self, resources: Resources, by_id: SessionsById) -> None:
        self._resources, self._toolkit, self._model, self._by_id = resources, resources.toolkit, resources.model, by_id

    async def rewind(self, job: Job, key: Key, position: int | None, messages: int | None) -> None:
        await self._change(job, key, partial(plan_rewind, self._model.tokenizer, position=position, messages=messages))

    async def pin(self, job: Job, key: Key, start: int, end: int | None, skim: int | None) -> None:
        await self._change(job, key, partial(plan_pin, self._model.shape, start=start, end=end, skim=skim))

    async def unpin(self, job: Job, key: Key, start: int) -> None:
        await self._change(job, key, partial(plan_unpin, self._model.shape, start=start))

    async def score(self, job: Job, key: Key | None, request: Generate) -> ScoreReply:
        async with self._hold(job, key) as resident:
            planning = partial(plan_score, self._toolkit, resident.session.state, request)
            plan = await self._resources.threads.run_on_text(job.size, planning)
            return score_reply(await self._run(job, resident, plan))

    async def count_tokens(self, job: Job, request: Generate) -> int:
        return len(await self._resources.threads.run_on_text(job.size, partial(self.history_tokens, request)))

    def history_tokens(self, request: Generate, with_header: bool = True) -> list[int]:
        """Return a history's tokens. This can be slow, so do not call it on the event loop's thread."""
        return history_tokens(self._toolkit, request, with_header)

    async def heads(self, job: Job, key: Key) -> HeadsReply:
        async with self._hold(job, key) as resident:
            if (plan := plan_reading(resident.session.state)).turn:
                await self._run(job, resident, plan)
            resident.in_use = True
            return await asyncio.to_thread(list_heads, self._model.shape, resident.session)

    async def search(self, job: Job, key: Key, query: str) -> SearchReply:
        async with self._hold(job, key) as resident:
            resident.in_use = True
            searching = partial(search, self._toolkit, resident.session, query)
            reply = await self._resources.indexes.with_index(resident, key.owner, resident.session.state, searching)
            await self._resources.indexes.save(resident, resident.session.index)
            return reply

    def _hold(self, job: Job, key: Key | None, will_change: bool = False) -> AbstractAsyncContextManager[Resident]:
        job.session_id = key.session_id if key else None
        return self._by_id.hold_existing(key, job, will_change)

    async def _change(self, job: Job, key: Key, make_plan: Callable[[State], Plan]) -> None:
        async with self._hold(job, key, will_change=True) as resident:
            plan = await asyncio.to_thread(make_plan, resident.session.state)
            if plan.turn and plan.change and plan.change.erased:
                await self._erase(job, resident, plan)
            elif plan.turn:
                await self._run(job, resident, plan)
            elif plan.change:
                await self._by_id.save(resident, plan.state, plan.change)
                resident.session = LiveSession(plan.state)

    async def _erase(self, job: Job, resident: Resident, plan: Plan) -> None:
        """Run a plan that erases text. That deletes the stored index, so its part for the other text is saved again."""
        indexes = self._resources.indexes
        await indexes.load(resident)
        await self._run(job, resident, plan)
        resident.in_use = True
        await indexes.fit(resident, resident.session.state)
        await indexes.save(resident, resident.session.index)

    async def _run(self, job: Job, resident: Resident, plan: Plan) -> Turn:
        assert plan.turn
        await self._resources.snapshots.look_up(resident)
        turn = Turn(self._model, plan.turn)
        async with Runner(self._resources, job, resident, plan, turn).running():
            if turn.outcome == "aborted":
                raise job.cancel_reason
            if (after := plan.state_after(turn)) and plan.change:
                await self._by_id.save(resident, after, plan.change)
                resident.session.take_back(turn, after)
                await self._resources.snapshots.save_if_due(resident)
        return turn
