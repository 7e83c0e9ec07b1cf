"""What recall's look-ups cost, in three parts.

log     look-ups in a log of a million tokens, beside reading 32 tokens
clock   indexing such a log again after its first line has changed
chat    the first questions about a chat of 20,000 tokens, in forks of it

python benchmarks/recall_lookup.py TEXT    # the text is repeated as often as it takes
"""

import argparse
import asyncio
import statistics
import tempfile
import textwrap
import time
from array import array
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvkeep.chat.messages import Message
from kvkeep.evaluation.compare.lookups.facts import invent
from kvkeep.models.load import Model, load_model
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.session.indexing import corpus_of
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.text.files import read_text
from kvkeep.text.vocabulary import Vocabulary
from kvkeep_server.api.delivery import whole
from kvkeep_server.logs.request_line import RequestLine
from kvkeep_server.residents.indexes import Indexes
from kvkeep_server.service import Service
from kvkeep_server.settings import Settings
from kvkeep_server.store.base import Key

TOKENS, TURN_TOKENS, RESTARTS = 1_000_000, 250_000, 5
KEY, POLICY = Key("", "long"), ["sink:window=252,recall=100"]
CHAT_TOKENS, MESSAGE_CHARACTERS = 20_000, 130


class Seconds(NamedTuple):
    wall: float
    cpu: float

    @classmethod
    def now(cls) -> "Seconds":
        return cls(time.perf_counter(), time.process_time())

    def since(self, began: "Seconds") -> "Seconds":
        return Seconds(self.wall - began.wall, self.cpu - began.cpu)


look_ups: list[Seconds] = []


def time_look_ups() -> None:
    """That is all that recall adds before a turn: loading the index, indexing what is new, searching and choosing."""
    with_index = Indexes.with_index

    async def timed(*arguments: object) -> object:
        began, planned = Seconds.now(), await with_index(*arguments)
        look_ups.append(Seconds.now().since(began))
        return planned

    Indexes.with_index = timed


async def turn(service: Service, prompt: str | list[int] | NewMessages, key: Key = KEY, **more: object) -> Seconds:
    """Run a turn, and return the time that it took once it had left the queue."""
    began, request = Seconds.now(), Generate(prompt, policies=POLICY, **more)
    [reply] = await whole(
        service.start(lambda job: service.replies.generate(job, key, request), "", 0, RequestLine(), 1)
    )
    return Seconds.now().since(began).since(Seconds(reply.done.timing.queue_seconds, 0))


def fill_vectors(service: Service) -> None:
    """Embedding a million tokens takes minutes. Random vectors cost as much to load and to search."""
    session, recaller = service.memory.named[KEY].session, service.toolkit.recaller
    size, chance = len(recaller.embedder.embed("query", ["a"])[0][0]), np.random.default_rng(0)
    segments = Index().following(service.toolkit.vocabulary, corpus_of(session.state)).segments
    vectors = (chance.integers(-127, 127, (len(segment), size), np.int8) for segment in segments)
    filled = (
        replace(segment, vectors=own, scales=np.full(len(segment), 1 / 1440, "f4"))
        for segment, own in zip(segments, vectors, strict=True)
    )
    session.index = Index(tuple(filled))


def show(name: str, times: list[Seconds]) -> None:
    wall, cpu = zip(*times, strict=True)
    print(f"{name}: median {statistics.median(wall) * 1e3:.1f} ms, most {max(wall) * 1e3:.1f} ms", end="; ")
    print(f"median {statistics.median(cpu):.4f} CPU seconds")


async def long_log(model: Model, text: str, settings: Settings) -> None:
    facts = invent(20, seed=7)
    tokens = model.tokenizer.encode(text)
    paragraphs = text.split("\n\n")
    for rank, fact in enumerate(facts):
        paragraphs[rank * len(paragraphs) // len(facts)] += f" {fact.statement}"
    stream = model.tokenizer.encode("\n\n".join(paragraphs))
    stream += tokens * (TOKENS // len(tokens))
    async with (service := Service(settings, model)).running():
        for start in range(0, TOKENS, TURN_TOKENS):
            await turn(service, stream[start : start + TURN_TOKENS], skim=512, may_recall=False)
        if settings.recall_by == "meaning":
            fill_vectors(service)
        await turn(service, "Who is Darcy?")
        show("the first look-up ever, which indexes all", look_ups)
        found = 0
        for fact in facts:
            await turn(service, fact.question)
            last = service.memory.named[KEY].session.state.log.events[-1]
            found += last.kind == "recall" and fact.statement in model.tokenizer.decode(last.tokens)
        show("a question", look_ups[1:])
        print(f"facts found: {found} of 20; the index has {service.memory.named[KEY].session.index.nbytes >> 20} MiB")
        reads = [await turn(service, tokens[at : at + 32], may_recall=False) for at in range(0, 640, 32)]
        show("reading 32 tokens", reads)
        await turn(service, "Who is Darcy?")
    look_ups.clear()
    for fact in facts[:RESTARTS]:
        async with (service := Service(settings, model)).running():
            await turn(service, fact.question)
    show("the first after a restart", look_ups)


async def changed_clock(model: Model, text: str, settings: Settings) -> None:
    vocabulary, tokens, index, times = Vocabulary(model.tokenizer), model.tokenizer.encode(text), Index(), []
    rest = array("I", tokens * (TOKENS // len(tokens) + 1))[:TOKENS]
    for minutes in (5, 50, 500, 5, 50, 500):  # each has another number of tokens
        corpus = Corpus(array("I", model.tokenizer.encode(f"It is {minutes} minutes past noon.\n\n")) + rest)
        began, index = Seconds.now(), index.following(vocabulary, corpus)
        times.append(Seconds.now().since(began))
    show("indexing a million tokens", times[:1])
    show("again, after a clock at their start has changed", times[1:])


async def forked_chat(model: Model, text: str, settings: Settings) -> None:
    messages, tokens, chat = [], 0, Key("", "chat")
    for role, line in zip(cycle(("user", "assistant")), cycle(textwrap.wrap(text, MESSAGE_CHARACTERS))):
        if tokens >= CHAT_TOKENS and role == "user":
            break
        messages.append(Message(role, line))
        tokens += len(model.tokenizer.encode(line))
    async with (service := Service(settings, model)).running():
        await turn(service, NewMessages(messages), chat, skim=512, may_recall=False, continue_final_message=False)
        look_ups.clear()
        for key in (Key("", "one"), Key("", "two"), chat):
            if key != chat:
                await service.by_id.fork(chat, key)
            await turn(service, NewMessages([Message("user", "Who is Darcy?")]), key)
        embedded = embedder.embedded if (embedder := service.toolkit.recaller.embedder) else 0
    print(f"a chat of {tokens} tokens in {len(messages)} messages; {embedded} passages were embedded")
    show("two forks and three questions, in all", [Seconds(*map(sum, zip(*look_ups, strict=True)))])


PARTS = {"log": long_log, "clock": changed_clock, "chat": forked_chat}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, all")
    parser.add_argument("--weights", choices=["auto", "int8"], default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--recall-by", choices=["words", "meaning"], default="words")
    flags = parser.parse_args()
    time_look_ups()
    model, text = load_model(weights=flags.weights, threads=flags.threads), read_text(flags.text)
    for part in flags.part or PARTS:
        look_ups.clear()
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(PARTS[part](model, text, Settings(store=f"{folder}/sessions.db", recall_by=flags.recall_by)))


if __name__ == "__main__":
    main()
