"""Shows a run's progress on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from kvkeep_server.tools.load.run import Run

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(run: Run) -> Iterator[Callable[[float], None]]:
    """Yield a callback that shows progress: as a bar on a terminal, and otherwise as an occasional line."""
    console, lines = Console(stderr=True, highlight=False), 0
    columns = BarColumn(bar_width=12), TextColumn("{task.description}")
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("connecting", total=run.plan.duration)

        def show(seconds: float) -> None:
            nonlocal lines
            turns = run.tally.all.outcomes
            text = (
                f"{seconds:.0f}/{run.plan.duration:g} s: {run.in_flight} in flight, {turns['finished']:,} finished, "
                f"{turns.total() - turns['finished']:,} not, {run.tally.all.generated_tokens:,} tokens"
            )
            bar.update(task, completed=seconds, description=text, refresh=True)
            if not console.is_terminal and seconds >= (lines + 1) * SECONDS_BETWEEN_LINES:
                lines += 1
                console.print(text, soft_wrap=True)

        yield show
