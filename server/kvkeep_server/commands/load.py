import json
import os
from pathlib import Path
from typing import Annotated

import typer

from kvkeep.errors import InputError

DEFAULT_CONCURRENCY = 8
MISSED_THRESHOLD, INTERRUPTED = 3, 130
PLOT_FORMATS = (".png", ".svg", ".pdf")


def load(
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="KVKEEP_API_KEY", metavar="KEY", help="Its key.")] = None,
    policies: Annotated[
        list[str] | None,
        typer.Option("--policy", metavar="SPEC", help="May be repeated: sessions take them in turn."),
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=512, help=f"Turns at once: {DEFAULT_CONCURRENCY}, unless --rate is given.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(min=0.001, max=1000, help="Turns a second, however slow the server is.")
    ] = None,
    duration: Annotated[float, typer.Option(min=0.1, max=14400, help="Seconds for which turns start.")] = 30,
    sessions: Annotated[int, typer.Option(min=1, max=100_000, help="Sessions open at once, at least.")] = 16,
    turns: Annotated[int, typer.Option(min=1, help="Turns before a session gives way to a new one.")] = 16,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=1_000_000, help="Tokens read in each turn.")] = 48,
    max_tokens: Annotated[int, typer.Option(min=1, max=1_000_000, help="Tokens generated in each turn.")] = 48,
    chat: Annotated[bool, typer.Option("--chat", help="Send messages, so that a model that can think does.")] = False,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds after which a turn has failed.")] = 60,
    seed: Annotated[int, typer.Option(help="For arrival times, prompts and sampling.")] = 0,
    most: Annotated[
        list[str] | None,
        typer.Option("--max", metavar="FIGURE=N", help="Exit with 3 above it, as in per_token_seconds.p95=0.05."),
    ] = None,
    least: Annotated[
        list[str] | None,
        typer.Option("--min", metavar="FIGURE=N", help="Exit with 3 below it, as in tokens_per_second=100."),
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results here.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the times: .png, .svg or .pdf.")] = None,
) -> None:
    """Play many multi-turn sessions against a server, and report latency and throughput by policy."""
    import asyncio

    from kvkeep_server.tools.load.client import Client
    from kvkeep_server.tools.load.plan import SERVER_POLICY, Plan
    from kvkeep_server.tools.load.progress import progress
    from kvkeep_server.tools.load.report import make_report, print_report
    from kvkeep_server.tools.load.run import Run
    from kvkeep_server.tools.load.thresholds import Threshold

    if concurrency and rate:
        raise InputError("--concurrency and --rate are two ways to set the load; give one of them")
    if plot and plot.suffix.lower() not in PLOT_FORMATS:
        raise InputError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}", "plot")
    for path in filter(None, (json_file, plot)):
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise InputError(f"cannot write {path}; name a file in a folder that exists")
    thresholds = [Threshold.parse("max", text) for text in most or ()]
    thresholds += [Threshold.parse("min", text) for text in least or ()]
    plan = Plan(
        policies=policies or [SERVER_POLICY],
        concurrency=None if rate else concurrency or DEFAULT_CONCURRENCY,
        rate=rate,
        duration=duration,
        sessions=sessions,
        turns=turns,
        prompt_tokens=prompt_tokens,
        max_tokens=max_tokens,
        chat=chat,
        timeout=timeout,
        seed=seed,
    )

    run = Run(plan, Client(url, api_key, timeout))
    with progress(run) as show:
        asyncio.run(run.play(show))

    report = make_report(run, thresholds)
    print_report(report, run.tally.all.shown_times)
    try:
        if json_file:
            json_file.write_text(json.dumps(report, indent=2) + "\n")
        if plot:
            from kvkeep_server.tools.load.plot import save_plot

            save_plot(run, plot)
    except OSError as error:
        raise InputError(f"cannot write the results: {error}") from error
    if run.interrupted:
        raise typer.Exit(INTERRUPTED)
    if not report["all"]["finished"]:
        raise InputError("no turn finished; lower the load, raise --timeout, or read the server's log")
    if not all(check["passed"] for check in report["thresholds"]):
        raise typer.Exit(MISSED_THRESHOLD)
