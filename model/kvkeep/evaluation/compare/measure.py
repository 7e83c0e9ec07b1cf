"""Reads a plan's sequences under each of its policies, and scores every token against the reference."""

import csv
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

import numpy as np
import torch

from kvkeep.backends.base import Floats
from kvkeep.engine.turn import OBSERVED_ROWS
from kvkeep.evaluation.compare.plan import FEWEST_SCORED, Plan
from kvkeep.evaluation.intervals import Samples
from kvkeep.evaluation.text_reader import Reading, finite, logprobs
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Full

STEPPED = 32  # a sequence's last tokens are read one at a time, to time generation. That changes no logit.


@dataclass
class Measured:
    """One policy's figures. The arrays are [sequences, scored tokens]."""

    policy: Policy
    loss: Samples
    kl: Samples
    agreement: Samples
    entries: Samples
    prompt_tokens_per_second: float
    generated_tokens_per_second: float


def measure(model: Model, plan: Plan, advance: Callable[[int], None]) -> list[Measured]:
    """Measure each policy on each sequence. Only one cache and two tables of hidden states are held at a time."""
    count, length = len(plan.sequences), len(plan.sequences[0])
    stepped, scored = min(STEPPED, length // 4), slice(plan.start - 1, length - 1)
    # The first calls load kernels and touch the weights, which would count against the reference.
    _read(model, Full(), plan.sequences[0][: 2 * FEWEST_SCORED], 2)
    figures = np.empty((len(plan.policies), 4, count, length - plan.start))
    seconds = np.zeros((len(plan.policies), 2))
    for sequence, tokens in enumerate(plan.sequences):
        reference = None
        for index, policy in enumerate(plan.policies):
            hidden, entries, spent = _read(model, policy, tokens, stepped)
            reference = hidden if reference is None else reference
            figures[index, :3, sequence] = _score(model, hidden[scored], reference[scored], tokens[plan.start :])
            figures[index, 3, sequence] = entries[scored]
            seconds[index] += spent
            advance(length)
    speeds = count * np.array([length - stepped, stepped]) / seconds
    return [Measured(policy, *figures[index], *speeds[index].tolist()) for index, policy in enumerate(plan.policies)]


def write_token_table(file: TextIO, plan: Plan, measured: list[Measured]) -> None:
    """Write a CSV row for each scored token. Texts and tokens are numbers, so no cell can be taken for a formula."""
    writer, texts = csv.writer(file, lineterminator="\n"), list(dict.fromkeys(plan.sources))
    figures = [f"{figure} {each.policy}" for each in measured for figure in ("loss", "kl")]
    writer.writerow(["text", "sequence", "position", "token_id", *figures])
    for sequence, (source, tokens) in enumerate(zip(plan.sources, plan.sequences, strict=True)):
        rows = np.array([figure[sequence] for each in measured for figure in (each.loss, each.kl)]).T
        for position, row in enumerate(rows, plan.start):
            writer.writerow([texts.index(source), sequence, position, tokens[position], *(f"{x:.6g}" for x in row)])


def _read(
    model: Model, policy: Policy, tokens: list[int], stepped: int
) -> tuple[Floats, np.ndarray, tuple[float, float]]:
    """Return the hidden states, the entries that each token saw, and the seconds for the prompt and the steps."""
    reading, began = Reading(model, policy, tokens), time.perf_counter()
    reading.read(len(tokens) - stepped)
    turned = time.perf_counter()
    for position in range(len(tokens) - stepped, len(tokens)):
        reading.read(position + 1)
        model.decoder.logits(reading.hidden[position : position + 1])
    return reading.hidden, reading.entries, (turned - began, time.perf_counter() - turned)


def _score(model: Model, hidden: Floats, reference: Floats, targets: list[int]) -> Samples:
    """[loss, KL, agreement] of each row."""
    parts, wanted = [], torch.tensor(targets)[:, None].split(OBSERVED_ROWS)
    for own, full, at in zip(logprobs(model, hidden), logprobs(model, reference), wanted, strict=True):
        agrees = torch.from_numpy(own.numpy().argmax(1) == full.numpy().argmax(1))
        parts.append(torch.stack([-own.gather(1, at)[:, 0], (full.exp() * (full - own)).sum(1), agrees]))
    return finite(torch.cat(parts, 1)).numpy()
