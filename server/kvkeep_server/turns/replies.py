"""Handles a request to generate: locks its session, plans and runs its turn, and stores the result."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from kvkeep.engine.turn import Turn
from kvkeep.session.events import Event
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import ReplyPlan, plan_reply
from kvkeep.session.requests import Generate
from kvkeep.session.state import State
from kvkeep_server.metrics import Metrics
from kvkeep_server.residents.exchanges import Receipt
from kvkeep_server.residents.resident import Resident
from kvkeep_server.resources import Resources
from kvkeep_server.sessions.by_history import ChatsByHistory, ChatTarget, ChatTurn
from kvkeep_server.sessions.by_id import SessionsById
from kvkeep_server.store.base import Key
from kvkeep_server.turns.audit import Auditor
from kvkeep_server.turns.job import Job
from kvkeep_server.turns.runner import Runner, StartLostError

# The session that a request is for: a named one, the chat that its history matches, or else one that is not kept.
Target = Key | ChatTarget | None


@dataclass(frozen=True)
class Replies:
    """Generates replies for every protocol. A reply's events are put in its job's queue."""

    resources: Resources
    by_id: SessionsById
    by_history: ChatsByHistory
    auditor: Auditor

    async def generate(self, job: Job, target: Target, request: Generate) -> None:
        if isinstance(target, ChatTarget):
            async with self.by_history.hold(target, request, job) as chat:
                job.session_id, job.exchange_id = chat.session_id, chat.id
                await self._reply(job, chat.resident, chat.request, chat)
        else:
            job.session_id = target.session_id if target else None
            async with self.by_id.hold(target, job, will_change=True) as resident:
                await self._reply(job, resident, request, None)

    async def _reply(self, job: Job, resident: Resident, request: Generate, chat: ChatTurn | None) -> None:
        # A chat that cannot be stored is answered all the same, since its client still has it.
        must_be_stored = bool(chat.target.receipt and resident.may_store) if chat else resident.key is not None
        if must_be_stored:
            await self.by_id.directory.check_store_size()
        if is_audited := self.auditor.chooses():
            request = replace(request, generation=replace(request.generation, logprobs=True))
        plan = await self._plan(job, resident, request, chat)
        await self.by_id.directory.check_new(resident, must_be_stored)
        other_choice = partial(self._other_choice, job, plan, resident)
        others = [asyncio.create_task(other_choice(number)) for number in range(1, request.choices)]
        try:
            try:
                turn = await self._first_choice(job, resident, plan, chat, request.is_history and not others)
            except StartLostError:  # a new plan skims, where this one would replay the whole log
                plan = await self._plan(job, resident, request, chat)
                turn = await self._first_choice(job, resident, plan, chat, needs_its_start=False)
            await asyncio.gather(*others)
        except Exception:
            if others:
                job.cancel()
                job.has_output.set()
                await asyncio.gather(*others, return_exceptions=True)
            raise
        finally:
            if not resident.exists:  # its client may send it all back
                memory, cache = self.resources.memory, resident.session.cache
                source = resident.key or Key(job.owner, "")
                memory.drop(resident)
                if cache and not request.score_prompt:
                    memory.keep_as_prefix(source, cache)
                if plan.found:
                    memory.keep_index(source, plan.found.index)
        if is_audited:
            self.auditor.add(turn)

    async def _plan(self, job: Job, resident: Resident, request: Generate, chat: ChatTurn | None) -> ReplyPlan:
        resources, session = self.resources, resident.session
        await resources.snapshots.look_up(chat.stored_lender if chat and chat.stored_lender else resident)
        lenders = (chat.lender, chat.stored_lender) if chat else ()
        snapshots = [each for owner in (resident, *lenders) if owner for each in owner.snapshots]
        resident.in_use = True
        planning = partial(plan_reply, resources.toolkit, session.state, request, snapshots)
        plan = await resources.threads.run_on_text(job.size, planning)
        if plan.recall:
            plan = await resources.indexes.with_index(
                resident, job.owner, plan.state, lambda: plan.with_recall(session.index), chat and chat.stored_lender
            )
            session.index = plan.found.index if plan.found else session.index
        elif chat and chat.lender:  # the index is the lender's, whose other text must go when the lender is deleted
            await resources.indexes.fit(resident, plan.state)
        resident.in_use = False
        resources.admission.wake()
        return plan

    async def _first_choice(
        self, job: Job, resident: Resident, plan: ReplyPlan, chat: ChatTurn | None, needs_its_start: bool
    ) -> Turn:
        """Run the choice that the session keeps, store it, and only then give the session its next state."""
        resources, stream = self.resources, ReplyStream(plan, partial(_emit, job, 0))
        lenders = (chat.lender, chat.stored_lender) if chat else (None, None)
        is_shared = bool(chat and chat.lender and not chat.is_proved)
        runner = Runner(resources, job, resident, plan, stream.turn, *lenders, is_shared)
        async with runner.running(needs_its_start):
            if after := stream.state_after():
                if chat:
                    await self.by_history.save(chat, after, plan.change, _receipt(chat, stream))
                else:
                    await self.by_id.save(resident, after, plan.change)
                resident.session.take_back(stream.turn, after)
                # A borrowed checkpoint has text of the lender's, which must go when the lender is deleted.
                if chat and chat.lender and (kept := resident.session.checkpoint) and kept.log is not after.log:
                    resident.session.checkpoint = None
                if plan.found:
                    await resources.indexes.save(resident, plan.found.index)
                await resources.snapshots.save_if_due(resident)
        _finish(job, stream, after, resources.metrics)
        return stream.turn

    async def _other_choice(self, job: Job, plan: ReplyPlan, first: Resident, number: int) -> None:
        """Run an extra choice of an n > 1 request, starting from the first choice's cache once that has the prompt."""
        await job.has_output.wait()
        stream = ReplyStream(plan.other_choice(number), partial(_emit, job, number))
        async with self.by_id.hold(None, job) as resident:
            runner = Runner(self.resources, job, resident, stream.plan, stream.turn, first.session)
            async with runner.running():
                _finish(job, stream, stream.state_after(), self.resources.metrics)


def _receipt(chat: ChatTurn, stream: ReplyStream) -> Receipt | None:
    counts, turn, receipt = stream.plan.prompt_counts(stream.turn), stream.turn, chat.target.receipt
    made = len(turn.tokens), stream.reasoning_tokens, str(turn.outcome)
    return receipt and Receipt(receipt.request, counts.total, counts.cached, *made)


def _emit(job: Job, choice: int, events: Sequence[Event]) -> None:
    for event in events:
        job.events.put_nowait((choice, event))
    job.has_output.set()


def _finish(job: Job, stream: ReplyStream, after: State | None, metrics: Metrics) -> None:
    metrics.reasoning_tokens.labels(stream.turn.plan.policy.name).inc(stream.reasoning_tokens)
    if stream.turn.outcome == "aborted" or not after:
        raise job.cancel_reason
    stream.finish(after, job.arrived_at)
