"""The plot of a study."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kvkeep.evaluation.plots import GUIDE, doubling_axis, draw_intervals, new_figure
from kvkeep.evaluation.study.experiment import CONTROL, FIRSTS, SIZE, STARTS, WINDOW
from kvkeep.evaluation.study.study import LossTable, Study


def study_plot(study: Study) -> Figure:
    figure = new_figure(f"{study.setup}; bars are 95% intervals", 12, 6.6)
    (windows, first, blocks), (control, sink, masses) = figure.subplots(2, 3)
    sizes, against = [row.entries for row in study.windows.rows], f"loss minus that of window {WINDOW}"
    _differences(
        windows, sizes, study.windows, title="The window alone", xlabel="window (log scale)", ylabel="loss minus full's"
    )
    doubling_axis(windows, [size for size in sizes if size != WINDOW + SIZE])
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
    draw_intervals(masses, STARTS, [row.mass for row in kept])
    masses.set(title="Attention on the kept block", xlabel="the block's start", ylabel="mass")
    for axes, uniform in ((sink, zero.uniform), (masses, kept[0].uniform)):
        axes.axhline(uniform, label="uniform", **GUIDE)
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
        axes.legend(loc="upper right")
    return figure


def _differences(axes: Axes, places: Sequence[float], table: LossTable, **labels: Any) -> None:
    draw_intervals(axes, places, [row.difference for row in table.rows])
    axes.axhline(0, **GUIDE)
    axes.set(**labels)
