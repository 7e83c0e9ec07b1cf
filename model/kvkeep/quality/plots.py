"""The plots of a study and of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from kvkeep.quality.compare import Comparison, Result
from kvkeep.quality.compare_tables import describe, reference_name
from kvkeep.quality.experiment import CONTROL, FIRSTS, SIZE, STARTS, WINDOW
from kvkeep.quality.intervals import Interval
from kvkeep.quality.study import LossTable, Study

GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": "--"}
MARKERS = "osD^vP*"


def study_plot(study: Study) -> Figure:
    figure = _figure(f"{study.setup}; bars are 95% intervals", 12, 6.6)
    (windows, first, blocks), (control, sink, masses) = figure.subplots(2, 3)
    sizes, against = [row.entries for row in study.windows.rows], f"loss minus that of window {WINDOW}"
    _differences(
        windows, sizes, study.windows, title="The window alone", xlabel="window (log scale)", ylabel="loss minus full's"
    )
    _doubling(windows, [size for size in sizes if size != WINDOW + SIZE])
    title = f"Window {WINDOW}, plus the first positions"
    _differences(first, [0, *FIRSTS], study.first, title=title, xlabel="first", ylabel=against, xticks=[0, *FIRSTS])
    for axes, table, title in (
        (blocks, study.blocks, f"Window {WINDOW}, plus a block of {SIZE}"),
        (control, study.control, f"Control: the same, queries from {CONTROL} on"),
    ):
        _differences(axes, STARTS, table, title=title, xlabel="the block's start", ylabel=against)
    wider = study.rivals.rows[-1].loss - study.first.rows[0].loss
    blocks.axhline(wider, color="C1", linewidth=1, label=f"window {WINDOW + SIZE}")
    blocks.legend()

    zero, *kept = study.attention
    sink.bar(range(len(zero.by_layer)), zero.by_layer)
    sink.set(title="Attention on position 0, under full", xlabel="layer", ylabel="mass")
    sink.xaxis.set_major_locator(MaxNLocator(integer=True))
    _intervals(masses, STARTS, [row.mass for row in kept])
    masses.set(title="Attention on the kept block", xlabel="the block's start", ylabel="mass")
    for axes, uniform in ((sink, zero.uniform), (masses, kept[0].uniform)):
        axes.axhline(uniform, label="uniform", **GUIDE)
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
        axes.legend(loc="upper right")
    return figure


def compare_plot(comparison: Comparison) -> Figure:
    tried, name = comparison.results[1:], reference_name(comparison)
    figure = _figure(f"{describe(comparison)}, scoring from {comparison.start}; bars are 95% intervals", 12, 4.2)
    gaps, divergence, agreement = figure.subplots(1, 3)
    families: dict[str, list[Result]] = defaultdict(list)
    for row in sorted(tried, key=lambda row: row.peak_entries):
        families[_family(row.policy, [each.policy for each in tried])].append(row)
    for index, (family, rows) in enumerate(families.items()):
        sizes = [row.peak_entries for row in rows]
        # Markers are hollow and of different shapes, so that equal results can lie on each other and still show.
        style: dict[str, Any] = {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)], "fillstyle": "none"}
        style |= {"markersize": 7, "linestyle": "-" if len(set(sizes)) == len(sizes) else ""}
        _intervals(gaps, sizes, [row.gap for row in rows], label=family, **style)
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
        _doubling(axes, sorted({row.peak_entries for row in tried}))
    figure.legend(loc="outside right center")
    return figure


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


def _figure(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def _differences(axes: Axes, places: Sequence[float], table: LossTable, **labels: Any) -> None:
    _intervals(axes, places, [row.difference for row in table.rows])
    axes.axhline(0, **GUIDE)
    axes.set(**labels)


def _intervals(axes: Axes, places: Sequence[float], intervals: Sequence[Interval], **style: Any) -> None:
    means, margins = [each.mean for each in intervals], [each.high - each.mean for each in intervals]
    style.setdefault("marker", "o")
    style.setdefault("markersize", 4)
    axes.errorbar(places, means, margins, elinewidth=1, capsize=2, **style)


def _doubling(axes: Axes, sizes: Sequence[int]) -> None:
    """A logarithmic axis, labelled at those of the rising `sizes` that leave room for their labels."""
    axes.set_xscale("log")
    ticks, room = [sizes[0]], (sizes[-1] / sizes[0]) ** 0.1
    for size in sizes[1:]:
        if size >= room * ticks[-1]:
            ticks.append(size)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xticks([], minor=True)
