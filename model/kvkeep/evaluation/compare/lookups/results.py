"""Sums up the answers. A `LookupComparison` is also the layout of the JSON file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from kvkeep.cache.sizing import occupied_bytes
from kvkeep.evaluation.compare.lookups.plan import LookupPlan
from kvkeep.evaluation.compare.lookups.run import Answer, Answered
from kvkeep.evaluation.intervals import Interval, Samples
from kvkeep.evaluation.report import Setup
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy


@dataclass(frozen=True)
class KindResult:
    questions: int
    score: Interval
    gap: Interval | None  # the score minus the reference's, question by question


@dataclass(frozen=True)
class LookupResult:
    policy: str  # with only the parameters that were given
    resolved: str
    length: int
    tokens_read: int
    peak_entries: int
    bytes: int
    score: Interval  # the mean over the kinds
    gap: Interval | None
    tokens_quoted: float | None  # the mean over the quotations
    kinds: dict[str, KindResult]
    answers: list[Answer]


@dataclass(frozen=True)
class LookupComparison:
    setup: Setup
    texts: list[str]
    seed: int
    recall_by: str
    gap_allowed: float
    smallest: str | None  # the spec of the smallest cache whose score is at most `gap_allowed` below the reference's
    reference: LookupResult | None
    results: list[LookupResult]

    @property
    def can_judge(self) -> bool:
        """Whether a cache that answers nothing would be found worse than the reference."""
        return self.reference is not None and self.reference.score.mean > self.gap_allowed


def summarise_lookups(
    model: Model,
    plan: LookupPlan,
    reference: Answered | None,
    tried: Sequence[Answered],
    gap_allowed: float,
    recall_by: str,
) -> LookupComparison:
    results = [lookup_result(model, each, reference) for each in tried]
    within = [each for each in results if is_within(each, gap_allowed)]
    smallest = min(within, key=lambda each: (each.bytes, -each.score.mean)).policy if within else None
    texts = list(dict.fromkeys(exam.source for exam in plan.exams))
    setup = replace(Setup.of(model, texts[0], [[]] * len(plan.exams)), length=plan.length)
    referred = lookup_result(model, reference, None) if reference else None
    comparison = LookupComparison(setup, texts, plan.seed, recall_by, gap_allowed, None, referred, results)
    return replace(comparison, smallest=smallest) if comparison.can_judge else comparison


def is_within(result: LookupResult, gap_allowed: float) -> bool:
    return result.gap is not None and round(result.gap.mean, 9) >= -gap_allowed


def lookup_result(model: Model, own: Answered, reference: Answered | None) -> LookupResult:
    scores = _by_kind(own)
    gaps = {kind: scores[kind] - theirs for kind, theirs in _by_kind(reference).items()} if reference else {}
    kinds = {
        kind: KindResult(len(each), Interval.of_scores([each]), Interval.of_score_gaps([gaps[kind]]) if gaps else None)
        for kind, each in scores.items()
    }
    quoted = [each.tokens_quoted for each in own.answers if each.tokens_quoted is not None]
    return LookupResult(
        policy=_as_given(own.policy),
        resolved=str(own.resolved),
        length=own.length,
        tokens_read=own.tokens_read,
        peak_entries=own.peak_entries,
        bytes=occupied_bytes(model.backend, own.peak_entries, own.length),
        score=Interval.of_scores(list(scores.values())),
        gap=Interval.of_score_gaps(list(gaps.values())) if gaps else None,
        tokens_quoted=fmean(quoted) if quoted else None,
        kinds=kinds,
        answers=own.answers,
    )


def _by_kind(own: Answered) -> dict[str, Samples]:
    kinds = dict.fromkeys(each.kind for each in own.answers)
    return {kind: np.array([each.score for each in own.answers if each.kind == kind]) for kind in kinds}


def _as_given(policy: Policy) -> str:
    """Return the spec without its defaults. Pasted into a request, it pins the system message as it did here."""
    given = [f"{key}={value}" for key, value in policy.spec().items() if key in policy.model_fields_set - {"name"}]
    return f"{policy.name}:{','.join(given)}" if given else policy.name
