"""Running the trials, and what is made of their numbers."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.table import Table

from kvkeep_server.tools.bench.contestant import Trial
from kvkeep_server.tools.bench.suite import Row

SETTLE_SECONDS = 0.05  # for the last contestant's threads to stop spinning
FAR_BEHIND = 1.4  # times the best rival of a row; single trials mostly lie within a quarter of their medians
Result = dict[str, Any]


def measure(rows: list[Row], limits: dict[str, Trial], rounds: int, advance: Callable[[], None]) -> dict[str, Any]:
    """Run every trial once a round, and every other round backwards, so that the machine's drift hits all alike.

    A rival that is far behind another in every round so far is not run again.
    """
    trials = list(
        dict.fromkeys([*limits.values(), *(each for row in rows for each in (row.ours, *row.rivals.values()))])
    )
    samples: dict[Trial, list[float]] = {trial: [] for trial in trials}
    for _ in range(rounds):
        for trial in trials:
            time.sleep(SETTLE_SECONDS)
            samples[trial].append(trial())
        wanted = {*limits.values(), *(each for row in rows for each in (row.ours, *_contenders(row, samples)))}
        trials = [trial for trial in reversed(trials) if trial in wanted]
        advance()
    machine = {name: max(samples[trial]) for name, trial in limits.items()}
    return {"machine": machine, "rows": [_compare(row, samples, machine) for row in rows]}


def _contenders(row: Row, samples: dict[Trial, list[float]]) -> list[Trial]:
    """Return the row's rivals that could yet be its best."""
    rivals = list(row.rivals.values())
    if row.lower_is_better:
        return rivals
    leader = max((min(samples[trial]) for trial in rivals), default=0)
    return [trial for trial in rivals if max(samples[trial]) * FAR_BEHIND >= leader]


def _summary(samples: list[float]) -> Result:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def _compare(row: Row, samples: dict[Trial, list[float]], machine: dict[str, float]) -> Result:
    ours, rivals = _summary(samples[row.ours]), {name: _summary(samples[trial]) for name, trial in row.rivals.items()}
    best = (min if row.lower_is_better else max)(rivals, key=lambda name: rivals[name]["median"], default=None)
    ratio = ours["median"] / rivals[best]["median"] if best and rivals[best]["median"] else None
    shares = {
        limit: ours["median"] * work / 1e9 / machine[key]
        for limit, key, work in (
            ("memory", "gb_per_second", row.weight_bytes),
            ("arithmetic", "int8_gops", 2 * row.products),
        )
        if work and key in machine
    }
    compared = {"kvkeep": ours, "rivals": rivals, "against": best, "ratio": ratio, "share_of_limit": shares}
    return {"measure": row.measure, "unit": row.unit, "lower_is_better": row.lower_is_better} | compared


def _spread(summary: Result) -> str:
    median, low, high = (f"{summary[key]:.0f}" if summary[key] >= 100 else f"{summary[key]:.3g}" for key in summary)
    return median if low == high else f"{median} ({low}-{high})"


def table(rows: list[Result]) -> Table:
    shown = Table(
        "measure", "unit", "kvkeep", "against", "theirs", "ratio", "of the limit", caption="median (least-most)"
    )
    for row in rows:
        against, ratio = row["against"], "" if row["ratio"] is None else f"{row['ratio']:.2f}"
        shares = ", ".join(f"{share:.0%} {limit}" for limit, share in row["share_of_limit"].items())
        theirs = _spread(row["rivals"][against]) if against else ""
        shown.add_row(row["measure"], row["unit"], _spread(row["kvkeep"]), against, theirs, ratio, shares)
    return shown


def plot(rows: list[Result], title: str, path: Path) -> None:
    speeds = [row for row in rows if row["unit"] == "tokens/s"]
    figure = Figure((9, 1.2 + 0.5 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(speeds):
        bars = [(-0.2, row["kvkeep"], "#1f6feb", "kvkeep" + (f", {row['ratio']:.2f} times" if row["ratio"] else ""))]
        bars += [(0.2, row["rivals"][row["against"]], "#a0a8b0", row["against"])] if row["against"] else []
        for offset, summary, colour, label in bars:
            spread = [[summary["median"] - summary["min"]], [summary["max"] - summary["median"]]]
            axes.bar_label(
                axes.barh(place + offset, summary["median"], 0.38, xerr=spread, color=colour), [f" {label}"], size=8
            )
    axes.set_yticks(range(len(speeds)), [row["measure"] for row in speeds])
    axes.set(xlabel="tokens a second: median, least and most")
    axes.set_title(title, parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.25, y=0.02)
    figure.savefig(path, dpi=100)
