"""Checks the caches that loss recommends with lookups, since loss cannot show a lost fact."""

from collections.abc import Callable, Sequence

from kvkeep.evaluation.compare.asker import Asker
from kvkeep.evaluation.compare.comparison import Comparison
from kvkeep.evaluation.compare.lookups.plan import LookupPlan
from kvkeep.evaluation.compare.lookups.results import is_within, lookup_result
from kvkeep.evaluation.compare.lookups.run import Answered, answer, answer_reference
from kvkeep.evaluation.compare.plan import Plan
from kvkeep.policies.base import Policy

MOST_RECALL, RECALL_SHARE = 256, 1 / 4  # of the cache, for a spec that does not set `recall`


def choose_finalists(plan: Plan, comparison: Comparison) -> list[Policy]:
    """Return the cache of each size that has the lowest loss, if that is within the gap allowed. The smallest is first.

    Each gets recall unless its spec says otherwise. That does not change its loss on one prompt.
    """
    by_size: dict[int, Policy] = {}
    rows = zip(comparison.results[1:], plan.specs, plan.policies[1:], strict=True)
    for result, spec, resolved in sorted(rows, key=lambda row: (row[0].peak_entries, row[0].loss)):
        if not resolved.recall_tokens and "recall" not in spec.model_fields_set:
            recall = min(MOST_RECALL, int(RECALL_SHARE * result.peak_entries), resolved.recall_window // 2)
            spec = spec.model_copy(update={"recall": recall})
        if result.gap.mean <= comparison.gap_allowed:
            by_size.setdefault(result.peak_entries, spec)
    return list(by_size.values())


def answer_until_good(
    asker: Asker, plan: LookupPlan, gap_allowed: float, advance: Callable[[int], None]
) -> tuple[Answered | None, Sequence[Answered]]:
    """Ask the reference, and then the plan's policies in turn, until one scores within the gap allowed."""
    reference, tried = answer_reference(asker, plan, advance), list[Answered]()
    for policy in plan.policies:
        tried += answer(asker, plan, [policy], advance)
        if is_within(lookup_result(asker.model, tried[-1], reference), gap_allowed):
            break
    return reference, tried
