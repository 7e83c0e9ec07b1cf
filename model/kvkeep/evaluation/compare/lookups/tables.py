"""A comparison by lookups as text. Scores are shown as points out of 100."""

import shlex

from kvkeep.evaluation.compare.lookups.results import LookupComparison, LookupResult
from kvkeep.evaluation.intervals import Interval
from kvkeep.evaluation.report import format_table


def lookup_tables(comparison: LookupComparison) -> str:
    return "\n".join([_overall(comparison), _by_kind(comparison), _advice(comparison)]).rstrip()


def describe(comparison: LookupComparison) -> str:
    return f"{comparison.setup.on(comparison.texts)}, seed {comparison.seed}"


def all_results(comparison: LookupComparison) -> list[LookupResult]:
    return [*filter(None, [comparison.reference]), *comparison.results]


def _overall(comparison: LookupComparison) -> str:
    reference, results = comparison.reference, all_results(comparison)
    rows = [
        (
            row.policy,
            f"{100 * row.score.mean:.1f}",
            f"{100 * row.gap.mean:+.1f}" if row.gap else "",
            _range(row.gap or row.score, is_signed=bool(row.gap)),
            "" if row.tokens_quoted is None else f"{row.tokens_quoted:.0f}",
            f"{row.tokens_read:,}",
            f"{row.peak_entries:,}",
            f"{row.bytes / 2**20:.2f}",
        )
        for row in results
    ]
    title = (
        f"{describe(comparison)}, {len(results[0].answers)} questions\n"
        "A score is the mean over the kinds, out of 100. An interval is that of the gap, or else of the score.\n"
    )
    if reference and reference.length < comparison.setup.length:
        title += f"full has no room for these texts, so it read the same tasks in {reference.length:,} tokens.\n"
    headings = ["policy", "score", f"gap to\n{_reference_name(comparison)}", "95%\ninterval", "tokens\nquoted"]
    return format_table(title, [*headings, "tokens\nread", "peak\nentries", "MiB"], rows)


def _by_kind(comparison: LookupComparison) -> str:
    results, rows = all_results(comparison), []
    for row in results:
        rows.append([row.policy, *(f"{100 * each.score.mean:.0f}" for each in row.kinds.values())])
        if row.gap:
            rows.append(["  gap", *(_range(each.gap, is_signed=True) for each in row.kinds.values() if each.gap)])
    title = "The score of each kind" + (", and the 95% interval of its gap\n" if comparison.reference else "\n")
    return format_table(title, ["policy", *results[0].kinds], rows)


def _advice(comparison: LookupComparison) -> str:
    if not (reference := comparison.reference):
        return ""
    allowed, name = f"{100 * comparison.gap_allowed:g} points", _reference_name(comparison)
    if not comparison.can_judge:
        return (
            f"The score of {name} is itself within {allowed} of 0, so these tasks cannot judge a cache for this model."
        )
    if not (best := next((row for row in comparison.results if row.policy == comparison.smallest), None)):
        nearest = max(comparison.results, key=lambda row: row.score.mean)
        return (
            f"No cache tried scores within {allowed} of {name}; the nearest is {nearest.policy}, "
            f"at {100 * (nearest.score.mean - reference.score.mean):+.1f}. Try a larger --budget, or one with recall."
        )
    assert best.gap
    share = best.bytes / reference.bytes
    lines = [
        f"The smallest cache that scores within {allowed} of {name}, with {share:.0%} of its bytes:",
        f"  --policy {shlex.quote(best.policy)}",
    ]
    gaps = {kind: each.gap.mean for kind, each in best.kinds.items() if each.gap}
    if worse := [f"{kind} ({100 * gap:+.0f})" for kind, gap in gaps.items() if gap < -comparison.gap_allowed]:
        lines.append(f"It is further below at {', '.join(worse)}.")
    if best.gap.low < -comparison.gap_allowed:
        lines.append(f"Its interval reaches {100 * best.gap.low:+.0f}, so more text (--sequences) may put it outside.")
    return "\n".join(lines)


def _reference_name(comparison: LookupComparison) -> str:
    return "the reference" if comparison.reference and comparison.reference.policy != "full" else "full"


def _range(interval: Interval, is_signed: bool) -> str:
    return "..".join(f"{round(100 * end):{'+' * is_signed}d}" for end in (interval.low, interval.high))
