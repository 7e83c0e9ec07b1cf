"""`kvkeep compare`: what each cache costs on a user's texts. A `Comparison` is also the layout of its JSON file."""

from dataclasses import dataclass

import numpy as np

from kvkeep.cache.sizing import occupied_bytes
from kvkeep.evaluation.compare.measure import Measured
from kvkeep.evaluation.compare.plan import Plan
from kvkeep.evaluation.intervals import Interval, Samples
from kvkeep.evaluation.report import Setup
from kvkeep.models.load import Model

# Neighbouring tokens' losses are alike, so an interval's samples are the means of this many runs of tokens.
RUNS = 16


@dataclass(frozen=True)
class TextResult:
    text: str
    loss: float
    gap: Interval
    kl: float


@dataclass(frozen=True)
class Result:
    policy: str
    loss: float
    gap: Interval  # the loss minus the reference's
    kl: float  # KL(reference || policy)
    agreement: float  # the share of tokens at which the likeliest token is the reference's
    peak_entries: int
    mean_entries: float
    bytes: int  # of K/V, at the peak
    prompt_tokens_per_second: float
    generated_tokens_per_second: float
    by_text: list[TextResult]


@dataclass(frozen=True)
class Pair:
    """A policy beside the baseline that is nearest to it in size. Differences are the policy's minus the baseline's."""

    policy: str
    against: str
    loss: Interval
    kl: Interval
    kl_ratio: float | None
    as_good: str | None  # the smallest baseline tried whose KL is no higher than the policy's


@dataclass(frozen=True)
class Comparison:
    setup: Setup
    start: int
    results: list[Result]  # the reference's first
    gap_allowed: float
    smallest: str | None  # the spec of the smallest evicting cache within the gap allowed
    texts: list[str]
    pairs: list[Pair]


def summarise(model: Model, plan: Plan, measured: list[Measured], gap_allowed: float) -> Comparison:
    reference, texts = measured[0], list(dict.fromkeys(plan.sources))

    def on_text(own: Measured, text: str) -> TextResult:
        rows = np.array(plan.sources) == text
        gap = _paired(own.loss[rows], reference.loss[rows])
        return TextResult(text, float(own.loss[rows].mean()), gap, _kl(own.kl[rows]))

    def result(own: Measured) -> Result:
        peak = own.policy.limit or len(plan.sequences[0])
        return Result(
            policy=str(own.policy),
            loss=float(own.loss.mean()),
            gap=_paired(own.loss, reference.loss),
            kl=_kl(own.kl),
            agreement=float(own.agreement.mean()),
            peak_entries=peak,
            mean_entries=float(own.entries.mean()),
            bytes=occupied_bytes(model.backend, peak, len(plan.sequences[0])),
            prompt_tokens_per_second=own.prompt_tokens_per_second,
            generated_tokens_per_second=own.generated_tokens_per_second,
            by_text=[on_text(own, text) for text in texts],
        )

    results = list(map(result, measured))
    within = [each for each in results[1:] if each.gap.mean <= gap_allowed]
    smallest = min(within, key=lambda each: (each.bytes, each.loss)).policy if within else None
    baselines = sorted((each for each in measured[1:] if each.policy in plan.baselines), key=_size)
    pairs = [_pair(each, baselines) for each in measured[1:] if baselines and each.policy not in plan.baselines]
    setup = Setup.of(model, texts[0], plan.sequences)
    return Comparison(setup, plan.start, results, gap_allowed, smallest, texts, pairs)


def _pair(own: Measured, baselines: list[Measured]) -> Pair:
    other = min(baselines, key=lambda each: abs(_size(each) - _size(own)))
    as_good = next((str(each.policy) for each in baselines if _kl(each.kl) <= _kl(own.kl)), None)
    ratio = _kl(own.kl) / _kl(other.kl) if _kl(other.kl) else None
    differences = _paired(own.loss, other.loss), _paired(own.kl, other.kl)
    return Pair(str(own.policy), str(other.policy), *differences, ratio, as_good)


def _paired(own: Samples, other: Samples) -> Interval:
    runs = np.array_split((own - other).ravel(), RUNS)
    return Interval.of(np.array([run.mean() for run in runs]), np.array([len(run) for run in runs]))


def _kl(samples: Samples) -> float:
    return max(0.0, float(samples.mean()))  # rounding can take it just below 0


def _size(measured: Measured) -> int:
    return measured.policy.limit or 0
