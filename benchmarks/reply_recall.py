"""Measures what recall in mid-reply costs a reply that does not need it, in time and in loss.

python benchmarks/reply_recall.py TEXT --model HuggingFaceTB/SmolLM2-360M-Instruct

Each reply follows 6,000 tokens of the text, and runs with that recall and without it. For the time, the model writes
free prose. For the loss, it is made to write the text's real continuation.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvkeep.chat.messages import Message
from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.snapshot import best_start
from kvkeep.engine.turn import Turn
from kvkeep.evaluation.compare.asker import Asker
from kvkeep.models.load import load_model
from kvkeep.policies.registry import Registry
from kvkeep.session.reply_plan import plan_reply
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.toolkit import Toolkit
from kvkeep.text.files import read_text

TEXT_TOKENS, REPLY_TOKENS = 6000, 200
REQUESTS = ["What do you think of the people in this text?", "Write a letter that one of them might have sent."]


class Dictation:
    """A constraint that allows only the given tokens, in order."""

    is_free_text = must_end = False

    def __init__(self, tokens: list[int]) -> None:
        self._left = tokens[::-1]

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        return np.where(np.arange(len(logits)) == self._left[-1], logits, -np.inf)

    def advance(self, token: int) -> None:
        self._left.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--policy", default="sink:window=256,recall=96")
    parser.add_argument("--passages", type=int, default=6)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    model, policy = load_model(options.model, weights="int8", threads=options.threads), Registry().parse(options.policy)
    asker, toolkit = Asker(model), Toolkit(model, Registry())
    tokens = model.tokenizer.encode(read_text(options.text))
    ratios, losses, recalls = [], {True: [], False: []}, [0, 0]

    def run(session, request: Generate, recalls_in_reply: bool, dictated: list[int] | None = None) -> Turn:
        plan = plan_reply(toolkit, session.state, request, session.snapshots).with_recall(session.index).turn
        if dictated:  # set after the planning, which makes the constraint from the request's own fields
            plan = replace(plan, generation=replace(plan.generation, new_constraint=lambda: Dictation(dictated)))
        turn = Turn(model, plan if recalls_in_reply else replace(plan, new_reply_recall=None))
        turn.start = best_start(turn.log, turn.plan.latest_start, session.snapshots)
        Engine(model).run([turn])
        return turn

    def seconds(turn: Turn) -> float:
        return turn.tokens[-1].time - turn.tokens[0].time

    for number in range(options.passages):
        end = (number + 1) * TEXT_TOKENS
        session = asker.read(model.tokenizer.decode(tokens[end - TEXT_TOKENS : end]), policy)
        for index, text in enumerate(REQUESTS):
            generation = Generation(REPLY_TOKENS, Sampling(temperature=0.7, seed=number), min_tokens=REPLY_TOKENS)
            request = Generate(NewMessages([Message("user", text)]), generation, [policy])
            turns = {on: run(session, request, on) for on in ((True, False), (False, True))[index]}
            ratios.append(seconds(turns[True]) / seconds(turns[False]))
            recalls[0] += len(turns[True].reply_recalls)
        following = tokens[end : end + REPLY_TOKENS]
        generation = Generation(REPLY_TOKENS, logprobs=True)
        request = Generate(NewMessages([Message("user", "Write what comes next in the text.")]), generation, [policy])
        for on, found in losses.items():
            turn = run(session, request, on, following)
            assert turn.log.tokens.tolist()[-REPLY_TOKENS:] == following
            found += [-token.logprob for token in turn.tokens]
            recalls[1] += len(turn.reply_recalls)
    print(f"free prose: {recalls[0]} recalls in {len(ratios)} replies")
    print(f"  time with / without: median {statistics.median(ratios):.3f}, mean {statistics.mean(ratios):.3f}")
    print(f"the real continuation: {recalls[1]} recalls in {options.passages} replies")
    print(f"  loss with {statistics.mean(losses[True]):.4f}, without {statistics.mean(losses[False]):.4f}")


if __name__ == "__main__":
    main()
