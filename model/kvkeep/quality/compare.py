"""`kvkeep compare`: what each cache costs on a user's text. A `Comparison` is also the layout of its JSON file."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from kvkeep.backends.base import Floats
from kvkeep.engine.turn import OBSERVED_ROWS
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Full
from kvkeep.quality.candidates import candidates, check_budgets, default_budgets
from kvkeep.quality.intervals import Interval, Samples
from kvkeep.quality.reading import Reading, finite, logprobs
from kvkeep.quality.report import Setup
from kvkeep.quality.sequences import cut, first_tokens, opening

DEFAULT_TOKENS, MOST_TOKENS = 2048, 1 << 18
FEWEST_SCORED = 16
STEPPED = 32  # a sequence's last tokens are read one at a time, to time generation. That changes no logit.
# Neighbouring tokens' losses are alike, so the interval's samples are the means of this many runs of tokens.
RUNS = 16


@dataclass(frozen=True)
class Plan:
    source: str
    sequences: list[list[int]]
    start: int  # the first token scored in each
    policies: list[Policy]  # `full` first

    @property
    def tokens(self) -> int:
        return len(self.policies) * sum(map(len, self.sequences))


@dataclass(frozen=True)
class Result:
    policy: str
    loss: float
    gap: Interval  # the loss minus full's
    kl: float  # KL(full || policy)
    agreement: float  # the share of tokens at which the likeliest token is full's
    peak_entries: int
    mean_entries: float
    bytes: int  # of K/V, at the peak
    prompt_tokens_per_second: float
    generated_tokens_per_second: float


@dataclass(frozen=True)
class Comparison:
    setup: Setup
    start: int
    results: list[Result]  # full's first
    gap_allowed: float
    smallest: str | None  # the spec of the smallest evicting cache within the gap allowed


def plan_comparison(
    model: Model,
    text: str,
    source: str,
    policies: Sequence[Policy],
    budgets: Sequence[int] = (),
    start: int | None = None,
    end: int | None = None,
    sequences: int | None = None,
) -> Plan:
    """Fills in the defaults, and refuses what cannot be measured before any time is spent."""
    found = _sequences(model, text, source, end, sequences)
    length = len(found[0])
    check_budgets(policies, budgets)
    tried = candidates(policies, budgets or default_budgets(length), model.shape.context)
    largest = max(tried, key=lambda policy: policy.limit or 0)
    assert largest.limit
    if largest.limit >= length - 1:
        raise InputError(
            f"{largest} would evict nothing that matters from {length} tokens of {source}; "
            "give a smaller cache, a longer text or a larger --end"
        )
    if recalling := next((policy for policy in tried if policy.recall_tokens), None):
        raise InputError(
            f"{recalling}: recall happens between turns, and this reads one prompt; leave it out", "policy"
        )
    start = start or min(largest.limit, length // 2)
    if length - start < FEWEST_SCORED:
        raise InputError(f"tokens {start} to {length} are fewer than {FEWEST_SCORED} to score; lower --start", "start")
    return Plan(source, found, start, [Full(), *tried])


def _sequences(model: Model, text: str, source: str, end: int | None, count: int | None) -> list[list[int]]:
    context, tokenizer, shortest = model.shape.context, model.tokenizer, 2 * FEWEST_SCORED
    length = end or min(DEFAULT_TOKENS, context)
    if not shortest <= length <= context:
        reach = "full can read no further, so use --sequences for more text"
        raise InputError(f"--end must be from {shortest} to the model's context of {context}; {reach}", "end")
    most = count or max(1, DEFAULT_TOKENS // length)
    if most * length > MOST_TOKENS:
        raise InputError(f"{most:,} x {length:,} tokens is more than {MOST_TOKENS:,}; lower --sequences or --end")
    tokens = first_tokens(tokenizer, text, source, most * length)
    if not end:
        length = max(shortest, min(length, len(opening(tokenizer)) + len(tokens)))
    if len(found := cut(tokenizer, tokens, length)[:most]) < (count or 1):
        remedy = "give a longer text" + (", or lower --end or --sequences" if end or count else "")
        raise InputError(
            f"{source} has {len(tokens):,} tokens, too few for {count or 1} x {length:,}; {remedy}", "text"
        )
    return found


@dataclass
class Tally:
    """One policy's measurements, over the sequences so far."""

    tokens: list[Samples] = field(default_factory=list)  # [loss, KL, agreement, entries] of each token scored
    prompt_seconds: float = 0
    stepped_seconds: float = 0


