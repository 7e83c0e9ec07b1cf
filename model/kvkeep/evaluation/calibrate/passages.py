"""The passages that a model is calibrated on: cut from the user's texts, or written by the model itself."""

import itertools
from collections.abc import Callable, Mapping

from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.turn import plain_turn
from kvkeep.errors import InputError
from kvkeep.evaluation.sequences import cut, first_tokens
from kvkeep.models.load import Model, ModelFiles
from kvkeep.policies.positional import Full

LONGEST, SHORTEST = 2048, 64
# The model goes on from these, in turn. Heads are used differently by different kinds of text.
OPENINGS = (
    "Chapter 1\n\nWhen Martha Quill came back to the valley, her brother Edmund and old Doctor Fenn were waiting.",
    '"""A small job queue."""\n\nimport heapq\nimport time\n\n\nclass JobQueue:\n    def __init__(self, workers):\n',
    "Priya: Hey Tom! How was the trip to Lisbon?\nTom: Great, thanks. How is your new job going?\nPriya:",
    "A history of the canal\n\nThe canal took forty years to build. This article describes its planning, its",
)


def passage_length(files: ModelFiles) -> int:
    if files.shape.context < SHORTEST:
        raise InputError(f"the model's context is under {SHORTEST} tokens, which is too short to calibrate", "model")
    return min(LONGEST, files.shape.context)


def cut_passages(files: ModelFiles, texts: Mapping[str, str], count: int) -> list[list[int]]:
    """Take up to `count` passages from the starts of the texts, which are by source, from each in turn."""
    tokenizer, length, by_text = files.tokenizer, passage_length(files), []
    if len(texts) > count:
        raise InputError(f"there are {len(texts)} texts for {count} passages; raise --passages", "passages")
    for source, text in texts.items():
        tokens = first_tokens(tokenizer, text, source, count * length)
        by_text.append(cut(tokenizer, tokens, length))
        if not by_text[-1]:
            problem = f"{source} has {len(tokens):,} tokens, fewer than a passage of {length:,}"
            raise InputError(f"{problem}; give a longer text, or none, and the model writes its own", "text")
    return [passage for passages in itertools.zip_longest(*by_text) for passage in passages if passage][:count]


def write_passages(model: Model, count: int, length: int, advance: Callable[[int], None]) -> list[list[int]]:
    """Let the model write the passages, in one batch. `advance` counts tokens."""
    turns, no_end = [], dict.fromkeys(model.end_tokens, -100.0)
    for seed, opening in zip(range(count), itertools.cycle(OPENINGS)):
        prompt = model.tokenizer.encode(opening, opening=True)[: length // 4]
        sampling = Sampling(temperature=0.8, seed=seed, logit_bias=no_end)
        turns.append(
            turn := plain_turn(model, Full(), prompt, Generation(length - len(prompt), sampling, ignore_eos=True))
        )
        turn.on_token = lambda _: advance(1)
        advance(len(prompt))
    Engine(model).run(turns)
    return [turn.log.tokens.tolist() for turn in turns]
