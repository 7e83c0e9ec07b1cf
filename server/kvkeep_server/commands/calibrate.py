"""`kvkeep calibrate`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.errors import InputError
from kvkeep_server import options
from kvkeep_server.progress import progress_bar


def calibrate(
    texts: Annotated[
        list[Path] | None, typer.Argument(metavar="[TEXT...]", help="Text files. Default: the model writes its own.")
    ] = None,
    model: options.ModelName = DEFAULT_MODEL,
    passages: Annotated[int, typer.Option(min=1, max=64, help="Of 2,048 tokens each. More give steadier shares.")] = 4,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: in your data folder, where every command finds it.")
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Find out how much of a cache each of a model's heads needs, for the policy fade."""
    import torch

    from kvkeep.evaluation.calibrate import calibrate as calibration
    from kvkeep.evaluation.calibrate.gradients import check_traceable
    from kvkeep.evaluation.calibrate.passages import cut_passages, passage_length, write_passages
    from kvkeep.evaluation.report import check_writable, writing_in
    from kvkeep.models.devices import choose_device
    from kvkeep.models.load import load_model, open_model_files
    from kvkeep.models.shares import encode_shares, own_shares_path
    from kvkeep.text.files import read_text

    threads = threads or min(torch.get_num_threads(), 16)
    contents, model_files = {str(path): read_text(path) for path in texts or ()}, open_model_files(model)
    digest, length, chosen = model_files.shares_key(), passage_length(model_files), choose_device(device)
    if (path := out or own_shares_path(digest)).is_dir():
        raise InputError(f"{path} is a folder; give --out the name of a file", "out")
    check_writable(path.parent)
    check_traceable(model_files.weights())
    if contents:
        tokens = cut_passages(model_files, contents, passages)
    else:
        with progress_bar("writing", passages * length) as advance:
            writer = load_model(model, weights="int8", device=device, threads=threads, shares=False)
            tokens = write_passages(writer, passages, length, advance)
            del writer
    torch.set_num_threads(threads)
    with progress_bar("measuring", len(tokens) * model_files.shape.layers) as advance:
        shares = calibration.calibrate(model_files, tokens, chosen, advance)
    with writing_in(path.parent):
        path.write_text(encode_shares(model, digest, shares), encoding="utf-8")
    sizes = [share for layer in shares for share in layer]
    fewest, most = (size * len(sizes) / sum(sizes) for size in (min(sizes), max(sizes)))
    print(f"From {len(tokens)} x {length} tokens: heads get {fewest:.2f} to {most:.2f} times the mean.")
    print(f"Wrote {path}")
    print(
        f"Next: kvkeep serve --model {shlex.quote(model)} --policy fade",
        *["--shares", shlex.quote(str(out))] * bool(out),
    )
