"""A comparison as text."""

import shlex
from pathlib import Path

from kvkeep.evaluation.compare.comparison import Comparison
from kvkeep.evaluation.report import format_table


def compare_tables(comparison: Comparison) -> str:
    parts = [_overall(comparison)]
    if len(comparison.texts) > 1:
        parts.append(_by_text(comparison))
    if comparison.pairs:
        parts.append(_pairs(comparison))
    return "\n".join(parts)


def describe(comparison: Comparison) -> str:
    return comparison.setup.on(comparison.texts)


def reference_name(comparison: Comparison) -> str:
    return "full" if comparison.results[0].policy == "full" else "the reference"


def _overall(comparison: Comparison) -> str:
    name = reference_name(comparison)
    rows = [
        (
            row.policy,
            f"{row.loss:.4f}",
            "" if row is comparison.results[0] else str(row.gap),
            f"{row.kl:.4f}",
            f"{row.agreement:.1%}",
            f"{row.peak_entries:,}",
            f"{row.mean_entries:,.1f}",
            f"{row.bytes / 2**20:.2f}",
            f"{row.prompt_tokens_per_second:,.0f}",
            f"{row.generated_tokens_per_second:,.0f}",
        )
        for row in comparison.results
    ]
    title = (
        f"{describe(comparison)}, scoring tokens {comparison.start} to {comparison.setup.length}\n"
        f"Losses are in nats. ± is a 95% confidence interval, paired with {name}.\n"
    )
    headings = ["policy", "loss", f"gap to\n{name}", f"KL from\n{name}", "same top\ntoken", "peak\nentries"]
    return format_table(title, [*headings, "mean\nentries", "MiB", "prompt\ntok/s", "generate\ntok/s"], rows)


def _by_text(comparison: Comparison) -> str:
    names = [Path(text).name for text in comparison.texts]
    rows = [(row.policy, *(f"{each.kl:.4f}" for each in row.by_text)) for row in comparison.results[1:]]
    headings = names if len(set(names)) == len(names) else comparison.texts
    return format_table(f"KL from {reference_name(comparison)}, on each text\n", ["policy", *headings], rows)


def _pairs(comparison: Comparison) -> str:
    sizes = {row.policy: f"{row.peak_entries:,}" for row in comparison.results}
    rows = [
        (
            pair.policy,
            pair.against,
            str(pair.loss),
            str(pair.kl),
            "" if pair.kl_ratio is None else f"{pair.kl_ratio:.2f}",
            sizes[pair.as_good] if pair.as_good else "none tried",
        )
        for pair in comparison.pairs
    ]
    headings = ["policy", "baseline", "loss minus\nbaseline's", "KL minus\nbaseline's", "KL\nratio"]
    title = "Paired with the baseline that is nearest in size\n"
    return format_table(title, [*headings, "smallest baseline\nthat is as good"], rows, labels=2)


def loss_advice(comparison: Comparison, doubt_about_facts: str) -> str:
    """Name the smallest cache that is good enough by loss alone. `doubt_about_facts` says why lookups did not judge."""
    allowed, (reference, *tried), name = comparison.gap_allowed, comparison.results, reference_name(comparison)
    if not (best := next((row for row in tried if row.policy == comparison.smallest), None)):
        nearest = min(tried, key=lambda row: row.loss)
        return (
            f"No cache tried is within {allowed:g} nats of {name}; the nearest is {nearest.policy}, "
            f"at {nearest.gap.mean:+.4f}. Try a larger --budget or --gap."
        )
    doubt = f"\nIts interval reaches {best.gap.high:+.4f}, so more text (--sequences) may put it outside."
    return (
        f"The smallest cache within {allowed:g} nats of {name}, with {best.bytes / reference.bytes:.0%} of its bytes:\n"
        f"  --policy {shlex.quote(best.policy)}{doubt if best.gap.high > allowed else ''}\n"
        f"That is by loss alone, which cannot show a lost fact. {doubt_about_facts}"
    )
