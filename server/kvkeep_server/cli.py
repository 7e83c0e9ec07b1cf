"""The `kvkeep` command."""

import importlib
import os
import pkgutil
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from kvkeep.errors import KvkeepError
from kvkeep_server import commands

app = typer.Typer(
    help="A streaming LLM server with a K/V cache per session and an eviction policy per request.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvkeep {metadata.version('kvkeep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for found in pkgutil.iter_modules(commands.__path__):
    app.command()(getattr(importlib.import_module(f"{commands.__name__}.{found.name}"), found.name))


def main() -> None:
    # A container's first process gets SIGTERM only if it has a handler. uvicorn sets its own while it serves.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        app()
    except KvkeepError as error:
        sys.exit(f"kvkeep: {error}")
