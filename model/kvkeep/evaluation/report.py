"""What the reports of `study` and `compare` share: their heading, their tables' look and their files."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvkeep.errors import InputError
from kvkeep.models.load import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Setup:
    model: str
    weights: str
    kv: str
    text: str
    sequences: int
    length: int

    @classmethod
    def of(cls, model: Model, source: str, sequences: Sequence[Sequence[int]]) -> Self:
        precision = model.backend.precision
        weights, kv = str(precision.weights).removeprefix("torch."), precision.kv_name
        return cls(model.name, weights, kv, source, len(sequences), len(sequences[0]))

    @property
    def size(self) -> str:
        return f"{self.sequences} x {self.length} tokens"

    def on(self, texts: Sequence[str]) -> str:
        """Describe a run over these texts, of which `text` is the first."""
        return str(self) if len(texts) == 1 else f"{self.model} on {len(texts)} texts, {self.size}"

    def __str__(self) -> str:
        return f"{self.model} on {Path(self.text).name}, {self.size}"


def format_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are set left. No cell is wrapped or cut, so that a spec can be copied."""
    columns = (Column(text, justify="left" if at < labels else "right") for at, text in enumerate(headings))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    console = Console(width=10_000, markup=False, emoji=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return f"{title}\n{captured.get()}"


def check_writable(folder: Path) -> None:
    """Refuse a folder that `write_report` would refuse, before the time is spent on measuring."""
    with writing_in(folder), tempfile.TemporaryFile(dir=folder):
        pass


def write_report(folder: Path, name: str, result: Any, figure: "Figure") -> str:
    """Write a result, which is a dataclass, and its plot. Return a line that says where the files are."""
    data, image = folder / f"{name}.json", folder / f"{name}.png"
    with writing_in(folder):
        data.write_text(json.dumps({"format_version": FORMAT_VERSION} | asdict(result), indent=2) + "\n")
        figure.savefig(image, dpi=100)
    return f"Wrote {data} and {image}"


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"cannot write in {folder}: {error.strerror}; name another folder with --out", "out"
        ) from error
