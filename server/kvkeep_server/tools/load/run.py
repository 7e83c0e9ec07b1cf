"""Sends a plan's turns, at a fixed concurrency or at an arrival rate, and deletes their sessions."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from typing import Any

from kvkeep.errors import InputError
from kvkeep_server.tools.load.client import Client, Result
from kvkeep_server.tools.load.plan import SERVER_POLICY, Plan
from kvkeep_server.tools.load.sessions import Sessions
from kvkeep_server.tools.load.tally import Tally

# Prompts are cut from this. It is ASCII, which every model can read.
PASSAGE = (
    "The ferry left the north pier at six, carrying four lorries, a crate of seed potatoes and the island's only "
    "dentist. By noon the wind had turned, so the captain took the longer way behind the reef, and the cook began to "
    "ration the coffee. Passengers compared timetables, argued about the price of diesel, and watched a pair of seals "
    "follow the wake. When the lighthouse came into view, somebody asked who would meet them at the harbour, how far "
    "it was to the village, and whether the shop would still be open. Nobody knew, but everyone had an opinion. "
)
PAUSE_AFTER_ERROR = 0.1
DELETES_AT_ONCE = 4


class Run:
    def __init__(self, plan: Plan, client: Client) -> None:
        self.plan, self.client = plan, client
        self.tally = Tally(plan.policies)
        self.sessions = Sessions(plan)
        self.in_flight = 0
        self.seconds = 0.0
        self.interrupted = False
        self._prompts = random.Random(plan.seed)

    async def play(self, show: Callable[[float], None]) -> None:
        """Run the plan, and then clean up. `show` is called a few times a second with the elapsed seconds."""
        try:
            self._passage = await self.client.tokenize(PASSAGE)
            self._start = time.perf_counter()
            self._end = self._start + self.plan.duration
            await self._send_all(show)
        finally:
            await self._delete_all()
            await self.client.close()

    async def _send_all(self, show: Callable[[float], None]) -> None:
        ticker = asyncio.create_task(self._tick(show))
        try:
            async with asyncio.TaskGroup() as group:
                if self.plan.rate:
                    await self._arrive(group, self.plan.rate)
                for _ in range(self.plan.concurrency or 0):
                    group.create_task(self._keep_sending())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except asyncio.CancelledError:
            self.interrupted = True
        finally:
            ticker.cancel()
            self.seconds = time.perf_counter() - self._start

    async def _arrive(self, group: asyncio.TaskGroup, rate: float) -> None:
        """Start turns as a Poisson process. Arrivals never wait for replies, so a slow server cannot lower its load."""
        gaps, due = random.Random(f"arrivals {self.plan.seed}"), self._start
        while due < self._end:
            await asyncio.sleep(due - time.perf_counter())
            group.create_task(self._turn(due))
            due += gaps.expovariate(rate)
        await asyncio.sleep(self._end - time.perf_counter())

    async def _keep_sending(self) -> None:
        """Send one turn after another until the run ends, pausing after any that does not finish."""
        while (now := time.perf_counter()) < self._end:
            result = await self._turn(now)
            if result.outcome != "finished":
                await asyncio.sleep(min(result.retry_after or PAUSE_AFTER_ERROR, self._end - time.perf_counter()))

    async def _turn(self, due: float) -> Result:
        session, plan = self.sessions.take(), self.plan
        body = (
            self._input()
            | {
                "max_tokens": plan.max_tokens,
                "ignore_eos": True,
                "seed": self._prompts.getrandbits(31),
            }
            | ({} if session.policy == SERVER_POLICY else {"policy": session.policy})
        )
        self.in_flight += 1
        result = await self.client.generate(session.id, body, due)
        self.in_flight -= 1
        if result.status in (400, 422) and not session.turns:
            # Every session under this policy would start the same way, so the run would measure nothing.
            raise InputError(f"the server refused a session's first turn with {result.problem}")
        self.tally.add(session.policy, result)
        session.turns += result.outcome == "finished"
        if result.outcome in ("finished", "overloaded") and session.turns < plan.turns:
            self.sessions.put_back(session)
        else:
            self.sessions.retire()
            await self._delete(session.id)
        return result

    def _input(self) -> dict[str, Any]:
        """Return a turn's prompt, or with `chat` a message of about as many tokens."""
        start, length = self._prompts.randrange(len(self._passage)), self.plan.prompt_tokens
        if not self.plan.chat:
            return {"prompt": list(itertools.islice(itertools.cycle(self._passage), start, start + length))}
        first, last = (len(PASSAGE) * token // len(self._passage) for token in (start, start + length))
        text = "".join(itertools.islice(itertools.cycle(PASSAGE), first, last))
        return {"messages": [{"role": "user", "content": text}]}

    async def _delete(self, session: str) -> bool:
        if gone := await self.client.delete(session):
            self.sessions.undeleted.discard(session)
        return gone

    async def _delete_all(self) -> None:
        left = list(self.sessions.undeleted)

        async def delete_some() -> None:
            # Stop at the first failure. Otherwise a dead server would cost one timeout per session.
            while left and await self._delete(left.pop()):
                pass

        await asyncio.gather(*(delete_some() for _ in range(DELETES_AT_ONCE)))

    async def _tick(self, show: Callable[[float], None]) -> None:
        while True:
            show(time.perf_counter() - self._start)
            await asyncio.sleep(0.25)
