"""A run's results, as the JSON that the docs describe and as tables."""

from dataclasses import asdict
from typing import Any, get_args

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvkeep_server.tools.load.client import Outcome
from kvkeep_server.tools.load.run import Run
from kvkeep_server.tools.load.thresholds import Threshold

PROBLEMS_SHOWN = 5
NOTHING_EVICTED = "Nothing was evicted. To test eviction, give a budget, as in --policy auto:budget=256."


def make_report(run: Run, thresholds: list[Threshold]) -> dict[str, Any]:
    total = run.tally.all.figures(run.seconds)
    return {
        "settings": {"url": run.client.address} | asdict(run.plan),
        "seconds": run.seconds,
        "interrupted": run.interrupted,
        "all": total,
        "policies": {policy: group.figures(run.seconds) for policy, group in run.tally.policies.items()},
        "problems": dict(run.tally.problems.most_common()),
        "undeleted_sessions": len(run.sessions.undeleted),
        "thresholds": [threshold.check(total) for threshold in thresholds],
    }


def print_report(report: dict[str, Any], shown_times: dict[str, str]) -> None:
    # Specs and the server's messages are text, not markup.
    console = Console(markup=False, emoji=False, highlight=False)
    outcomes = get_args(Outcome)
    counts, times = _table(*outcomes, "tokens/s"), _table(*(label.lower() for label in shown_times.values()))
    caches = _table("turns past\nbudget", "tokens\nrecalled", "mid-reply\nrecalls", "largest,\nMiB")
    total, policies = report["all"], report["policies"]
    for policy, figures in (policies | {"all": total} if len(policies) > 1 else policies).items():
        counts.add_row(policy, *(f"{figures[name]:,}" for name in outcomes), f"{figures['tokens_per_second']:,.1f}")
        times.add_row(policy, *(" / ".join(map(_milliseconds, figures[name].values())) for name in shown_times))
        events = (f"{figures[name]:,}" for name in ("turns_past_budget", "recalled_tokens", "reply_recalls"))
        caches.add_row(policy, *events, f"{figures['largest_cache_bytes'] / 2**20:,.1f}")
    thoughts = f", {total['reasoning_tokens']:,} of them in thoughts" if total["reasoning_tokens"] else ""
    console.print(
        f"{total['finished']:,} turns finished in {report['seconds']:.1f} s ({total['turns_per_second']:.2f}/s): "
        f"{total['prompt_tokens']:,} tokens read, {total['generated_tokens']:,} generated{thoughts}.\n",
        soft_wrap=True,
    )
    console.print(counts, "\nMilliseconds, p50 / p95 / p99:\n", times, "\nCaches:\n", caches)
    notes = [f"{count:,} x {problem}" for problem, count in list(report["problems"].items())[:PROBLEMS_SHOWN]]
    if total["finished"] and not total["turns_past_budget"]:
        notes.append(NOTHING_EVICTED)
    if report["undeleted_sessions"]:
        notes.append(f"Could not delete {report['undeleted_sessions']:,} sessions; their ids start with load-.")
    for check in report["thresholds"]:
        value = "not measured" if check["value"] is None else f"{check['value']:.6g}"
        verdict = "met" if check["passed"] else "MISSED"
        notes.append(f"{verdict}: {check['figure']} is {value} ({check['bound']} {check['limit']:g})")
    if notes:
        console.print("", *notes, sep="\n", soft_wrap=True)


def _table(*headers: str) -> Table:
    numbers = (Column(header, justify="right", no_wrap=True) for header in headers)
    return Table(Column("policy", overflow="fold"), *numbers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.{1 if seconds < 0.1 else 0}f}"
