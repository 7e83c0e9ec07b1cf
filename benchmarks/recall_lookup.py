"""What a look-up in a log of a million tokens costs, beside reading 32 tokens.

python benchmarks/recall_lookup.py TEXT    # the text is repeated as often as it takes
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvkeep.evaluation.compare.lookups.facts import invent
from kvkeep.models.load import load_model
from kvkeep.recall.index import Index
from kvkeep.session.indexing import corpus_of
from kvkeep.session.requests import Generate
from kvkeep.text.files import read_text
from kvkeep_server.api.delivery import whole
from kvkeep_server.logs.request_line import RequestLine
from kvkeep_server.residents.indexes import Indexes
from kvkeep_server.service import Service
from kvkeep_server.settings import Settings
from kvkeep_server.store.base import Key

TOKENS, TURN_TOKENS, RESTARTS = 1_000_000, 250_000, 5
KEY, POLICY = Key("", "long"), ["sink:window=252,recall=100"]
look_ups: list[float] = []


def time_look_ups() -> None:
    """That is all that recall adds before a turn: loading the index, indexing what is new, searching and choosing."""
    with_index = Indexes.with_index

    async def timed(*arguments: object) -> object:
        began, planned = time.perf_counter(), await with_index(*arguments)
        look_ups.append(time.perf_counter() - began)
        return planned

    Indexes.with_index = timed


async def turn(service: Service, prompt: str | list[int], **more: object) -> float:
    """Run a turn, and return the seconds that it took once it had left the queue."""
    began, request = time.perf_counter(), Generate(prompt, policies=POLICY, **more)
    [reply] = await whole(
        service.start(lambda job: service.replies.generate(job, KEY, request), "", 0, RequestLine(), 1)
    )
    return time.perf_counter() - began - reply.done.timing.queue_seconds


def fill_vectors(service: Service) -> None:
    """Embedding a million tokens takes minutes. Random vectors cost as much to load and to search."""
    session, recaller = service.memory.named[KEY].session, service.toolkit.recaller
    size, chance = len(recaller.embedder.embed("query", "a")[0]), np.random.default_rng(0)
    segments = Index().following(service.toolkit.vocabulary, corpus_of(session.state)).segments
    vectors = (chance.integers(-127, 127, (len(segment), size), np.int8) for segment in segments)
    filled = (
        replace(segment, vectors=own, scales=np.full(len(segment), 1 / 1440, "f4"))
        for segment, own in zip(segments, vectors, strict=True)
    )
    session.index = Index(tuple(filled))


def show(name: str, times: list[float]) -> None:
    print(f"{name}: median {statistics.median(times) * 1e3:.1f} ms, most {max(times) * 1e3:.1f} ms")


async def measure(flags: argparse.Namespace, settings: Settings) -> None:
    model, text, facts = load_model(weights=flags.weights), read_text(flags.text), invent(20, seed=7)
    tokens = model.tokenizer.encode(text)
    paragraphs = text.split("\n\n")
    for rank, fact in enumerate(facts):
        paragraphs[rank * len(paragraphs) // len(facts)] += f" {fact.statement}"
    stream = model.tokenizer.encode("\n\n".join(paragraphs))
    stream += tokens * (TOKENS // len(tokens))
    async with (service := Service(settings, model)).running():
        for start in range(0, TOKENS, TURN_TOKENS):
            await turn(service, stream[start : start + TURN_TOKENS], skim=512, may_recall=False)
        if flags.recall_by == "meaning":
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--weights", choices=["auto", "int8"], default="auto")
    parser.add_argument("--recall-by", choices=["words", "meaning"], default="words")
    flags = parser.parse_args()
    time_look_ups()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(flags, Settings(store=f"{folder}/sessions.db", recall_by=flags.recall_by)))


if __name__ == "__main__":
    main()
