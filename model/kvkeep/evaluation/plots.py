"""What the plots of a study and of a comparison share."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvkeep.evaluation.intervals import Interval

GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 1, "linestyle": "--"}


def new_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def draw_intervals(axes: Axes, places: Sequence[float], intervals: Sequence[Interval], **style: Any) -> None:
    means = [each.mean for each in intervals]
    margins = [[each.mean - each.low for each in intervals], [each.high - each.mean for each in intervals]]
    style.setdefault("marker", "o")
    style.setdefault("markersize", 4)
    axes.errorbar(places, means, margins, elinewidth=1, capsize=2, **style)


def doubling_axis(axes: Axes, sizes: Sequence[int]) -> None:
    """A logarithmic axis, labelled at those of the rising `sizes` that leave room for their labels."""
    axes.set_xscale("log")
    ticks, room = [sizes[0]], (sizes[-1] / sizes[0]) ** 0.1
    for size in sizes[1:]:
        if size >= room * ticks[-1]:
            ticks.append(size)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xticks([], minor=True)
