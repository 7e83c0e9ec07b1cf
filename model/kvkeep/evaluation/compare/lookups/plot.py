"""The plot of a comparison by lookups: each cache's score against its size, and its score for each kind."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvkeep.evaluation.compare.lookups.results import LookupComparison
from kvkeep.evaluation.compare.lookups.tables import all_results, describe
from kvkeep.evaluation.compare.plot import families
from kvkeep.evaluation.plots import GUIDE, doubling_axis, draw_intervals, new_figure


def lookup_plot(comparison: LookupComparison) -> Figure:
    height = max(4.6, 1.6 + 0.3 * len(all_results(comparison)))
    figure = new_figure(f"{describe(comparison)}; bars are 95% intervals", 13, height)
    by_size, by_kind = figure.subplots(1, 2, width_ratios=(2, 3))
    _draw_sizes(by_size, comparison)
    _draw_kinds(by_kind, comparison)
    figure.legend(loc="outside lower left", ncols=4, frameon=False)
    return figure


def _draw_sizes(axes: Axes, comparison: LookupComparison) -> None:
    for rows, style in families(comparison.results):
        draw_intervals(axes, [row.peak_entries for row in rows], [row.score for row in rows], **style)
    if reference := comparison.reference:
        axes.axhline(reference.score.mean, label=f"{reference.policy} ({reference.peak_entries:,} entries)", **GUIDE)
        axes.axhspan(reference.score.low, reference.score.high, color="0.92", zorder=0)
    axes.set(title="Mean over the kinds", xlabel="peak entries (log scale)", ylabel="score", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(lambda score, _: f"{100 * score:.0f}")
    doubling_axis(axes, sorted({row.peak_entries for row in comparison.results}))


def _draw_kinds(axes: Axes, comparison: LookupComparison) -> None:
    results = all_results(comparison)
    scores = [[100 * each.score.mean for each in row.kinds.values()] for row in results]
    axes.imshow(scores, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for line, row in enumerate(scores):
        for column, score in enumerate(row):
            axes.text(column, line, f"{score:.0f}", ha="center", va="center", color="white" if score > 60 else "black")
    axes.set_xticks(range(len(scores[0])), list(results[0].kinds), rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(results)), [row.policy for row in results], parse_math=False)
    axes.set_title("Score of each kind")
