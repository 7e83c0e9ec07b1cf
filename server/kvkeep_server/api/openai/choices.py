"""Runs the `n` replies to one prompt. The first reads the prompt, and the others start from a copy of its cache."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import TypeVar

from kvkeep.conversation.planned import Alternative
from kvkeep.conversation.requests import Generate
from kvkeep_server.api.reading import Caller
from kvkeep_server.api.sending import follow
from kvkeep_server.sessions.job import Job, OneOff, Target

T = TypeVar("T")


class Choices:
    def __init__(self, caller: Caller, target: Target, request: Generate, count: int) -> None:
        self._caller, self._count = caller, count
        self.first = caller.service.start(target, replace(request, alternatives=count - 1), caller.size)
        self.jobs = [self.first]

    async def whole(self) -> None:
        try:
            follow(self._caller.request, self.first)
            await self._start_others()
            for job in self.jobs:
                if job is not self.first:
                    follow(self._caller.request, job)
                await job.finished()
        finally:
            self.cancel()

    async def merged(self, stream_of: Callable[[int, Job], AsyncIterator[T]]) -> AsyncIterator[T]:
        """The items of each choice's stream, as they come."""
        waiting: dict[asyncio.Future[T | None], AsyncIterator[T]] = {}
        try:
            await self._start_others()
            streams = [stream_of(index, job) for index, job in enumerate(self.jobs)]
            if len(streams) == 1:
                async for each in streams.pop():
                    yield each
            waiting = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
            while waiting:
                for done in (await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))[0]:
                    stream = waiting.pop(done)
                    if (item := done.result()) is not None:
                        yield item
                        waiting[asyncio.ensure_future(anext(stream, None))] = stream
        finally:
            self.cancel()
            for future in waiting:
                future.cancel()

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancel()

    async def _start_others(self) -> None:
        if self._count > 1 and await self.first.has_output() and not self.first.error:
            for number in range(1, self._count):
                alternative = Alternative(self.first.planned, number)
                self.jobs.append(self._caller.service.start(OneOff(self._caller.owner), alternative))