def run_comparison(model: Model, plan: Plan, gap_allowed: float, advance: Callable[[int], None]) -> Comparison:
    """Holds one cache and two tables of hidden states at a time, however many policies and sequences there are."""
    length = len(plan.sequences[0])
    stepped = min(STEPPED, length // 4)
    # The first calls load kernels and touch the weights, which would count against full.
    _read(model, Full(), plan.sequences[0][: 2 * FEWEST_SCORED], 2, Tally())
    tallies, scored = [Tally() for _ in plan.policies], slice(plan.start - 1, length - 1)
    for tokens in plan.sequences:
        reference = None
        for policy, tally in zip(plan.policies, tallies, strict=True):
            hidden, entries = _read(model, policy, tokens, stepped, tally)
            reference = hidden if reference is None else reference
            scores = _score(model, hidden[scored], reference[scored], tokens[plan.start :])
            tally.tokens.append(np.vstack((scores, entries[scored])))
            advance(length)

    def result(policy: Policy, tally: Tally) -> Result:
        loss, kl, agreement, entries = np.hstack(tally.tokens)
        runs = np.array_split(loss - np.hstack(tallies[0].tokens)[0], RUNS)
        gap = Interval.of(np.array([run.mean() for run in runs]), np.array([len(run) for run in runs]))
        peak, count = policy.limit or length, len(plan.sequences)
        return Result(
            str(policy),
            float(loss.mean()),
            gap,
            max(0.0, float(kl.mean())),
            float(agreement.mean()),
            peak,
            float(entries.mean()),
            peak * model.backend.entry_bytes,
            count * (length - stepped) / tally.prompt_seconds,
            count * stepped / tally.stepped_seconds,
        )

    results = list(map(result, plan.policies, tallies))
    within = [each for each in results[1:] if each.gap.mean <= gap_allowed]
    smallest = min(within, key=lambda each: (each.bytes, each.loss)).policy if within else None
    return Comparison(Setup.of(model, plan.source, plan.sequences), plan.start, results, gap_allowed, smallest)


def _read(model: Model, policy: Policy, tokens: list[int], stepped: int, tally: Tally) -> tuple[Floats, np.ndarray]:
    reading, began = Reading(model, policy, tokens), time.perf_counter()
    reading.read(len(tokens) - stepped)
    turned = time.perf_counter()
    for position in range(len(tokens) - stepped, len(tokens)):
        reading.read(position + 1)
        model.decoder.logits(reading.hidden[position : position + 1])
    tally.prompt_seconds += turned - began
    tally.stepped_seconds += time.perf_counter() - turned
    return reading.hidden, reading.entries


def _score(model: Model, hidden: Floats, reference: Floats, targets: list[int]) -> Samples:
    """[loss, KL, agreement] of each row."""
    parts, wanted = [], torch.tensor(targets)[:, None].split(OBSERVED_ROWS)
    for own, full, at in zip(logprobs(model, hidden), logprobs(model, reference), wanted, strict=True):
        agrees = torch.from_numpy(own.numpy().argmax(1) == full.numpy().argmax(1))
        parts.append(torch.stack([-own.gather(1, at)[:, 0], (full.exp() * (full - own)).sum(1), agrees]))
    return finite(torch.cat(parts, 1)).numpy()
