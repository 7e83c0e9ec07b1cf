"""Plots the cumulative distribution of each of a run's latencies, with one line per policy."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from kvkeep_server.tools.load.run import Run

SHARES = np.linspace(0, 1, 501)


def save_plot(run: Run, path: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    titles = run.tally.all.shown_times
    panels = figure.subplots(1, len(titles), sharey=True)
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for group in run.tally.policies.values():
            times = group.times[name] or [np.nan]
            axes.plot(1000 * np.quantile(times, SHARES), SHARES)
        axes.set(title=title, xlabel="milliseconds", xlim=(0, None), ylim=(0, 1.01))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("share that took no longer")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    legend = figure.legend(panels[0].lines, run.tally.policies, loc="outside lower center", ncols=4, frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    total, plan = run.tally.all.figures(run.seconds), run.plan
    load = f"{plan.rate:g} turns a second" if plan.rate else f"{plan.concurrency} turns at once"
    figure.suptitle(
        f"{load}: {total['finished']:,} of {total['turns']:,} finished, {total['tokens_per_second']:,.0f} tokens/s"
    )
    figure.savefig(path, dpi=120)
