"""`kvkeep study`."""

from pathlib import Path
from typing import Annotated

import typer

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep_server import options
from kvkeep_server.progress import progress_bar


def study(
    text: Annotated[
        Path | None, typer.Argument(metavar="[TEXT]", help="A text file. Default: the model's held-out text.")
    ] = None,
    model: options.ModelName = DEFAULT_MODEL,
    sequences: Annotated[
        int | None,
        typer.Option(min=2, max=1024, help="The most to read, of 128 tokens. Default: 16; 256 for a character model."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For study.json and study.png.")] = Path("kvkeep-results"),
    weights: options.Weights = "auto",
    kv: options.Kv = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Measure the loss that a sliding window adds, and whether keeping the first positions removes it."""
    from kvkeep.evaluation.report import check_writable, write_report
    from kvkeep.evaluation.study.experiment import LENGTH, POLICIES
    from kvkeep.evaluation.study.plot import study_plot
    from kvkeep.evaluation.study.study import held_out_text, run_study, study_sequences
    from kvkeep.evaluation.study.tables import study_tables
    from kvkeep.models.load import load_model
    from kvkeep.text.files import read_text

    given = read_text(text) if text else None
    loaded = load_model(model, weights=weights, kv=kv, device=device, threads=threads)
    source = text or held_out_text(loaded)
    found = study_sequences(loaded, given or read_text(source), str(source), sequences)
    check_writable(out)
    with progress_bar("measuring", len(POLICIES) * len(found) * LENGTH) as advance:
        result = run_study(loaded, found, str(source), advance)
    print(study_tables(result))
    print(write_report(out, "study", result, study_plot(result)))
