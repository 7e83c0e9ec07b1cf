"""A comparison as text."""

import shlex

from kvkeep.quality.compare import Comparison
from kvkeep.quality.report import format_table


def compare_tables(comparison: Comparison) -> str:
    setup, full = comparison.setup, comparison.results[0]
    rows = [
        (
            row.policy,
            f"{row.loss:.4f}",
            "" if row is full else str(row.gap),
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
        f"{setup}, scoring tokens {comparison.start} to {setup.length}\n"
        "Losses are in nats. ± is a 95% confidence interval, paired with full.\n"
    )
    headings = ["policy", "loss", "gap to\nfull", "KL from\nfull", "same top\ntoken", "peak\nentries", "mean\nentries"]
    headings += ["MiB", "prompt\ntok/s", "generate\ntok/s"]
    return f"{format_table(title, headings, rows)}\n{_advice(comparison)}"


def _advice(comparison: Comparison) -> str:
    allowed, (full, *tried) = comparison.gap_allowed, comparison.results
    if not (best := next((row for row in tried if row.policy == comparison.smallest), None)):
        nearest = min(tried, key=lambda row: row.loss)
        return (
            f"No cache tried is within {allowed:g} nats of full; the nearest is {nearest.policy}, "
            f"at {nearest.gap.mean:+.4f}. Try a larger --budget or --gap."
        )
    doubt = f"\nIts interval reaches {best.gap.high:+.4f}, so more text (--sequences) may put it outside."
    return (
        f"The smallest cache within {allowed:g} nats of full, with {best.bytes / full.bytes:.0%} of its bytes:\n"
        f"  --policy {shlex.quote(best.policy)}{doubt if best.gap.high > allowed else ''}"
    )
