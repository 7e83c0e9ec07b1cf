"""The plot of a comparison."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from kvkeep.evaluation.compare.comparison import Comparison
from kvkeep.evaluation.compare.tables import describe, reference_name
from kvkeep.evaluation.plots import GUIDE, doubling_axis, draw_intervals, new_figure

MARKERS = "osD^vP*"


class Sized(Protocol):
    @property
    def policy(self) -> str: ...

    @property
    def peak_entries(self) -> int: ...


Row = TypeVar("Row", bound=Sized)


def compare_plot(comparison: Comparison) -> Figure:
    tried, name = comparison.results[1:], reference_name(comparison)
    figure = new_figure(f"{describe(comparison)}, scoring from {comparison.start}; bars are 95% intervals", 12, 4.2)
    gaps, divergence, agreement = figure.subplots(1, 3)
    for rows, style in families(tried):
        sizes = [row.peak_entries for row in rows]
        draw_intervals(gaps, sizes, [row.gap for row in rows], **style)
        del style["label"]
        divergence.plot(sizes, [row.kl for row in rows], **style)
        agreement.plot(sizes, [100 * row.agreement for row in rows], **style)
    gaps.axhline(comparison.gap_allowed, label="gap allowed", **GUIDE)
    # One poor policy would flatten all the others on a linear scale.
    gaps.set_yscale("symlog", linthresh=0.1)
    low, high = gaps.set_ylim(bottom=min(0, *(row.gap.low for row in tried)) - 0.005)
    ticks = [tick for tick in (-1, -0.1, -0.05, 0, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10) if low <= tick <= high]
    gaps.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    gaps.set(title=f"Loss minus that of {name}", ylabel="nats (linear up to 0.1, then log scale)")
    divergence.set(title=f"KL from {name}", ylabel="nats")
    if min(row.kl for row in tried) > 0:
        divergence.set(yscale="log", ylabel="nats (log scale)")
        divergence.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        divergence.yaxis.set_major_formatter("{x:g}")
    agreement.set(title=f"Same top token as {name}", ylabel="% of tokens")
    for axes in (gaps, divergence, agreement):
        axes.set_xlabel("peak entries (log scale)")
        doubling_axis(axes, sorted({row.peak_entries for row in tried}))
    figure.legend(loc="outside right center")
    return figure


def families(results: Sequence[Row]) -> Iterator[tuple[list[Row], dict[str, Any]]]:
    """Group the results that differ only in size. Yield each group, smallest first, with the style of its line."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(results, key=lambda row: row.peak_entries):
        groups[_family(row.policy, [each.policy for each in results])].append(row)
    for index, (label, rows) in enumerate(groups.items()):
        # Markers are hollow and of different shapes, so that equal results can lie on each other and still show.
        style: dict[str, Any] = {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)], "fillstyle": "none"}
        is_curve = len({row.peak_entries for row in rows}) == len(rows)
        yield rows, style | {"label": label, "markersize": 7, "linestyle": "-" if is_curve else ""}


def _family(spec: str, specs: Sequence[str]) -> str:
    """The policy's name, with any parameter other than a size in which it differs from others of that name."""
    name, _, parameters = spec.partition(":")
    namesakes = [each.partition(":")[2].split(",") for each in specs if each.partition(":")[0] == name]
    differing = [
        parameter
        for parameter in parameters.split(",")
        if not parameter.startswith(("budget=", "window=", "stride="))
        and any(parameter not in each for each in namesakes)
    ]
    return " ".join([name, *differing])
