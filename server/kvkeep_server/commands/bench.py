"""`kvkeep bench`."""

import enum
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.errors import InputError
from kvkeep_server.options import Device, ModelName, Threads

Measure = enum.StrEnum(
    "Measure", "stream batch prompt long sampling deep flat scored speculation http gaps memory peak start quality"
)
Peer = enum.StrEnum("Peer", {"llama": "llama.cpp", "transformers": "transformers", "none": "none"})


def bench(
    model: ModelName = DEFAULT_MODEL,
    only: Annotated[list[Measure] | None, typer.Option(help="Run only this measure. May be repeated.")] = None,
    peer: Annotated[list[Peer] | None, typer.Option(help="May be repeated. Default: both.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Times that each trial runs.")] = 5,
    text: Annotated[
        Path | None, typer.Option(help="A text to measure KL on. Default: one that the model writes.")
    ] = None,
    original: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR", help="The model that a GGUF file was made from, to measure its KL from."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for bench.json and bench.png.")] = Path("kvkeep-bench"),
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Time kvkeep beside llama.cpp and transformers, on the same weights, in one run."""
    from kvkeep.backends.cpu.backend import DEFAULT_THREADS
    from kvkeep.text.files import read_text
    from kvkeep_server.tools.bench import machine, results
    from kvkeep_server.tools.bench.suite import Suite

    threads, peers = threads or DEFAULT_THREADS, [each.value for each in peer or Peer if each != "none"]
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out}: {error.strerror}; choose another --out", "out") from error
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(model, device, threads, peers, read_text(text) if text else None, Path(scratch), original)
        # No refreshing thread, which would run beside the trials.
        with suite.cleanup, Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
            measures = list(dict.fromkeys(only or Measure))
            task, rows = progress.add_task("", total=len(measures) + rounds), []
            for measure in measures:
                progress.update(task, description=f"preparing {measure}", refresh=True)
                rows += getattr(suite, measure)()
                progress.advance(task)
            progress.update(task, description="timing", refresh=True)
            on_cpu = suite.plain.backend.device.type == "cpu"
            limits = machine.limits(threads) if on_cpu else {}
            found = results.measure(rows, limits, rounds, lambda: progress.update(task, advance=1, refresh=True))
    setting = {"model": model, "backend": suite.plain.backend.name, "threads": threads, "rounds": rounds}
    (out / "bench.json").write_text(json.dumps(setting | {"peers": suite.peer_builds} | found, indent=1))
    results.plot(found["rows"], f"{model}, {threads} threads", out / "bench.png")
    Console().print(results.table(found["rows"]))
    if on_cpu:
        shown = "{gb_per_second:.1f} GB/s, {gflops:.0f} GFLOP/s in float32, {int8_gops:.0f} GOP/s in int8"
        typer.echo(f"This machine's limits: {shown.format(**found['machine'])} ({machine.INSTRUCTIONS}).")
    typer.echo(f"Wrote bench.json and bench.png in {out}.")
