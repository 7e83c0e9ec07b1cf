"""What a look-up in a log of a million tokens costs, beside reading 32 tokens.

python benchmarks/recall_lookup.py TEXT    # the text is repeated as often as it takes
"""

import argparse
import statistics
import time
from pathlib import Path

from kvkeep.conversation.recall.recaller import Recaller
from kvkeep.engine.engine import Engine
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import Session
from kvkeep.engine.turn import Turn
from kvkeep.models.load import load_model
from kvkeep.policies.positional import Sink
from kvkeep.quality.facts import invent, plant
from kvkeep.text.files import read_text
from kvkeep.text.vocabulary import Vocabulary

TOKENS = 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--weights", choices=["auto", "int8"], default="auto")
    flags = parser.parse_args()
    model, text, facts = load_model(weights=flags.weights), read_text(flags.text), invent(20, seed=7)
    encode, policy = model.tokenizer.encode, Sink(window=252, recall=100).resolve(model.shape.context)
    tokens, long, short = encode(text), Session(), Session()
    long.log.tokens.extend(encode(plant(text, [fact.statement for fact in facts], len(text))))
    while len(long.log.tokens) < TOKENS:
        long.log.tokens.extend(tokens)
    del long.log.tokens[TOKENS:]
    recaller, engine = Recaller(Vocabulary(model.tokenizer)), Engine(model)

    def look_up(prompt: list[int]) -> tuple[float, str]:
        """All that a turn does: index what the last turn added, search, and choose the spans."""
        long.log.tokens.extend(tokens[:100])
        began = time.perf_counter()
        recall = recaller.add_recall(long, TurnRequest(prompt, policy)).recall
        return time.perf_counter() - began, model.tokenizer.decode(recall.tokens) if recall else ""

    def read(count: int) -> float:
        began = time.perf_counter()
        engine.run([Turn(model, short, TurnRequest(tokens[:count], policy))])
        return time.perf_counter() - began

    print(f"indexing it all, once: {look_up(tokens[:8])[0]:.1f} s")
    read(300)
    asked, found = zip(*(look_up(encode(fact.question)) for fact in facts), strict=True)
    # The text's own sentences are the hard case: they have many words, and common ones.
    prose = [look_up(tokens[at : at + 100])[0] for at in range(0, len(tokens), len(tokens) // 20)]
    reading = statistics.median(read(32) for _ in range(20))
    print(f"reading 32 tokens: {reading * 1e3:.1f} ms")
    for name, times in (("a question", asked), ("100 tokens of the text", prose)):
        print(f"looking up {name}: median {statistics.median(times) * 1e3:.1f} ms, most {max(times) * 1e3:.1f} ms")
    print(f"facts found: {sum(fact.statement in each for fact, each in zip(facts, found, strict=True))} of 20")


if __name__ == "__main__":
    main()
